#pragma once

// The files that Hugging Face's `from_pretrained` reads beside the weights.

#include <map>
#include <string>
#include <vector>

namespace stepkeep {

/// The item whose file is the one that PEFT loads.
inline constexpr const char* adapter_item = "adapter_model";

/// In place of PEFT's file, which no rank of a sharded model can write: a JSON object from each
/// name in that file to the name of its tensor in the item.
inline constexpr const char* adapter_names_file = "adapter_names.json";

/// From the name in an export, to the name in a checkpoint.
using ModelFiles = std::map<std::string, std::string>;

/// Those among `files` that belong in an export of `items`. Files at the top describe the model or
/// its adapter, and those in a folder with an item's name describe that item.
ModelFiles choose_model_files(const std::vector<std::string>& files,
                              const std::vector<std::string>& items);

}  // namespace stepkeep
