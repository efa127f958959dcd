#include "tensor/convert.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>

#include "base/fail.hpp"

namespace stepkeep {
namespace {

/// `bits` without its lowest `dropped` bits, rounded to the nearest, ties to even.
std::uint32_t round_off(std::uint32_t bits, unsigned dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1U)) >> dropped;
}

float from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

std::uint16_t to_bf16(float value) {
  return std::isnan(value) ? 0x7fc0 : round_off(std::bit_cast<std::uint32_t>(value), 16);
}

// An f16 has a sign, 5 bits of exponent with a bias of 15, and 10 of fraction.
constexpr std::uint32_t f16_infinity = 0x7c00;
constexpr std::uint32_t f16_smallest_normal = 0x0400;
constexpr std::uint32_t exponent_bias_gap = (127U - 15U) << 23U;

float from_f16(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7fffU;
  auto value = std::bit_cast<float>((magnitude << 13U) + exponent_bias_gap);
  if (magnitude < f16_smallest_normal) value = static_cast<float>(magnitude) * 0x1p-24F;
  if (magnitude == f16_infinity) value = std::numeric_limits<float>::infinity();
  if (magnitude > f16_infinity) value = std::numeric_limits<float>::quiet_NaN();
  return magnitude == bits ? value : -value;
}

std::uint16_t to_f16(float value) {
  const std::uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7e00U;
  if (magnitude < 0x1p-14F) return sign | static_cast<unsigned>(std::rint(magnitude * 0x1p24F));
  const auto rounded = round_off(std::bit_cast<std::uint32_t>(magnitude) - exponent_bias_gap, 13);
  return sign | std::min(rounded, f16_infinity);
}

template <class Stored, class Decode = std::identity>
bool decode_all(std::span<const std::byte> bytes, std::vector<double>& values, Decode decode = {}) {
  values.resize(bytes.size() / sizeof(Stored));
  for (std::size_t i = 0; i < values.size(); ++i) {
    Stored stored{};
    std::memcpy(&stored, bytes.data() + i * sizeof stored, sizeof stored);
    values[i] = static_cast<double>(decode(stored));
  }
  return true;
}

template <class Encode>
void encode_all(std::span<const double> values, std::byte* out, Encode encode) {
  for (const double value : values) {
    const auto stored = encode(value);
    std::memcpy(out, &stored, sizeof stored);
    out += sizeof stored;
  }
}

void narrow(DType dtype, std::span<const double> values, std::byte* out) {
  const auto to_f32 = [](double value) { return static_cast<float>(value); };
  switch (dtype) {
    case DType::f16:
      encode_all(values, out, [&](double value) { return to_f16(to_f32(value)); });
      break;
    case DType::bf16:
      encode_all(values, out, [&](double value) { return to_bf16(to_f32(value)); });
      break;
    case DType::f32:
      encode_all(values, out, to_f32);
      break;
    default:
      encode_all(values, out, std::identity{});
      break;
  }
}

}  // namespace

bool is_convertible(DType dtype) {
  return dtype == DType::f16 || dtype == DType::bf16 || dtype == DType::f32 || dtype == DType::f64;
}

bool widen(DType dtype, std::span<const std::byte> bytes, std::vector<double>& values) {
  switch (dtype) {
    case DType::boolean:
    case DType::u8:
      return decode_all<std::uint8_t>(bytes, values);
    case DType::i8:
      return decode_all<std::int8_t>(bytes, values);
    case DType::u16:
      return decode_all<std::uint16_t>(bytes, values);
    case DType::i16:
      return decode_all<std::int16_t>(bytes, values);
    case DType::u32:
      return decode_all<std::uint32_t>(bytes, values);
    case DType::i32:
      return decode_all<std::int32_t>(bytes, values);
    case DType::u64:
      return decode_all<std::uint64_t>(bytes, values);
    case DType::i64:
      return decode_all<std::int64_t>(bytes, values);
    case DType::f16:
      return decode_all<std::uint16_t>(bytes, values, from_f16);
    case DType::bf16:
      return decode_all<std::uint16_t>(bytes, values, from_bf16);
    case DType::f32:
      return decode_all<float>(bytes, values);
    case DType::f64:
      return decode_all<double>(bytes, values);
    default:
      return false;
  }
}

bool would_overflow(DType from, std::span<const std::byte> bytes, DType to) {
  std::vector<double> values;
  widen(from, bytes, values);
  double largest = 0;
  for (const double value : values) {
    if (std::isfinite(value)) largest = std::max(largest, std::fabs(value));
  }
  std::vector<std::byte> rounded(element_size(to));
  narrow(to, {&largest, 1}, rounded.data());
  widen(to, rounded, values);
  return std::isinf(values.at(0));
}

Tensor Converter::view(const Tensor& source, std::shared_ptr<const Converter> converter) {
  return {.name = source.name,
          .dtype = converter->dtype_,
          .shape = source.shape,
          .role = source.role,
          .access = std::move(converter)};
}

void Converter::read(std::size_t offset, std::span<std::byte> out) const {
  constexpr std::size_t block_elements = 1 << 16;
  const auto from_size = element_size(source_.dtype);
  const auto to_size = element_size(dtype_);
  std::vector<std::byte> bytes;
  std::vector<double> values;
  for (auto first = offset / to_size; !out.empty(); first += block_elements) {
    const auto count = std::min(block_elements, out.size() / to_size);
    bytes.resize(count * from_size);
    source_.read(first * from_size, bytes);
    widen(source_.dtype, bytes, values);
    narrow(dtype_, values, out.data());
    out = out.subspan(count * to_size);
  }
}

void Converter::write(std::size_t, std::span<const std::byte>) const {
  fail(ErrorCode::invalid_use, "the saved tensor ", quote(source_.name), " can only be read");
}

}  // namespace stepkeep
