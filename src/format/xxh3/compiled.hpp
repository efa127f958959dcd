#pragma once

// xxHash's code, for the instruction set that the including file is compiled for. Such a file uses
// no inline function of the standard library: the linker could give its copy to other processors.

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "format/xxh3/functions.hpp"

namespace stepkeep::xxh3 {

static_assert(sizeof(XXH3_state_t) <= sizeof(State) && alignof(XXH3_state_t) <= alignof(State));

static constexpr Functions compiled{
    .hash64 = [](const void* bytes, std::size_t count) { return XXH3_64bits(bytes, count); },
    .hash128 =
        [](const void* bytes, std::size_t count) {
          const auto hash = XXH3_128bits(bytes, count);
          return Hash128{hash.high64, hash.low64};
        },
    .reset = [](State& state) { XXH3_128bits_reset(reinterpret_cast<XXH3_state_t*>(&state)); },
    .update =
        [](State& state, const void* bytes, std::size_t count) {
          XXH3_128bits_update(reinterpret_cast<XXH3_state_t*>(&state), bytes, count);
        },
    .digest =
        [](const State& state) {
          const auto hash = XXH3_128bits_digest(reinterpret_cast<const XXH3_state_t*>(&state));
          return Hash128{hash.high64, hash.low64};
        }};

}  // namespace stepkeep::xxh3
