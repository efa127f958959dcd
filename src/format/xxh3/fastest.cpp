#include "format/xxh3/compiled.hpp"

const stepkeep::xxh3::Functions& stepkeep::xxh3::fastest() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return with_avx512;
  if (__builtin_cpu_supports("avx2")) return with_avx2;
#endif
  return compiled;
}
