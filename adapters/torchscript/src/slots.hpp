#pragma once

// The one walk over a scripted module, which sorts its slots and gives them their names.

#include <torch/csrc/jit/api/module.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "stepkeep/libtorch/tensor.hpp"

namespace stepkeep::torchscript {

/// A named place in a module or in one of its children.
struct Slot {
  enum class Kind : std::uint8_t { module, parameter, buffer, attribute };

  std::string name;  ///< In full, such as "layer1.0.conv1.weight".
  torch::jit::ObjectPtr owner;
  std::size_t index;

  [[nodiscard]] Kind kind() const;
  /// As declared, which may be wider than the value's.
  [[nodiscard]] c10::TypePtr type() const { return owner->type()->getAttribute(index); }
  [[nodiscard]] const c10::IValue& value() const { return owner->getSlot(index); }
};

/// The slots of one kind, in the order of the eager model's: a module's own before its children's.
std::vector<Slot> slots_of(const torch::jit::Module& module, Slot::Kind kind);

/// The parameters or the buffers, without those that are None.
libtorch::NamedTensors tensors_of(const torch::jit::Module& module, Slot::Kind kind);
/// The parameters, then the buffers.
libtorch::NamedTensors weights_of(const torch::jit::Module& module);

/// Whether a change through one name would show under another.
bool is_mutable(const c10::IValue& value);

/// The first of `type` and the types inside it that `matches`, or null.
c10::TypePtr find_type(const c10::TypePtr& type, bool (*matches)(const c10::Type&));

/// Whether C++ defines the class, so that its members are out of a script's sight.
bool is_opaque_class(const c10::Type& type);

/// `type` if it has a name of its own, as classes, enums and functions do. Otherwise null.
c10::NamedTypePtr as_named(const c10::Type& type);

/// The type as a script spells it, without the Python modules that its classes came from.
std::string short_name(const c10::Type& type);

}  // namespace stepkeep::torchscript
