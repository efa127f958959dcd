#pragma once

#include <torch/types.h>

#include <filesystem>
#include <stdexcept>
#include <stepkeep/checkpointer.hpp>
#include <stepkeep/libtorch/tensor.hpp>

/// Labelled examples. As an item that takes its shapes from what is saved, they can be read from
/// any safetensors file.
struct Examples final : stepkeep::Stateful {
  torch::Tensor inputs;  ///< float32 or int64, one row for each example.
  torch::Tensor labels;  ///< int64, one class index for each example.

  stepkeep::State capture() override { return {}; }

  stepkeep::RestorePlan check(const stepkeep::State& saved) override {
    for (const auto& tensor : saved.tensors) {
      const auto dtype = tensor.dtype == stepkeep::DType::i64 ? torch::kInt64 : torch::kFloat32;
      if (tensor.name == "inputs") inputs = torch::empty(tensor.shape, dtype);
      if (tensor.name == "labels") labels = torch::empty(tensor.shape, torch::kInt64);
    }
    if (!inputs.defined() || !labels.defined() || labels.dim() != 1 || labels.numel() == 0 ||
        inputs.dim() == 0 || inputs.size(0) != labels.size(0)) {
      throw std::runtime_error("it must hold 'inputs' of shape [N, ...] and 'labels' of shape [N]");
    }
    using stepkeep::libtorch::view;
    return {.targets = {view("inputs", inputs), view("labels", labels)}};
  }
};

inline Examples read_examples(const std::filesystem::path& file) {
  if (file.extension() != ".safetensors" || !is_regular_file(file)) {
    throw std::runtime_error("cannot read " + file.string() + "; give --data a .safetensors file");
  }
  Examples examples;
  stepkeep::Checkpointer reader({.dir = absolute(file).parent_path(), .quiet = true});
  reader.track("examples", examples);
  reader.load_weights(file, {.item = "examples"});
  return examples;
}
