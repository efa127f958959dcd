#include "transfer/health.hpp"

#include <algorithm>
#include <cstring>

#include "format/dtype.hpp"

namespace stepkeep {
namespace {

/// Whether any element's bits, without the sign, are at least `lowest`. Adding the distance from
/// `lowest` to the sign bit carries into that bit, which leaves a loop that vectorises anywhere.
template <class Bits>
bool any_magnitude_from(Bits lowest, std::span<const std::byte> bytes) {
  constexpr Bits sign = Bits{1} << (8 * sizeof(Bits) - 1);
  const Bits distance = sign - lowest;
  Bits carried = 0;
  for (std::size_t i = 0; i < bytes.size() / sizeof(Bits); ++i) {
    Bits bits = 0;
    std::memcpy(&bits, bytes.data() + i * sizeof(Bits), sizeof(Bits));
    carried |= static_cast<Bits>((bits & (sign - 1)) + distance);
  }
  return (carried & sign) != 0;
}

bool contains(std::span<const std::byte> bytes, std::uint8_t value) {
  return std::ranges::find(bytes, std::byte{value}) != bytes.end();
}

}  // namespace

bool is_unhealthy(DType dtype, Role role, std::span<const std::byte> bytes) {
  if (role == Role::other) return false;
  // In IEEE formats, every magnitude above infinity's is a NaN. Masks in buffers hold -inf.
  const unsigned above = is_parameter(role) ? 0 : 1;
  switch (dtype) {
    case DType::f16:
      return any_magnitude_from<std::uint16_t>(0x7c00 + above, bytes);
    case DType::bf16:
      return any_magnitude_from<std::uint16_t>(0x7f80 + above, bytes);
    case DType::f32:
    case DType::c64:
      return any_magnitude_from<std::uint32_t>(0x7f80'0000 + above, bytes);
    case DType::f64:
      return any_magnitude_from<std::uint64_t>(0x7ff0'0000'0000'0000 + above, bytes);
    case DType::f8_e5m2:
      return any_magnitude_from<std::uint8_t>(0x7c + above, bytes);
    case DType::f8_e4m3:
      return any_magnitude_from<std::uint8_t>(0x7f, bytes);
    case DType::f8_e4m3fnuz:
    case DType::f8_e5m2fnuz:
      return contains(bytes, 0x80);
    case DType::f8_e8m0:
      return contains(bytes, 0xff);
    default:
      return false;
  }
}

}  // namespace stepkeep
