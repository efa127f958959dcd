#pragma once

// Reads an export under the names that its model has while it is live.

#include "store/checkpoint/checkpoint_reader.hpp"
#include "weights/warm_start.hpp"

namespace stepkeep {

/// If the `weights` of `item` come from an export that has rearranged them, undoes that, unless
/// `wanted` gives tensors under the published names. A plain file goes by `assumed_plan`, if not
/// null.
void use_model_names(Disk disk, Weights& weights, const std::string& item,
                     const std::function<std::vector<Tensor>()>& wanted,
                     const Json& assumed_plan = {});

/// The tensors of all adapters in an export, if that records their names in the model.
std::optional<Weights> read_exported_adapters(CheckpointReader& reader, std::size_t threads);

}  // namespace stepkeep
