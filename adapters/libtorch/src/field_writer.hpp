#pragma once

#include <string>

#include "stepkeep/libtorch/fields.hpp"
#include "stepkeep/libtorch/tensor.hpp"

namespace stepkeep::libtorch {

/// Where a JSON value stands for a tensor, it is `{"$tensor": name}`.
inline constexpr std::string_view tensor_key = "$tensor";

/// Turns fields into a JSON object, and adds their tensors to a list as "<prefix><field>".
class FieldWriter final : public Fields {
 public:
  FieldWriter(NamedTensors& tensors, std::string prefix)
      : tensors_(&tensors), prefix_(std::move(prefix)) {}

  boost::json::object take() && { return std::move(object_); }

 private:
  bool is_present(std::string_view /*name*/, bool live) override { return live; }
  void visit_value(std::string_view name, Json live, const Convert& convert) override;
  void visit_tensor(std::string_view name, at::Tensor& field, Form form) override;
  void visit_list(std::string_view name, std::optional<std::vector<at::Tensor>>& field) override;

  void add(std::string_view name, Json value);
  Json refer_to(std::string_view name, const at::Tensor& tensor);

  NamedTensors* tensors_;
  std::string prefix_;
  boost::json::object object_;
};

std::vector<Tensor> view_all(const NamedTensors& tensors, Role role);

}  // namespace stepkeep::libtorch
