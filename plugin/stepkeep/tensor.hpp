#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace stepkeep {

/// The element types that both torch and safetensors have.
enum class DType : std::uint8_t {
  boolean,
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  u64,
  i64,
  f16,
  bf16,
  f32,
  f64,
  c64,
  f8_e4m3,
  f8_e4m3fnuz,
  f8_e5m2,
  f8_e5m2fnuz,
  f8_e8m0,
  f4_x2,  ///< One element is a byte that holds two 4-bit floats, as in torch.
};

/// The name that safetensors uses, such as "BF16".
std::string_view to_string(DType dtype);
std::size_t element_size(DType dtype);

using Shape = std::vector<std::int64_t>;

/// What a tensor is used for. That decides how `on_nan`, `trainable_only` and exports treat it.
enum class Role : std::uint8_t {
  other,             ///< Never checked for NaN.
  parameter,         ///< NaN or infinity in it makes the checkpoint unhealthy.
  frozen_parameter,  ///< The same, and left out by `trainable_only`.
  buffer,            ///< NaN in it makes the checkpoint unhealthy.
  optimizer_state,   ///< NaN in it makes the checkpoint unhealthy.
};

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda, other };
  Kind kind = Kind::cpu;
  int index = 0;
  void* stream = nullptr;  ///< Copies wait for the work that is queued on it.
};

/// Whether stepkeep can copy CUDA tensors itself: it was built with CUDA, and there is a driver.
/// Such a tensor must name its stream. A tensor on any other device needs a TensorAccess.
bool can_copy_cuda();

/// Says that a tensor is one rank's shard of a larger tensor. For example, rows 4 to 7 of an 8 x 3
/// matrix have the shape {4, 3}, and the slice {.whole = {8, 3}, .offset = {4, 0}}.
///
/// A shard may also be a range of the flattened tensor, as in ZeRO. It then has one axis and one
/// offset: elements 10 to 14 of that matrix have the shape {5}, and the offset {10}.
struct Slice {
  Shape whole{};   ///< The shape of the whole tensor.
  Shape offset{};  ///< Where this block starts in it.

  auto operator<=>(const Slice&) const = default;
};

/// Reads and writes bytes that stepkeep cannot address, such as those on an accelerator. Offsets
/// count bytes in row-major order, and never split an element. Calls come on any thread. Reads may
/// run in parallel, but writes to one tensor never do.
class TensorAccess {
 public:
  virtual ~TensorAccess() = default;
  virtual void read(std::size_t offset, std::span<std::byte> out) const = 0;
  virtual void write(std::size_t offset, std::span<const std::byte> in) const = 0;
};

/// A view of a tensor. Two views of the same elements at the same `data` are tied weights.
struct Tensor {
  std::string name{};
  DType dtype = DType::f32;
  Shape shape{};
  void* data = nullptr;  ///< The first element.
  Role role = Role::other;
  Shape strides{};  ///< In elements. Empty means row-major without gaps.
  Device device{};
  std::optional<Slice> slice{};
  std::shared_ptr<const TensorAccess> access{};  ///< If set, used in place of `data`.
  /// Keeps the memory alive for as long as the view is in use. Only tensors that have an owner
  /// are read while training goes on: by `mode=overlap`, and if `trainable_only` leaves them out.
  std::shared_ptr<const void> owner{};
  /// Says whether the values have changed since this view was made, so that `mode=overlap` can
  /// refuse such a save. May be empty.
  std::function<bool()> has_changed{};

  [[nodiscard]] std::size_t bytes() const;
  /// Copies whole elements out or in, from byte `offset` of the row-major order.
  void read(std::size_t offset, std::span<std::byte> out) const;
  void write(std::size_t offset, std::span<const std::byte> in) const;
};

/// A fast digest of the dtype, shape and values, by which to notice a change.
std::string digest_of(const Tensor& tensor);

namespace detail {

template <class T, class Real>
concept Complex = std::same_as<typename T::value_type, Real> && sizeof(T) == 2 * sizeof(Real) &&
                  requires(T number) { number.real() + number.imag(); };

/// The C++ types that have a DType.
template <class T>
concept Number =
    std::same_as<T, std::remove_cv_t<T>> &&
    ((std::integral<T> && sizeof(T) <= sizeof(std::int64_t)) || std::same_as<T, float> ||
     std::same_as<T, double> || std::same_as<T, std::byte> || Complex<T, float>);

/// A plain `char` and a `wchar_t` are unsigned here, as their signs differ between platforms.
template <Number T>
constexpr DType dtype_of() {
  using enum DType;
  constexpr auto width = std::countr_zero(sizeof(T));
  if (std::same_as<T, bool>) return boolean;
  if (std::floating_point<T>) return width == 2 ? f32 : f64;
  if (Complex<T, float>) return c64;
  if (std::is_signed_v<T> && !std::same_as<T, char> && !std::same_as<T, wchar_t>)
    return std::array{i8, i16, i32, i64}[width];
  return std::array{u8, u16, u32, u64}[width];
}

}  // namespace detail

/// Gives memory a shape, and strides that count elements. Without them it is row-major. The memory
/// must stay where it is for as long as it is tracked.
///
///     checkpoints.track("model", stepkeep::view(data, {rows, cols}, {1, rows}));  // column-major
template <detail::Number T>
Tensor view(T* data, Shape shape, Shape strides = {}) {
  Tensor tensor{.dtype = detail::dtype_of<T>(), .data = data};
  tensor.shape = std::move(shape);
  tensor.strides = std::move(strides);
  return tensor;
}

/// The strides of Fortran's and BLAS's order.
Shape column_major_strides(const Shape& shape);

}  // namespace stepkeep
