#pragma once

// Views of tensors in another floating-point type.

#include <cstring>
#include <memory>

#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// So many elements stay in a core's first cache, also as doubles, from one loop to the next.
inline constexpr std::size_t elements_in_cache = 1024;

/// `bytes` need not be aligned.
template <class Stored>
Stored element_at(std::span<const std::byte> bytes, std::size_t index) {
  Stored stored{};
  std::memcpy(&stored, bytes.data() + index * sizeof stored, sizeof stored);
  return stored;
}

/// Whether the dtype is f16, bf16, f32 or f64.
bool is_convertible(DType dtype);

/// Reads `source` as `dtype`, rounding to the nearest even value by way of f32, as torch does.
class Converter final : public TensorAccess {
 public:
  Converter(Tensor source, DType dtype) : source_(std::move(source)), dtype_(dtype) {}

  /// `source`, or a tensor tied to it, as seen through `converter`.
  static Tensor view(const Tensor& source, std::shared_ptr<const Converter> converter);

  void read(std::size_t offset, std::span<std::byte> out) const override;
  void write(std::size_t offset, std::span<const std::byte> in) const override;

 private:
  Tensor source_;
  DType dtype_;
};

/// Whether a Converter to `to` would make a finite one of these elements infinite. Both dtypes
/// are convertible.
bool would_overflow(DType from, std::span<const std::byte> bytes, DType to);

/// The values of whole elements of any real dtype with 16 bits or more, or of any integer.
/// Returns false, and leaves `values` alone, for the other dtypes.
bool widen(DType dtype, std::span<const std::byte> bytes, std::vector<double>& values);

}  // namespace stepkeep
