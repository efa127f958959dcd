#pragma once

// Each thing that stepkeep does to a run folder, for tests that interrupt it at every call.

#include <ostream>

#include "reliability/world.hpp"

namespace stepkeep::test {

struct Scenario {
  std::string name;
  Settings settings{};
  bool tracks_files = false;
  bool has_base = false;
  Step earlier_steps = 0;                  ///< Saved by an earlier process.
  std::string damaged_file{};              ///< In the last of those.
  std::function<void(Process&)> before{};  ///< What a second earlier process has done.
  std::function<void(Process&)> act = carry_on;
  Mount mount = Mount::local;

  /// The world before `act`.
  [[nodiscard]] World prepare() const;
};

/// Every scenario on each of `mounts` that allows it.
std::vector<Scenario> scenarios_on(std::initializer_list<Mount> mounts);

/// Such as "RollbackOnBucket".
std::ostream& operator<<(std::ostream& out, const Scenario& scenario);

}  // namespace stepkeep::test
