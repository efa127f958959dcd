#pragma once

#include <cstddef>
#include <cstdint>

namespace stepkeep::xxh3 {

struct Hash128 {
  std::uint64_t high;
  std::uint64_t low;
};

/// Room for xxHash's state, which is the same for all instruction sets.
struct alignas(64) State {
  unsigned char bytes[576];  // NOLINT(modernize-avoid-c-arrays): see compiled.hpp.
};

/// XXH3, compiled for one instruction set. All give the same results.
struct Functions {
  std::uint64_t (*hash64)(const void* bytes, std::size_t count);
  Hash128 (*hash128)(const void* bytes, std::size_t count);
  void (*reset)(State& state);
  void (*update)(State& state, const void* bytes, std::size_t count);
  Hash128 (*digest)(const State& state);
};

/// Those for the widest vectors that this processor has.
const Functions& fastest();

extern const Functions with_avx2;
extern const Functions with_avx512;

}  // namespace stepkeep::xxh3
