#include "tensor/stream_copy.hpp"

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace stepkeep {
namespace {

constexpr std::size_t line = 64;

// Copies whole cache lines to an aligned place. Returns false if this processor cannot.
#ifdef __x86_64__
[[gnu::target("avx")]] void stream_with_avx(const std::byte* from, std::span<std::byte> to) {
  for (std::size_t i = 0; i < to.size(); i += line) {
    const auto* source = reinterpret_cast<const __m256i*>(from + i);
    auto* target = reinterpret_cast<__m256i*>(to.data() + i);
    _mm256_stream_si256(target, _mm256_loadu_si256(source));
    _mm256_stream_si256(target + 1, _mm256_loadu_si256(source + 1));
  }
  _mm_sfence();  // No lock orders such stores.
}

bool stream_lines(const std::byte* from, std::span<std::byte> to) {
  if (!__builtin_cpu_supports("avx")) return false;
  stream_with_avx(from, to);
  return true;
}
#else
bool stream_lines(const std::byte*, std::span<std::byte>) { return false; }
#endif

}  // namespace

void stream_copy(const std::byte* from, std::span<std::byte> to) {
  constexpr std::size_t worthwhile_bytes = 16 << 10;
  std::size_t done = 0;
  if (to.size() >= worthwhile_bytes) {
    done = (line - reinterpret_cast<std::uintptr_t>(to.data()) % line) % line;
    std::memcpy(to.data(), from, done);
    const auto lines = to.subspan(done, (to.size() - done) / line * line);
    if (stream_lines(from + done, lines)) done += lines.size();
  }
  std::memcpy(to.data() + done, from + done, to.size() - done);
}

}  // namespace stepkeep
