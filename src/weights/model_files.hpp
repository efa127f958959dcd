#pragma once

// The files that Hugging Face's `from_pretrained` reads beside the weights.

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "weights/export_plan.hpp"

namespace stepkeep {

/// The item whose file is the one that PEFT loads.
inline constexpr const char* adapter_item = "adapter_model";
inline constexpr const char* adapter_config_file = "adapter_config.json";
/// The plan that an export was made by, with the `item` that it was applied to.
inline constexpr const char* export_origin_file = "export.origin.json";

/// Where a reader finds no `item`: whether it takes PEFT's adapter in its place.
inline bool adapter_stands_in_for(const std::string& item) { return item == "model"; }

/// What the writers' files say about the model among an export's items.
struct ModelDescription {
  std::string item{};  ///< Empty if they describe none.
  /// From the name in an export to the name in a checkpoint.
  std::map<std::string, std::string> files{};
  ExportPlan plan{};
  /// Null if no library has given a plan. `plan` then has only the adapters that the files show.
  Json recorded_plan{};

  /// Whether the export holds the adapters in place of the item.
  [[nodiscard]] bool is_adapted() const {
    return recorded_plan.is_null() ? plan.adapters.contains("") : !plan.adapters.empty();
  }
};

using ReadText = std::function<std::string(const std::string& file)>;

/// Chooses among `files` for an export of `items`. Files in a folder with an item's name describe
/// that item, and those at the top describe the model. Throws Error{unsupported} if the plan
/// refuses.
ModelDescription describe_model(const std::vector<std::string>& files,
                                const std::vector<std::string>& items, const ReadText& read);

inline bool is_config_file(std::string_view name) { return name.ends_with("config.json"); }

/// The text of a config file, with null for the places that the model or its parts were read from.
std::string without_local_paths(std::string config);

}  // namespace stepkeep
