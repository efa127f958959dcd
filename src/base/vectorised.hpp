#pragma once

namespace stepkeep {

#ifdef __x86_64__
template <class Loop>
[[gnu::target("avx2"), gnu::flatten]] auto run_with_avx2(Loop loop) {
  return loop();
}
#endif

/// Calls `loop`, compiled for wider vectors if this processor has them. Its results are the same
/// bits either way, as AVX2 brings no fused multiply-add. `loop` should capture by value, so that
/// the compiler knows that its stores leave its bounds alone.
template <class Loop>
auto vectorised(Loop loop) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return run_with_avx2(loop);
#endif
  return loop();
}

}  // namespace stepkeep
