#include "field_reader.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>

#include "dtype.hpp"
#include "field_writer.hpp"
#include "refuse.hpp"

namespace stepkeep::libtorch {
namespace {

/// The name of the tensor that `value` stands for, if it stands for one.
std::optional<std::string> tensor_name(const Json& value) {
  const auto* name = value.is_object() ? value.get_object().if_contains(tensor_key) : nullptr;
  if (name == nullptr || !name->is_string()) return std::nullopt;
  return std::string(name->get_string());
}

bool is_alike(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.dtype() == b.dtype() && a.device() == b.device();
}

std::string excerpt(const Json& value) {
  constexpr std::size_t limit = 80;
  const auto text = dump_json(value);
  return text.size() > limit ? text.substr(0, limit) + "..." : text;
}

}  // namespace

Staging::Staging(const State& saved, const NamedTensors& live) : live_(live.begin(), live.end()) {
  for (const auto& tensor : saved.tensors) saved_.emplace(tensor.name, &tensor);
}

at::Tensor Staging::like(const std::string& name, const at::Tensor& model) {
  auto& target = targets_[name];
  if (target.defined()) return target;
  const auto live = live_.find(name);
  const bool reusable = live != live_.end() && is_alike(live->second, model);
  return target = reusable ? live->second : at::empty_like(model);
}

at::Tensor Staging::as_saved(const std::string& name, at::Device device) {
  if (const auto known = targets_.find(name); known != targets_.end()) return known->second;
  const auto saved = saved_.find(name);
  if (saved == saved_.end()) {
    refuse(ErrorCode::state_mismatch, "a saved field refers to the tensor '", name,
           "', which the checkpoint lacks");
  }
  const auto type = to_scalar_type(saved->second->dtype);
  if (!type) {
    refuse(ErrorCode::unsupported, "the tensor '", name, "' has the dtype ",
           to_string(saved->second->dtype), ", which needs a newer LibTorch");
  }
  return targets_[name] = at::empty(saved->second->shape, at::TensorOptions(*type).device(device));
}

Json Staging::scalar(const std::string& name) {
  const bool is_new = !targets_.contains(name);
  const auto scratch = as_saved(name, at::kCPU);
  if (scratch.numel() != 1) {
    refuse(ErrorCode::state_mismatch, "the saved tensor '", name, "' has the shape ",
           scratch.sizes(), " where a single number is expected");
  }
  if (is_new) {
    saved_.at(name)->read(0, {static_cast<std::byte*>(scratch.data_ptr()), scratch.nbytes()});
  }
  const auto number = scratch.item();
  if (number.isBoolean()) return number.toBool();
  if (number.isIntegral(false)) return number.toLong();
  return number.toDouble();
}

RestorePlan Staging::plan(Role role) {
  saved_.clear();
  live_.clear();
  return {.targets = view_all({targets_.begin(), targets_.end()}, role)};
}

FieldReader::FieldReader(const Json& saved, std::string owner, Staging& staging, Pass pass,
                         at::Tensor parameter)
    : saved_(saved.if_object()),
      owner_(std::move(owner)),
      staging_(&staging),
      assign_(pass == Pass::assign),
      parameter_(std::move(parameter)) {
  if (saved_ == nullptr) {
    refuse(ErrorCode::state_mismatch, owner_, " is ", excerpt(saved), ", not an object of fields");
  }
}

const Json* FieldReader::unvisited(std::string_view name) const {
  return visited_.contains(name) ? nullptr : saved_->if_contains(name);
}

void FieldReader::check_all_visited() const {
  for (const auto& field : *saved_) {
    const std::string_view name = field.key();
    if (field.value().is_null() || visited_.contains(name)) continue;
    refuse(ErrorCode::state_mismatch, owner_, " has the field '", name,
           "', which the live object lacks; skip this item to start it afresh");
  }
}

bool FieldReader::is_present(std::string_view name, bool /*live*/) {
  const auto* value = saved_->if_contains(name);
  return value != nullptr && !value->is_null();
}

void FieldReader::visit_value(std::string_view name, Json live, const Convert& convert) {
  const auto value = with_scalars(required(name));
  try {
    convert(value, assign_);
  } catch (const std::exception&) {
    misfit(name, "a value like " + excerpt(live));
  }
}

void FieldReader::visit_tensor(std::string_view name, at::Tensor& field, Form form) {
  at::Tensor target;
  if (form == Form::required || is_present(name, field.defined())) {
    const auto& value = required(name);
    const auto& model = parameter_.defined() ? parameter_ : field;
    if (form == Form::any_shape || !model.defined()) {
      target = free_tensor(name, value, field);
    } else if (const auto saved_name = tensor_name(value)) {
      target = staging_->like(*saved_name, model);
    } else {
      misfit(name, "a tensor");
    }
  }
  if (assign_) field = target;
}

void FieldReader::visit_list(std::string_view name, std::optional<std::vector<at::Tensor>>& field) {
  std::optional<std::vector<at::Tensor>> targets;
  if (is_present(name, field.has_value())) {
    const auto* list = required(name).if_array();
    if (list == nullptr) misfit(name, "a list of tensors");
    const auto live = field && !field->empty() ? field->front() : at::Tensor();
    targets.emplace();
    for (const auto& value : *list) {
      targets->push_back(value.is_null() ? at::Tensor() : free_tensor(name, value, live));
    }
  }
  if (assign_) field = std::move(targets);
}

const Json& FieldReader::required(std::string_view name) {
  const auto* value = saved_->if_contains(name);
  if (value == nullptr) {
    refuse(ErrorCode::state_mismatch, owner_, " lacks the field '", name,
           "'; skip this item to start it afresh");
  }
  visited_.emplace(name);
  return *value;
}

Json FieldReader::with_scalars(const Json& value) {
  if (const auto name = tensor_name(value)) return staging_->scalar(*name);
  if (!value.is_array()) return value;
  boost::json::array elements;
  for (const auto& element : value.get_array()) elements.push_back(with_scalars(element));
  return elements;
}

at::Tensor FieldReader::free_tensor(std::string_view name, const Json& value,
                                    const at::Tensor& live) {
  const auto& model = parameter_.defined() ? parameter_ : live;
  const auto options = model.defined() ? model.options() : at::TensorOptions(at::kDouble);
  // Python keeps a number in some places where LibTorch keeps a tensor, such as LBFGS's H_diag.
  if (value.is_number()) return at::scalar_tensor(value.to_number<double>(), options);
  const auto saved_name = tensor_name(value);
  if (!saved_name) misfit(name, "a tensor");
  return staging_->as_saved(*saved_name, options.device());
}

void FieldReader::misfit(std::string_view name, std::string_view expected) const {
  refuse(ErrorCode::state_mismatch, "the field '", name, "' of ", owner_, " is ",
         excerpt(saved_->at(name)), " where ", expected, " is expected");
}

}  // namespace stepkeep::libtorch
