#include "slots.hpp"

#include <optional>
#include <utility>

namespace stepkeep::torchscript {
namespace {

void collect(const torch::jit::ObjectPtr& module, const std::string& prefix, Slot::Kind kind,
             std::vector<Slot>& found) {
  std::vector<Slot> children;
  for (std::size_t i = 0; i < module->slots().size(); ++i) {
    const Slot slot{prefix + module->type()->getAttributeName(i), module, i};
    if (slot.kind() == kind) found.push_back(slot);
    if (slot.kind() == Slot::Kind::module) children.push_back(slot);
  }
  for (const auto& child : children) {
    collect(child.value().toObject(), child.name + ".", kind, found);
  }
}

}  // namespace

Slot::Kind Slot::kind() const {
  if (value().isModule()) return Kind::module;
  if (owner->type()->is_parameter(index)) return Kind::parameter;
  return owner->type()->is_buffer(index) ? Kind::buffer : Kind::attribute;
}

std::vector<Slot> slots_of(const torch::jit::Module& module, Slot::Kind kind) {
  std::vector<Slot> found;
  collect(module._ivalue(), "", kind, found);
  return found;
}

libtorch::NamedTensors tensors_of(const torch::jit::Module& module, Slot::Kind kind) {
  libtorch::NamedTensors tensors;
  for (const auto& slot : slots_of(module, kind)) {
    if (slot.value().isTensor() && slot.value().toTensor().defined()) {
      tensors.emplace_back(slot.name, slot.value().toTensor());
    }
  }
  return tensors;
}

libtorch::NamedTensors weights_of(const torch::jit::Module& module) {
  auto weights = tensors_of(module, Slot::Kind::parameter);
  for (auto& buffer : tensors_of(module, Slot::Kind::buffer)) weights.push_back(std::move(buffer));
  return weights;
}

bool is_mutable(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().defined();
  return value.isList() || value.isGenericDict() || value.isObject();
}

c10::TypePtr find_type(const c10::TypePtr& type, bool (*matches)(const c10::Type&)) {
  if (matches(*type)) return type;
  for (const auto& inner : type->containedTypes()) {
    if (auto found = find_type(inner, matches)) return found;
  }
  return nullptr;
}

bool is_opaque_class(const c10::Type& type) {
  return type.kind() == c10::TypeKind::ClassType &&
         type.annotation_str().starts_with("__torch__.torch.classes.");
}

c10::NamedTypePtr as_named(const c10::Type& type) {
  // torch's own cast<NamedType> overlooks enums.
  const auto* named = dynamic_cast<const c10::NamedType*>(&type);
  if (named == nullptr || !named->name()) return nullptr;
  return std::static_pointer_cast<c10::NamedType>(
      std::const_pointer_cast<c10::SharedType>(named->shared_from_this()));
}

std::string short_name(const c10::Type& type) {
  return type.annotation_str([](const c10::Type& part) -> std::optional<std::string> {
    const auto named = as_named(part);
    if (!named) return std::nullopt;
    return named->name().value_or(c10::QualifiedName()).name();
  });
}

}  // namespace stepkeep::torchscript
