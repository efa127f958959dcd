// The fields of torch's own optimizers, under the names that Python gives them, and of the user's.

#include "optimizer_formats.hpp"

#include <c10/util/Type.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <mutex>

#include "refuse.hpp"

namespace stepkeep::libtorch {
namespace {

namespace optim = torch::optim;
using detail::make_format;
using detail::OptimizerFormat;

void sgd_options(Fields& fields, optim::SGDOptions& options) {
  fields("lr", options.lr());
  fields("momentum", options.momentum());
  fields("dampening", options.dampening());
  fields("weight_decay", options.weight_decay());
  fields("nesterov", options.nesterov());
}

void sgd_state(Fields& fields, optim::SGDParamState& state) {
  fields("momentum_buffer", state.momentum_buffer());
}

template <class Options>
void adam_options(Fields& fields, Options& options) {
  fields("lr", options.lr());
  fields("betas", options.betas());
  fields("eps", options.eps());
  fields("weight_decay", options.weight_decay());
  fields("amsgrad", options.amsgrad());
}

template <class ParamState>
void adam_state(Fields& fields, ParamState& state) {
  fields("step", state.step());
  fields("exp_avg", state.exp_avg());
  fields("exp_avg_sq", state.exp_avg_sq());
  fields.optional("max_exp_avg_sq", state.max_exp_avg_sq());
}

void adagrad_options(Fields& fields, optim::AdagradOptions& options) {
  fields("lr", options.lr());
  fields("lr_decay", options.lr_decay());
  fields("weight_decay", options.weight_decay());
  fields("initial_accumulator_value", options.initial_accumulator_value());
  fields("eps", options.eps());
}

void adagrad_state(Fields& fields, optim::AdagradParamState& state) {
  fields("step", state.step());
  fields("sum", state.sum());
}

void rmsprop_options(Fields& fields, optim::RMSpropOptions& options) {
  fields("lr", options.lr());
  fields("alpha", options.alpha());
  fields("eps", options.eps());
  fields("weight_decay", options.weight_decay());
  fields("momentum", options.momentum());
  fields("centered", options.centered());
}

void rmsprop_state(Fields& fields, optim::RMSpropParamState& state) {
  fields("step", state.step());
  fields("square_avg", state.square_avg());
  fields.optional("momentum_buffer", state.momentum_buffer());
  fields.optional("grad_avg", state.grad_avg());
}

void lbfgs_options(Fields& fields, optim::LBFGSOptions& options) {
  fields("lr", options.lr());
  fields("max_iter", options.max_iter());
  fields("max_eval", options.max_eval());
  fields("tolerance_grad", options.tolerance_grad());
  fields("tolerance_change", options.tolerance_change());
  fields("history_size", options.history_size());
  fields("line_search_fn", options.line_search_fn());
}

/// The first parameter's entry holds vectors over all parameters, laid end to end.
void lbfgs_state(Fields& fields, optim::LBFGSParamState& state) {
  fields("func_evals", state.func_evals());
  fields("n_iter", state.n_iter());
  fields.optional("t", state.t());
  fields.optional("prev_loss", state.prev_loss());
  fields.any_shape("d", state.d());
  fields.any_shape("H_diag", state.H_diag());
  fields.any_shape("prev_flat_grad", state.prev_flat_grad());
  fields.any_shape("old_dirs", state.old_dirs());
  fields.any_shape("old_stps", state.old_stps());
  fields.any_shape("ro", state.ro());
  fields.any_shape("al", state.al());
}

struct Registry {
  std::mutex mutex;
  /// Newest first.
  std::deque<OptimizerFormat> formats = {
      make_format<optim::SGD>("SGD", sgd_options, sgd_state, ParameterOrder::free),
      make_format<optim::Adam>("Adam", adam_options<optim::AdamOptions>,
                               adam_state<optim::AdamParamState>, ParameterOrder::free),
      make_format<optim::AdamW>("AdamW", adam_options<optim::AdamWOptions>,
                                adam_state<optim::AdamWParamState>, ParameterOrder::free),
      make_format<optim::Adagrad>("Adagrad", adagrad_options, adagrad_state, ParameterOrder::free),
      make_format<optim::RMSprop>("RMSprop", rmsprop_options, rmsprop_state, ParameterOrder::free),
      make_format<optim::LBFGS>("LBFGS", lbfgs_options, lbfgs_state, ParameterOrder::fixed)};
};

Registry& registry() {
  static Registry instance;
  return instance;
}

}  // namespace

void detail::add_format(OptimizerFormat format) {
  const std::scoped_lock lock(registry().mutex);
  registry().formats.push_front(std::move(format));
}

void detail::refuse_class(const std::type_info& found, const std::type_info& expected) {
  refuse(ErrorCode::unsupported, "the optimizer holds a ", c10::demangle(found.name()), " where a ",
         c10::demangle(expected.name()), " is expected; describe it with register_optimizer");
}

OptimizerFormat format_of(const optim::Optimizer& optimizer) {
  const std::scoped_lock lock(registry().mutex);
  for (const auto& format : registry().formats) {
    if (*format.optimizer == typeid(optimizer)) return format;
  }
  for (const auto& format : registry().formats) {
    if (format.is_base_of(optimizer)) return format;
  }
  refuse(ErrorCode::unsupported, "the optimizer ", c10::demangle(typeid(optimizer).name()),
         " is unknown; describe it with register_optimizer");
}

}  // namespace stepkeep::libtorch
