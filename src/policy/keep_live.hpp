#pragma once

// Whose options hold after a restore: the checkpoint's, or the program's.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "stepkeep/stateful.hpp"

namespace stepkeep {

/// The option that allows an item's parameters to differ from the saved ones.
inline constexpr const char* changed_parameters = "params";

/// By item, the options that `keys` leave to the program. A key is "item.option", an item for all
/// of its options, or an option for that of every item.
std::map<std::string, std::set<std::string>> kept_options(
    const std::map<std::string, ItemOptions>& items, const std::vector<std::string>& keys);

/// Throws Error{invalid_setting} for a key that names nothing among `items`.
void require_known_keys(const std::map<std::string, ItemOptions>& items,
                        const std::vector<std::string>& keys);

struct ResumedOptions {
  Json values;                          ///< Those that the run goes on by.
  std::vector<std::string> overridden;  ///< For each of the program's that yields, a sentence.
};

/// `saved` may be null. What is null or absent on one side, as in another language, is not
/// compared.
ResumedOptions resume_options(const std::string& item, const Json& saved,
                              const boost::json::object& live, const std::set<std::string>& kept);

}  // namespace stepkeep
