#pragma once

// What the core's tests share. It is their precompiled header.

#include <atomic>
#include <cmath>
#include <limits>
#include <random>
#include <set>
#include <thread>

#include "support/ranks.hpp"
#include "support/toy.hpp"
#include "support/watched_files.hpp"

namespace stepkeep::test {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using Kind = Event::Kind;

inline constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();
inline constexpr float infinity = std::numeric_limits<float>::infinity();

/// Every file under `folder` with its contents, to show that nothing has changed.
inline std::map<fs::path, std::string> contents_of(const fs::path& folder) {
  std::map<fs::path, std::string> contents;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) contents[entry.path()] = read_file(entry.path());
  }
  return contents;
}

/// A number from `low` to `high`, the same with every standard library.
inline int pick(std::mt19937& random, int low, int high) {
  return low + static_cast<int>(random() % static_cast<unsigned>(high - low + 1));
}

}  // namespace stepkeep::test
