#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <typeinfo>

#include "stepkeep/libtorch/fields.hpp"
#include "stepkeep/libtorch/tensor.hpp"

namespace stepkeep::libtorch {

/// The group options and the state of `optimizer`, keyed by the names that `parameters` gives.
/// A tied parameter goes by its first name. `optimizer` must outlive every later save and restore.
///
/// Throws Error{unsupported} unless it is SGD, Adam, AdamW, Adagrad, RMSprop, LBFGS or a registered
/// type, or derives from one.
std::shared_ptr<Stateful> optimizer_state(torch::optim::Optimizer& optimizer,
                                          TensorSource parameters);

/// Whether an optimizer's state still fits once a group lists its parameters in another order.
enum class ParameterOrder : std::uint8_t { free, fixed };

namespace detail {

/// What `register_optimizer` is told, without its types.
struct OptimizerFormat {
  std::string type;
  ParameterOrder order;
  const std::type_info* optimizer;
  bool (*is_base_of)(const torch::optim::Optimizer&);
  std::unique_ptr<torch::optim::OptimizerParamState> (*new_state)();
  std::function<void(Fields&, torch::optim::OptimizerOptions&)> visit_options;
  std::function<void(Fields&, torch::optim::OptimizerParamState&)> visit_state;
};

void add_format(OptimizerFormat format);
[[noreturn]] void refuse_class(const std::type_info& found, const std::type_info& expected);

/// A subclass of `Exact` would lose its own fields, so it is refused.
template <class Exact, class Base>
Exact& exactly(Base& object) {
  if (typeid(object) != typeid(Exact)) refuse_class(typeid(object), typeid(Exact));
  return static_cast<Exact&>(object);
}

template <class Optimizer, class Options, class ParamState>
OptimizerFormat make_format(std::string_view type, void (*options)(Fields&, Options&),
                            void (*state)(Fields&, ParamState&), ParameterOrder order) {
  return {.type = std::string(type),
          .order = order,
          .optimizer = &typeid(Optimizer),
          .is_base_of =
              [](const torch::optim::Optimizer& other) {
                return dynamic_cast<const Optimizer*>(&other) != nullptr;
              },
          .new_state = []() -> std::unique_ptr<torch::optim::OptimizerParamState> {
            return std::make_unique<ParamState>();
          },
          .visit_options = [=](Fields& fields,
                               auto& group) { options(fields, exactly<Options>(group)); },
          .visit_state = [=](Fields& fields,
                             auto& entry) { state(fields, exactly<ParamState>(entry)); }};
}

}  // namespace detail

/// Teaches `optimizer_state` and `track` an optimizer of your own, for the rest of the process.
/// `type` names it in the contract. `options` visits one group's options, and `state` one
/// parameter's entry in `Optimizer::state()`. Safe from any thread; the last registration wins.
template <class Optimizer, class Options, class ParamState>
void register_optimizer(std::string_view type, void (*options)(Fields&, Options&),
                        void (*state)(Fields&, ParamState&),
                        ParameterOrder order = ParameterOrder::free) {
  detail::add_format(detail::make_format<Optimizer>(type, options, state, order));
}

}  // namespace stepkeep::libtorch
