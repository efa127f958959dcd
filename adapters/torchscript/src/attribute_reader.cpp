#include "attribute_reader.hpp"

#include <ATen/core/enum_type.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>

#include <boost/json/value_to.hpp>
#include <stdexcept>
#include <utility>

#include "dtype.hpp"
#include "refuse.hpp"

namespace stepkeep::torchscript {
namespace {

using boost::json::value_to;
using c10::TypeKind;

/// Like Boost's and torch's own exceptions here, it says that a form does not fit its type.
void require(bool fits) {
  if (!fits) throw std::invalid_argument("the form does not fit");
}

const Json* member_of(const Json& form, std::string_view key) {
  return form.is_object() ? form.get_object().if_contains(key) : nullptr;
}

c10::IValue read_enum(const c10::EnumTypePtr& type, const Json& form) {
  const auto members = type->enumNamesValues();
  const auto* found =
      std::ranges::find(members, value_to<std::string>(form), &c10::EnumNameValue::first);
  require(found != members.end());
  return c10::IValue(
      c10::make_intrusive<c10::ivalue::EnumHolder>(type, found->first, found->second));
}

/// A plain tuple takes its type from its members, as one that a script builds does.
c10::IValue tuple_of(const c10::TypePtr& type, std::vector<c10::IValue> members) {
  if (!as_named(*type)) return c10::ivalue::Tuple::create(std::move(members));
  return c10::ivalue::Tuple::createNamed(std::move(members), type);
}

}  // namespace

AttributeReader::AttributeReader(const State& saved, const libtorch::NamedTensors& weights)
    : by_name_(weights.begin(), weights.end()) {
  for (const auto& tensor : saved.tensors) unclaimed_.emplace(tensor.name, &tensor);
  if (!weights.empty()) module_device_ = weights.front().second.device();
}

RestorePlan AttributeReader::plan() const {
  RestorePlan plan{.targets = targets_};
  for (const auto& [name, tensor] : unclaimed_) plan.ignored.push_back(name);
  return plan;
}

c10::IValue AttributeReader::read(const std::string& name, const c10::TypePtr& type,
                                  const Json& form) try {
  auto value = read_as(name, type, form);
  if (is_mutable(value)) by_name_.emplace(name, value);
  return value;
} catch (const Error&) {
  throw;
} catch (const std::exception&) {
  libtorch::refuse(ErrorCode::state_mismatch, "'", name, "' was saved as ",
                   dump_json(form).substr(0, 100), ", which does not fit the live ",
                   short_name(*type), ". Leave the attribute out, or skip the item");
}

c10::IValue AttributeReader::read_as(const std::string& name, const c10::TypePtr& type,
                                     const Json& form) {
  if (form.is_null() && c10::NoneType::get()->isSubtypeOf(*type)) return {};
  if (const auto* first_name = member_of(form, "$same")) {
    return read_same(*type, value_to<std::string>(*first_name));
  }
  switch (type->kind()) {
    case TypeKind::BoolType:
      return form.as_bool();
    case TypeKind::IntType:
      return form.as_int64();
    case TypeKind::FloatType:
      return form.as_double();
    case TypeKind::ComplexType:
      return c10::complex(form.at(0).as_double(), form.at(1).as_double());
    case TypeKind::StringType:
      return value_to<std::string>(form);
    case TypeKind::DeviceObjType:
      return c10::Device(value_to<std::string>(form));
    case TypeKind::EnumType:
      return read_enum(type->expect<c10::EnumType>(), form);
    case TypeKind::TensorType:
      return read_tensor(form);
    case TypeKind::OptionalType:
      return read_as(name, type->containedType(0), form);
    case TypeKind::ListType:
      return read_list(name, *type, form);
    case TypeKind::TupleType:
      return tuple_of(type, read_members(name, *type, form));
    case TypeKind::DictType:
      return read_dict(name, *type, form);
    case TypeKind::ClassType:
      return read_object(name, type->expect<c10::ClassType>(), form);
    default:
      return read_union(name, *type, form);
  }
}

c10::IValue AttributeReader::read_same(const c10::Type& type, const std::string& first_name) {
  const auto& value = by_name_.at(first_name);
  require(value.type()->isSubtypeOf(type));
  return value;
}

at::Tensor AttributeReader::read_tensor(const Json& form) {
  if (form.is_null()) return {};
  if (const auto* weight_name = member_of(form, "$view")) {
    const auto weight = by_name_.at(value_to<std::string>(*weight_name)).toTensor().detach();
    return weight.as_strided(value_to<Shape>(form.at("shape")), value_to<Shape>(form.at("strides")),
                             weight.storage_offset() + value_to<std::int64_t>(form.at("offset")));
  }
  const auto entry = unclaimed_.extract(value_to<std::string>(form.at("$tensor")));
  require(!entry.empty());
  const auto& saved = *entry.mapped();
  const auto dtype = libtorch::to_scalar_type(saved.dtype);
  if (!dtype) {
    libtorch::refuse(ErrorCode::unsupported, "'", saved.name, "' was saved as ",
                     to_string(saved.dtype), ", which needs a newer LibTorch");
  }
  const auto options = at::TensorOptions(*dtype).device(
      member_of(form, "on_accelerator") != nullptr ? module_device_ : c10::kCPU);
  const auto* order = member_of(form, "dim_order");
  auto tensor = order != nullptr ? at::empty_permuted(saved.shape, value_to<Shape>(*order), options)
                                 : at::empty(saved.shape, options);
  if (member_of(form, "requires_grad") != nullptr) tensor.set_requires_grad(true);
  targets_.push_back(libtorch::view(saved.name, tensor));
  return tensor;
}

c10::IValue AttributeReader::read_union(const std::string& name, const c10::Type& type,
                                        const Json& form) {
  const auto members = type.containedTypes();
  const auto* found = std::ranges::find(members, value_to<std::string>(form.at("$type")),
                                        [](const auto& member) { return short_name(*member); });
  require(found != members.end());
  return read_as(name, *found, form.at("value"));
}

c10::IValue AttributeReader::read_list(const std::string& name, const c10::Type& type,
                                       const Json& form) {
  const c10::impl::GenericList list(type.containedType(0));
  for (const auto& element : form.as_array()) {
    list.push_back(read(c10::str(name, '[', list.size(), ']'), type.containedType(0), element));
  }
  return list;
}

c10::IValue AttributeReader::read_dict(const std::string& name, const c10::Type& type,
                                       const Json& form) {
  const c10::impl::GenericDict dict(type.containedType(0), type.containedType(1));
  for (const auto& pair : form.as_array()) {
    const auto entry = read_members(c10::str(name, '[', dict.size(), ']'), type, pair);
    require(dict.insert(entry[0], entry[1]).second);
  }
  return dict;
}

c10::IValue AttributeReader::read_object(const std::string& name, const c10::ClassTypePtr& type,
                                         const Json& form) {
  require(form.as_object().size() == type->numAttributes());
  auto object = c10::ivalue::Object::create(c10::StrongTypePtr(type->compilation_unit(), type),
                                            type->numAttributes());
  for (const auto& [key, member] : form.as_object()) {
    const auto slot = type->getAttributeSlot(key);
    object->setSlot(slot, read(c10::str(name, '.', key), type->getAttribute(slot), member));
  }
  return object;
}

std::vector<c10::IValue> AttributeReader::read_members(const std::string& name,
                                                       const c10::Type& type, const Json& form) {
  require(form.as_array().size() == type.containedTypes().size());
  std::vector<c10::IValue> members;
  for (const auto& member_type : type.containedTypes()) {
    const auto i = members.size();
    members.push_back(read(c10::str(name, '[', i, ']'), member_type, form.at(i)));
  }
  return members;
}

}  // namespace stepkeep::torchscript
