#pragma once

#include <ATen/core/Tensor.h>

#include <boost/json/value_from.hpp>
#include <boost/json/value_to.hpp>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "stepkeep/stateful.hpp"

namespace stepkeep::libtorch {

/// Lists the variables that make up an object's state. The same function then saves and restores
/// them:
///
///     void visit(Fields& fields, LionState& state) {
///       fields("step", state.step);                 // any value that Boost.JSON converts
///       fields("exp_avg", state.exp_avg);           // a tensor of a known shape
///       fields.optional("maximum", state.maximum);  // may be absent or undefined
///       fields.any_shape("history", state.history); // takes its shape from the checkpoint
///     }
///
/// Use it with `register_optimizer`, `scheduler_state` and `fields_state`.
class Fields {
 public:
  virtual ~Fields() = default;

  /// A number, a string, or anything else that Boost.JSON converts.
  template <class T>
  void operator()(std::string_view name, T& field) {
    visit_value(name, boost::json::value_from(std::as_const(field)),
                [&](const Json& saved, bool assign) {
                  auto value = boost::json::value_to<T>(saved);
                  if (assign) field = std::move(value);
                });
  }
  /// A tensor, which must be defined. In an optimizer's state, the saved one must have the shape
  /// and dtype of its parameter. Elsewhere it must have those that `field` has now.
  void operator()(std::string_view name, at::Tensor& field);

  /// A value that older checkpoints may lack. A restore from one of those leaves it as it is.
  template <class T>
  void optional(std::string_view name, T& field) {
    if (is_present(name, true)) (*this)(name, field);
  }
  /// A tensor that may be undefined.
  void optional(std::string_view name, at::Tensor& field);

  /// Tensors that may be undefined, and that take their shape and dtype from the checkpoint.
  void any_shape(std::string_view name, at::Tensor& field);
  void any_shape(std::string_view name, std::vector<at::Tensor>& field);
  void any_shape(std::string_view name, std::deque<at::Tensor>& field);
  void any_shape(std::string_view name, std::optional<std::vector<at::Tensor>>& field);

 protected:
  enum class Form : std::uint8_t { required, optional, any_shape };
  /// Throws if `saved` does not convert to the field's type.
  using Convert = std::function<void(const Json& saved, bool assign)>;

  Fields() = default;
  Fields(const Fields&) = default;
  Fields& operator=(const Fields&) = default;

 private:
  /// Whether the side being read has the field: `live` in a save, the checkpoint in a restore.
  virtual bool is_present(std::string_view name, bool live) = 0;
  virtual void visit_value(std::string_view name, Json live, const Convert& convert) = 0;
  virtual void visit_tensor(std::string_view name, at::Tensor& field, Form form) = 0;
  virtual void visit_list(std::string_view name, std::optional<std::vector<at::Tensor>>& field) = 0;
};

/// An item made of the variables that `visit` names. `contract` is what must be the same on resume.
/// A restore calls `visit` several times, and changes the variables only in the last call.
///
///     checkpoints.track("queue", fields_state([&](Fields& fields) { fields("keys", keys); }));
std::shared_ptr<Stateful> fields_state(std::function<void(Fields&)> visit, Json contract = nullptr);

}  // namespace stepkeep::libtorch
