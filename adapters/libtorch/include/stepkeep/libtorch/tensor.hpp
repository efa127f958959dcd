#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "stepkeep/stateful.hpp"

namespace stepkeep::libtorch {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;
/// Lists tensors as they are now. It is called afresh for every save and restore.
using TensorSource = std::function<NamedTensors()>;

/// Makes a stepkeep::Tensor for a `Stateful` of your own. It copies nothing, and keeps the storage
/// alive. Throws Error{unsupported}, with `name`, for a layout or a dtype that safetensors lacks.
Tensor view(std::string name, const at::Tensor& tensor, Role role = Role::other);

/// An item for parameters and buffers that are not in a module. A restore fills them in place.
/// Undefined tensors are left out, and a parameter that requires no gradient counts as frozen. The
/// default generators come along as "rng", unless something else is tracked under that name.
std::shared_ptr<Stateful> weights_state(TensorSource parameters, TensorSource buffers = {});

}  // namespace stepkeep::libtorch
