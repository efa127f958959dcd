#include "attribute_writer.hpp"

#include <ATen/core/enum_type.h>

#include <algorithm>
#include <array>
#include <boost/json/value_from.hpp>
#include <functional>
#include <numeric>

#include "refuse.hpp"

namespace stepkeep::torchscript {
namespace {

using boost::json::array;
using boost::json::object;
using boost::json::value_from;
using c10::TypeKind;

const void* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

/// The dimensions, from the outermost in memory to the innermost.
Shape dim_order(const at::Tensor& tensor) {
  Shape order(tensor.sizes().size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](auto dim) { return tensor.stride(dim); });
  return order;
}

}  // namespace

bool is_storable(const c10::Type& type) {
  switch (type.kind()) {
    case TypeKind::NoneType:
    case TypeKind::BoolType:
    case TypeKind::IntType:
    case TypeKind::FloatType:
    case TypeKind::ComplexType:
    case TypeKind::StringType:
    case TypeKind::DeviceObjType:
    case TypeKind::EnumType:
    case TypeKind::TensorType:
    case TypeKind::OptionalType:
    case TypeKind::UnionType:
    case TypeKind::ListType:
    case TypeKind::TupleType:
    case TypeKind::DictType:
      return true;
    case TypeKind::ClassType:
      return !type.is_module() && !is_opaque_class(type);
    default:
      return false;
  }
}

AttributeWriter::AttributeWriter(const libtorch::NamedTensors& weights) {
  for (const auto& weight : weights) {
    const auto& [name, tensor] = weight;
    first_names_.emplace(tensor.unsafeGetTensorImpl(), name);
    if (const auto* storage = storage_of(tensor)) weights_by_storage_.emplace(storage, weight);
  }
}

Json AttributeWriter::write(const std::string& name, const c10::Type& type,
                            const c10::IValue& value) {
  if (value.isNone()) return nullptr;
  if (type.kind() == TypeKind::OptionalType) return write(name, *type.containedType(0), value);
  if (type.kind() == TypeKind::UnionType) return write_union(name, type, value);
  if (is_mutable(value)) {
    const auto [first, is_new] = first_names_.emplace(value.internalToPointer(), name);
    if (!is_new) return object{{"$same", first->second}};
  }
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isComplexDouble()) {
    return array{value.toComplexDouble().real(), value.toComplexDouble().imag()};
  }
  if (value.isString()) return value_from(value.toStringRef());
  if (value.isDevice()) return value_from(value.toDevice().str());
  if (value.isEnum()) return value_from(value.toEnumHolder()->name());
  if (value.isTensor()) return write_tensor(name, value.toTensor());
  if (value.isList()) return write_sequence(name, type, value.toListRef());
  if (value.isTuple()) return write_sequence(name, type, value.toTupleRef().elements());
  if (value.isGenericDict()) return write_dict(name, type, value);
  return write_object(name, value.toObjectRef());
}

Json AttributeWriter::write_tensor(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  if (const auto found = weights_by_storage_.find(storage_of(tensor));
      found != weights_by_storage_.end() && found->second.second.dtype() == tensor.dtype()) {
    const auto& [weight_name, weight] = found->second;
    return object{{"$view", weight_name},
                  {"shape", value_from(tensor.sizes().vec())},
                  {"strides", value_from(tensor.strides().vec())},
                  {"offset", tensor.storage_offset() - weight.storage_offset()}};
  }
  tensors_.push_back(libtorch::view(name, tensor));
  object form{{"$tensor", name}};
  // The order in memory decides the order of sums, and so the last bits of a result.
  if (!tensor.is_contiguous()) form["dim_order"] = value_from(dim_order(tensor));
  if (tensor.is_leaf() && tensor.requires_grad()) form["requires_grad"] = true;
  if (!tensor.is_cpu()) form["on_accelerator"] = true;
  return form;
}

Json AttributeWriter::write_union(const std::string& name, const c10::Type& type,
                                  const c10::IValue& value) {
  for (const auto& member : type.containedTypes()) {
    if (!value.type()->isSubtypeOf(*member)) continue;
    return object{{"$type", short_name(*member)}, {"value", write(name, *member, value)}};
  }
  libtorch::refuse(ErrorCode::invalid_use, "the attribute '", name, "' is declared as ",
                   short_name(type), ", but holds a ", short_name(*value.type()));
}

Json AttributeWriter::write_sequence(const std::string& name, const c10::Type& type,
                                     c10::ArrayRef<c10::IValue> elements) {
  array form;
  for (std::size_t i = 0; i < elements.size(); ++i) {
    const auto element_type = type.containedType(type.kind() == TypeKind::ListType ? 0 : i);
    form.push_back(write(c10::str(name, '[', i, ']'), *element_type, elements[i]));
  }
  return form;
}

Json AttributeWriter::write_dict(const std::string& name, const c10::Type& type,
                                 const c10::IValue& value) {
  array pairs;
  for (const auto& entry : value.toGenericDict()) {
    const std::array pair{entry.key(), entry.value()};
    pairs.push_back(write_sequence(c10::str(name, '[', pairs.size(), ']'), type, pair));
  }
  return pairs;
}

Json AttributeWriter::write_object(const std::string& name, const c10::ivalue::Object& object) {
  boost::json::object form;
  const auto type = object.type();
  for (std::size_t i = 0; i < type->numAttributes(); ++i) {
    const auto& member = type->getAttributeName(i);
    form[member] = write(c10::str(name, '.', member), *type->getAttribute(i), object.getSlot(i));
  }
  return form;
}

}  // namespace stepkeep::torchscript
