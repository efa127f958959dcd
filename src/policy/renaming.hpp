#pragma once

// Saved names that differ from the live ones: rules that change them, and advice on which to use.

#include <set>
#include <string>
#include <utility>
#include <vector>

namespace stepkeep {

/// As `LoadOptions::rename`.
using Renames = std::vector<std::pair<std::string, std::string>>;

/// Adds the left side of each rule that applies to `used`.
std::string renamed(std::string name, const Renames& rules, std::set<std::string>& used);

/// A few names as they are, and many by their patterns, such as "layer.*.bias (12)".
std::string summarize(const std::vector<std::string>& names);

/// The arguments of `load_weights` that would settle these differences, as text. `matched` are the
/// names that both sides have.
std::string advise(const std::vector<std::string>& missing, const std::vector<std::string>& unused,
                   std::vector<std::string> matched);

}  // namespace stepkeep
