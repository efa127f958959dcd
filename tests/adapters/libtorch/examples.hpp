#pragma once

// Tensors and optimizers that both the C++ tests and test_stock_tools.py go through.

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "stepkeep/libtorch.hpp"
#include "torch_headers.hpp"

namespace stepkeep::test {

namespace optim = torch::optim;

/// A module that holds whatever it is given.
struct Bag : torch::nn::Module {
  explicit Bag(const libtorch::NamedTensors& parameters,
               const libtorch::NamedTensors& buffers = {}) {
    for (const auto& [name, tensor] : parameters) register_parameter(name, tensor);
    for (const auto& [name, tensor] : buffers) register_buffer(name, tensor);
  }
};

/// One [2,3] tensor of each dtype, under Python's name for it. Byte i is `i * factor % 251`.
inline libtorch::NamedTensors every_dtype(int factor) {
  using Type = c10::ScalarType;
  const std::map<std::string, Type> types = {
      {"uint8", Type::Byte},
      {"int8", Type::Char},
      {"uint16", Type::UInt16},
      {"int16", Type::Short},
      {"uint32", Type::UInt32},
      {"int32", Type::Int},
      {"uint64", Type::UInt64},
      {"int64", Type::Long},
      {"float16", Type::Half},
      {"bfloat16", Type::BFloat16},
      {"float32", Type::Float},
      {"float64", Type::Double},
      {"complex64", Type::ComplexFloat},
      {"float8_e4m3fn", Type::Float8_e4m3fn},
      {"float8_e4m3fnuz", Type::Float8_e4m3fnuz},
      {"float8_e5m2", Type::Float8_e5m2},
      {"float8_e5m2fnuz", Type::Float8_e5m2fnuz},
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 8
      {"float8_e8m0fnu", Type::Float8_e8m0fnu},
      {"float4_e2m1fn_x2", Type::Float4_e2m1fn_x2},
#endif
  };
  libtorch::NamedTensors tensors = {{"bool", (torch::arange(6) * factor % 2 == 1).view({2, 3})}};
  for (const auto& [name, type] : types) {
    const auto count = static_cast<std::int64_t>(6 * c10::elementSize(type));
    const auto bytes = (torch::arange(count) * factor % 251).to(torch::kUInt8);
    tensors.emplace_back(name, bytes.view(type).view({2, 3}));
  }
  return tensors;
}

/// One tensor of each layout, cut from `factor` times 0, 1, 2 and so on.
inline libtorch::NamedTensors every_layout(int factor) {
  const auto block = [&] { return torch::arange(120.0).view({2, 3, 4, 5}) * factor; };
  const auto complex = [&] { return torch::complex(block(), 2 * block()); };
  return {{"scalar", block().sum()},
          {"empty", block().slice(1, 0, 0)},
          {"transposed", block().transpose(0, 3)},
          {"channels_last", block().contiguous(torch::MemoryFormat::ChannelsLast)},
          {"window", block()[1].slice(0, 1)},
          {"stepped", block().slice(3, 1, 5, 2)},
          {"expanded", block()[0][0][1].expand({3, 5})},
          {"conjugate", complex().transpose(1, 2).conj()},
          {"negated", torch::imag(complex().conj())}};
}

using Parameters = std::vector<torch::Tensor>;
using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(const Parameters&)>;

template <class Optimizer, class Options>
MakeOptimizer maker(const Options& options) {
  return [=](const Parameters& parameters) {
    return std::make_unique<Optimizer>(parameters, options);
  };
}

/// Named "<class>" or "<class>_<variant>".
inline std::map<std::string, MakeOptimizer> stock_optimizers() {
  const auto lbfgs = optim::LBFGSOptions(0.1).max_iter(2).max_eval(8).history_size(3);
  return {
      {"SGD", maker<optim::SGD>(optim::SGDOptions(0.01))},
      {"SGD_nesterov", maker<optim::SGD>(optim::SGDOptions(0.01).momentum(0.9).nesterov(true))},
      {"Adam", maker<optim::Adam>(optim::AdamOptions(0.01).weight_decay(0.1))},
      {"Adam_amsgrad", maker<optim::Adam>(optim::AdamOptions(0.1).betas({0.5, 0.6}).amsgrad(true))},
      {"AdamW", maker<optim::AdamW>(optim::AdamWOptions(0.01))},
      {"Adagrad", maker<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.1))},
      {"RMSprop", maker<optim::RMSprop>(optim::RMSpropOptions(0.01))},
      {"RMSprop_centered",
       maker<optim::RMSprop>(optim::RMSpropOptions(0.01).momentum(0.5).centered(true))},
      {"LBFGS", maker<optim::LBFGS>(lbfgs)},
      {"LBFGS_wolfe",
       maker<optim::LBFGS>(optim::LBFGSOptions(lbfgs).line_search_fn("strong_wolfe"))}};
}

/// Takes `steps` updates down a bowl that is steeper than a parabola.
inline void descend(optim::Optimizer& optimizer, const Parameters& parameters, int steps) {
  for (int step = 0; step < steps; ++step) {
    optimizer.step([&] {
      optimizer.zero_grad();
      auto loss = torch::zeros({});
      for (const auto& parameter : parameters) loss = loss + (parameter - 1).pow(4).mean();
      loss.backward();
      return loss;
    });
  }
}

}  // namespace stepkeep::test
