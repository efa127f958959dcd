#pragma once

#include "stepkeep/json.hpp"

namespace stepkeep {

/// What the program has given to store beside its state.
struct Annotations {
  Json contract;
  Json metadata;
  Json progress;
};

}  // namespace stepkeep
