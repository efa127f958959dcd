#pragma once

// The only code that depends on LibTorch's version.

#include <c10/core/ScalarType.h>
#include <torch/version.h>

#include <array>
#include <optional>
#include <utility>

#include "stepkeep/tensor.hpp"

namespace stepkeep::libtorch {

inline constexpr auto dtypes = std::to_array<std::pair<c10::ScalarType, DType>>({
    {c10::ScalarType::Bool, DType::boolean},
    {c10::ScalarType::Byte, DType::u8},
    {c10::ScalarType::Char, DType::i8},
    {c10::ScalarType::UInt16, DType::u16},
    {c10::ScalarType::Short, DType::i16},
    {c10::ScalarType::UInt32, DType::u32},
    {c10::ScalarType::Int, DType::i32},
    {c10::ScalarType::UInt64, DType::u64},
    {c10::ScalarType::Long, DType::i64},
    {c10::ScalarType::Half, DType::f16},
    {c10::ScalarType::BFloat16, DType::bf16},
    {c10::ScalarType::Float, DType::f32},
    {c10::ScalarType::Double, DType::f64},
    {c10::ScalarType::ComplexFloat, DType::c64},
    {c10::ScalarType::Float8_e4m3fn, DType::f8_e4m3},
    {c10::ScalarType::Float8_e4m3fnuz, DType::f8_e4m3fnuz},
    {c10::ScalarType::Float8_e5m2, DType::f8_e5m2},
    {c10::ScalarType::Float8_e5m2fnuz, DType::f8_e5m2fnuz},
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 7
    {c10::ScalarType::Float8_e8m0fnu, DType::f8_e8m0},
#endif
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 8
    {c10::ScalarType::Float4_e2m1fn_x2, DType::f4_x2},
#endif
});

inline std::optional<DType> to_dtype(c10::ScalarType type) {
  for (const auto& [theirs, ours] : dtypes) {
    if (theirs == type) return ours;
  }
  return std::nullopt;
}

inline std::optional<c10::ScalarType> to_scalar_type(DType dtype) {
  for (const auto& [theirs, ours] : dtypes) {
    if (ours == dtype) return theirs;
  }
  return std::nullopt;
}

}  // namespace stepkeep::libtorch
