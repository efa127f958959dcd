#pragma once

#include <map>
#include <set>
#include <string>

#include "stepkeep/libtorch/fields.hpp"
#include "stepkeep/libtorch/tensor.hpp"

namespace stepkeep::libtorch {

/// The tensors that one restore of an item fills. It lasts from `check` to `apply`.
class Staging {
 public:
  /// `saved` must last until `plan`. Tensors in `live` are filled in place where they fit.
  Staging(const State& saved, const NamedTensors& live);

  // Each of these chooses the target of the saved tensor `name`, the first time it is asked.

  /// One with the shape, dtype and device of `model`, which the core then holds the saved one to.
  at::Tensor like(const std::string& name, const at::Tensor& model);
  /// One with the saved shape and dtype.
  at::Tensor as_saved(const std::string& name, at::Device device);
  /// Scratch memory. Returns the tensor's one element.
  Json scalar(const std::string& name);

  RestorePlan plan(Role role);

 private:
  std::map<std::string, const Tensor*> saved_;
  std::map<std::string, at::Tensor> live_;
  std::map<std::string, at::Tensor> targets_;
};

/// Reads fields from a JSON object. Whatever does not fit throws Error{state_mismatch}.
class FieldReader final : public Fields {
 public:
  enum class Pass : std::uint8_t { check, assign };

  /// `owner` names the object in messages. Tensors follow `parameter`, if it is defined.
  FieldReader(const Json& saved, std::string owner, Staging& staging, Pass pass,
              at::Tensor parameter = {});

  /// The saved value of `name`, if it has not been visited.
  [[nodiscard]] const Json* unvisited(std::string_view name) const;
  /// Throws if a saved field that is not null has not been visited.
  void check_all_visited() const;

 private:
  bool is_present(std::string_view name, bool live) override;
  void visit_value(std::string_view name, Json live, const Convert& convert) override;
  void visit_tensor(std::string_view name, at::Tensor& field, Form form) override;
  void visit_list(std::string_view name, std::optional<std::vector<at::Tensor>>& field) override;

  const Json& required(std::string_view name);
  /// Python keeps some numbers, such as `step`, in tensors.
  Json with_scalars(const Json& value);
  at::Tensor free_tensor(std::string_view name, const Json& value, const at::Tensor& live);
  [[noreturn]] void misfit(std::string_view name, std::string_view expected) const;

  const boost::json::object* saved_;
  std::string owner_;
  Staging* staging_;
  bool assign_;
  at::Tensor parameter_;
  std::set<std::string, std::less<>> visited_;
};

}  // namespace stepkeep::libtorch
