#include "field_writer.hpp"

#include "refuse.hpp"

namespace stepkeep::libtorch {

void FieldWriter::visit_value(std::string_view name, Json live, const Convert& /*convert*/) {
  add(name, std::move(live));
}

void FieldWriter::visit_tensor(std::string_view name, at::Tensor& field, Form form) {
  if (field.defined()) {
    add(name, refer_to(name, field));
  } else if (form == Form::required) {
    refuse(ErrorCode::invalid_use, "the tensor '", prefix_, name,
           "' is undefined; if it may be, visit it with Fields::optional or Fields::any_shape");
  }
}

void FieldWriter::visit_list(std::string_view name, std::optional<std::vector<at::Tensor>>& field) {
  if (!field) return;
  boost::json::array list;
  for (const auto& tensor : *field) {
    list.push_back(tensor.defined() ? refer_to(c10::str(name, '.', list.size()), tensor) : Json());
  }
  add(name, std::move(list));
}

void FieldWriter::add(std::string_view name, Json value) {
  if (!object_.emplace(name, std::move(value)).second) {
    refuse(ErrorCode::invalid_use, "two fields are named '", prefix_, name, "'; rename one");
  }
}

Json FieldWriter::refer_to(std::string_view name, const at::Tensor& tensor) {
  const auto& named = tensors_->emplace_back(prefix_ + std::string(name), tensor);
  return boost::json::object{{tensor_key, named.first}};
}

std::vector<Tensor> view_all(const NamedTensors& tensors, Role role) {
  std::vector<Tensor> views;
  views.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) views.push_back(view(name, tensor, role));
  return views;
}

}  // namespace stepkeep::libtorch
