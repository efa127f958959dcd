#include "support.hpp"

namespace stepkeep::test {
namespace {

using libtorch::NamedTensors;

std::shared_ptr<Stateful> as_buffers(const NamedTensors& tensors) {
  return libtorch::weights_state({}, [=] { return tensors; });
}

class TorchTensors : public WithTorch {
 protected:
  void expect_round_trip(const NamedTensors& saved, const NamedTensors& live) {
    save_item(as_buffers(saved));
    restore_item(as_buffers(live));
    for (std::size_t i = 0; i < saved.size(); ++i) {
      EXPECT_TRUE(same_bits(live[i].second, saved[i].second)) << saved[i].first;
    }
  }
};

TEST_F(TorchTensors, EveryDtypeComesBack) {
  // Small bytes, so that no float is NaN and the checkpoint counts as healthy.
  expect_round_trip(every_dtype(1), every_dtype(0));
}

TEST_F(TorchTensors, EveryLayoutComesBack) { expect_round_trip(every_layout(1), every_layout(0)); }

TEST_F(TorchTensors, SavedAndLiveLayoutsMayDiffer) {
  expect_round_trip({{"a", torch::randn({3, 4}).t()}, {"b", torch::randn({4, 3})}},
                    {{"a", torch::zeros({4, 3})}, {"b", torch::zeros({3, 4}).t()}});
}

TEST_F(TorchTensors, RestoreIntoAViewLeavesTheRestOfItsStorage) {
  const auto storage = torch::zeros({3, 2});
  expect_round_trip({{"column", torch::ones({3})}}, {{"column", storage.select(1, 1)}});
  EXPECT_TRUE(same_bits(storage.select(1, 0), torch::zeros({3})));
}

TEST_F(TorchTensors, ALazyConjugateIsNoTieOfItsBase) {
  const auto base = torch::randn({4}, torch::kComplexFloat);
  expect_round_trip({{"z", base}, {"conjugate", base.conj()}},
                    {{"z", torch::zeros_like(base)}, {"conjugate", torch::zeros_like(base)}});
}

TEST_F(TorchTensors, WhatSafetensorsCannotHoldIsRefusedByName) {
  const auto track = [&](const torch::Tensor& tensor) {
    open().track("item", as_buffers({{"odd", tensor}}));
  };
  EXPECT_ERROR(track(torch::eye(2).to_sparse()), unsupported, "'odd'", "Sparse");
  EXPECT_ERROR(track(torch::empty({2}, torch::kMeta)), unsupported, "'odd'", "meta");
  EXPECT_ERROR(track(torch::zeros({2}, torch::kComplexDouble)), unsupported, "'odd'",
               "ComplexDouble");
  EXPECT_ERROR(track(torch::quantize_per_tensor(torch::ones({2}), 0.1, 0, torch::kQInt8)),
               unsupported, "'odd'", "quantized");
}

// Lazy conjugates and negations take the same way as tensors on an accelerator.

TEST(TorchAccess, CopiesAnyRangeAndNothingBesideIt) {
  constexpr std::int64_t count = 24;
  constexpr std::size_t width = sizeof(float);
  for (const bool contiguous : {true, false}) {
    const auto base = torch::arange(1.0, count + 1).view({2, 3, 4});
    const auto values = (contiguous ? base : base.permute({2, 0, 1})).clone();
    for (std::int64_t first = 0; first < count; ++first) {
      for (std::int64_t size = 1; first + size <= count; ++size) {
        const auto tensor = torch::_neg_view(values.neg());
        const auto view = libtorch::view("x", tensor);
        ASSERT_NE(view.access, nullptr);
        const auto range = torch::zeros({size});
        const std::span bytes(static_cast<std::byte*>(range.data_ptr()), range.nbytes());
        const auto expected = values.flatten().clone();

        view.read(first * width, bytes);
        ASSERT_TRUE(same_bits(range, expected.narrow(0, first, size))) << first << '+' << size;

        range.add_(100);
        view.write(first * width, bytes);
        expected.narrow(0, first, size).add_(100);
        ASSERT_TRUE(same_bits(tensor.flatten(), expected)) << first << '+' << size;
      }
    }
  }
}

TEST_F(TorchTensors, AccessWritesToParametersAndExpandedAndInferenceTensors) {
  const auto lazy = [](float value) { return torch::_neg_view(torch::full({3}, value)); };
  const auto tensors = [&](float value) {
    NamedTensors result = {{"parameter", lazy(value).detach().requires_grad_()},
                           {"expanded", lazy(value).expand({2, 3})}};
    const c10::InferenceMode inference;
    result.emplace_back("inference", lazy(value));
    return result;
  };
  expect_round_trip(tensors(5), tensors(0));
}

/// Every finite value of `type`, the midpoints between them, and the nearest
/// values of `source` on either side of each midpoint.
torch::Tensor rounding_cases(torch::Dtype type, torch::Dtype source) {
  const auto all = torch::arange(0x8000).to(torch::kInt16).view(type).to(torch::kDouble);
  const auto exact = all.masked_select(all.isfinite());
  const auto gaps = torch::cat({exact.diff(), exact.diff().slice(0, -1)});
  const auto ties = (exact + gaps / 2).to(source);
  const auto positive = torch::cat({exact.to(source), ties, ties.nextafter(ties * 2),
                                    ties.nextafter(torch::zeros_like(ties)),
                                    torch::tensor({1e-45, 70000.0, 3.4e38}, source)});
  // A tensor with a value that overflows would keep its dtype.
  const auto fitting = positive.masked_select(positive.to(type).isfinite());
  return torch::cat({fitting, -fitting});
}

TEST_F(TorchTensors, ExportRoundsAsTorchDoes) {
  for (const auto& [setting, type] :
       {std::pair{ExportType::bf16, torch::kBFloat16}, std::pair{ExportType::f16, torch::kHalf}}) {
    const auto single = rounding_cases(type, torch::kFloat);
    const auto twice = rounding_cases(type, torch::kDouble);
    const auto counts = torch::arange(70000, 70003);
    Bag model({{"single", single}, {"twice", twice}}, {{"counts", counts}});
    Checkpointer writer({.dir = dir / c10::toString(type), .quiet = true});
    libtorch::track(writer, model);
    const auto folder = writer.export_weights({.dtype = setting});
    writer.wait();

    Bag copy(
        {{"single", torch::zeros_like(single, type)}, {"twice", torch::zeros_like(twice, type)}},
        {{"counts", torch::zeros_like(counts)}});
    auto reader = open();
    libtorch::track(reader, copy);
    reader.load_weights(folder);

    EXPECT_TRUE(same_bits(copy.named_parameters()["single"], single.to(type))) << type;
    EXPECT_TRUE(same_bits(copy.named_parameters()["twice"], twice.to(type))) << type;
    EXPECT_TRUE(same_bits(copy.named_buffers()["counts"], counts));
  }
}

}  // namespace
}  // namespace stepkeep::test
