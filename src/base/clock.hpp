#pragma once

#include <chrono>

namespace stepkeep {

using Seconds = std::chrono::duration<double>;

inline double steady_seconds() {
  return Seconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace stepkeep
