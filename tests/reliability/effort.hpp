#pragma once

#include <cstdlib>
#include <string_view>

namespace stepkeep::test {

/// Chooses by how much time there is: under a sanitizer, as a rule, or with STEPKEEP_LONG_TESTS=1.
template <class T>
T by_effort([[maybe_unused]] T sanitized, [[maybe_unused]] T ordinary, T long_run) {
  const char* setting = std::getenv("STEPKEEP_LONG_TESTS");
  if (setting != nullptr && std::string_view(setting) == "1") return long_run;
#ifdef STEPKEEP_SANITIZED
  return sanitized;
#else
  return ordinary;
#endif
}

}  // namespace stepkeep::test
