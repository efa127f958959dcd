#pragma once

// Tensors whose bytes stay in their safetensors files until they are read.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "io/disk.hpp"
#include "stepkeep/tensor.hpp"

namespace stepkeep {

using SharedFile = std::shared_ptr<const InputFile>;

/// The tensors of the safetensors file or index `name`, with a tensor for each tied name too.
/// `open` is given that name and those of the shards. If the index lists all of the `wanted` names,
/// only their shards are read. Throws Error{malformed}.
std::vector<Tensor> read_tensors(const std::string& name,
                                 const std::function<SharedFile(const std::string&)>& open,
                                 std::span<const std::string> wanted = {});

}  // namespace stepkeep
