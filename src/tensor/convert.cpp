#include "tensor/convert.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>

#include "base/fail.hpp"
#include "base/vectorised.hpp"

namespace stepkeep {
namespace {

/// `bits` without its lowest `dropped` bits, rounded to the nearest, ties to even.
std::uint32_t round_off(std::uint32_t bits, unsigned dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1U)) >> dropped;
}

/// Has no branch, so that a loop vectorises even if it takes floating-point work to get the two.
std::uint32_t either(bool condition, std::uint32_t if_true, std::uint32_t if_false) {
  const auto mask = 0U - static_cast<std::uint32_t>(condition);
  return (if_true & mask) | (if_false & ~mask);
}

std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }

constexpr std::uint32_t f32_infinity = 0x7f80'0000;

float from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

std::uint16_t to_bf16(float value) {
  return either(std::isnan(value), 0x7fc0, round_off(bits_of(value), 16));
}

// An f16 has a sign, 5 bits of exponent with a bias of 15, and 10 of fraction.
constexpr std::uint32_t f16_sign = 0x8000;
constexpr std::uint32_t f16_infinity = 0x7c00;
constexpr std::uint32_t f16_smallest_normal = 0x0400;
constexpr std::uint32_t exponent_bias_gap = (127U - 15U) << 23U;

float from_f16(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & (f16_sign - 1);
  const auto subnormal = static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F;
  auto wide = either(magnitude < f16_smallest_normal, bits_of(subnormal),
                     (magnitude << 13U) + exponent_bias_gap);
  wide = either(magnitude == f16_infinity, f32_infinity, wide);
  wide = either(magnitude > f16_infinity, bits_of(std::numeric_limits<float>::quiet_NaN()), wide);
  return std::bit_cast<float>(wide | ((bits & f16_sign) << 16U));
}

std::uint16_t to_f16(float value) {
  const float magnitude = std::fabs(value);
  // The last bit of 0.5 is worth a subnormal's, so the sum rounds.
  const auto subnormal = bits_of(magnitude + 0.5F) - bits_of(0.5F);
  const auto normal = std::min(round_off(bits_of(magnitude) - exponent_bias_gap, 13), f16_infinity);
  const auto number = either(bits_of(magnitude) < bits_of(0x1p-14F), subnormal, normal);
  return ((bits_of(value) >> 16U) & f16_sign) | either(std::isnan(value), 0x7e00, number);
}

template <class Stored, auto Decode = std::identity{}>
bool decode_all(std::span<const std::byte> bytes, std::vector<double>& values) {
  values.resize(bytes.size() / sizeof(Stored));
  vectorised([bytes, out = std::span(values)] {
    for (std::size_t i = 0; i < out.size(); ++i)
      out[i] = static_cast<double>(Decode(element_at<Stored>(bytes, i)));
  });
  return true;
}

template <class Encode>
void encode_all(std::span<const double> values, std::byte* out, Encode encode) {
  vectorised([=] {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto stored = encode(values[i]);
      std::memcpy(out + i * sizeof stored, &stored, sizeof stored);
    }
  });
}

/// The largest of the finite magnitudes, as an element. They are ordered as their bits are.
template <class Bits>
std::vector<std::byte> largest_finite(Bits infinity, std::span<const std::byte> bytes) {
  const auto largest = vectorised([=] {
    Bits most = 0;
    for (std::size_t i = 0; i < bytes.size() / sizeof(Bits); ++i) {
      const Bits magnitude = element_at<Bits>(bytes, i) & std::numeric_limits<Bits>::max();
      most = std::max<Bits>(most, magnitude & -static_cast<Bits>(magnitude < infinity));
    }
    return most;
  });
  const auto element = std::as_bytes(std::span(&largest, 1));
  return {element.begin(), element.end()};
}

std::vector<std::byte> largest_finite(DType dtype, std::span<const std::byte> bytes) {
  switch (dtype) {
    case DType::f16:
      return largest_finite<std::int16_t>(f16_infinity, bytes);
    case DType::bf16:
      return largest_finite<std::int16_t>(f32_infinity >> 16U, bytes);
    case DType::f32:
      return largest_finite<std::int32_t>(f32_infinity, bytes);
    default:
      return largest_finite<std::int64_t>(0x7ff0'0000'0000'0000, bytes);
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
      return decode_all<std::uint16_t, from_f16>(bytes, values);
    case DType::bf16:
      return decode_all<std::uint16_t, from_bf16>(bytes, values);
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
  widen(from, largest_finite(from, bytes), values);
  std::vector<std::byte> rounded(element_size(to));
  narrow(to, values, rounded.data());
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
    for (std::size_t done = 0; done < count; done += elements_in_cache) {
      const auto some = std::min(elements_in_cache, count - done);
      widen(source_.dtype, std::span(bytes).subspan(done * from_size, some * from_size), values);
      narrow(dtype_, values, &out[done * to_size]);
    }
    out = out.subspan(count * to_size);
  }
}

void Converter::write(std::size_t, std::span<const std::byte>) const {
  fail(ErrorCode::invalid_use, "the saved tensor ", quote(source_.name), " can only be read");
}

}  // namespace stepkeep
