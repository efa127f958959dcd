#pragma once

#include "stepkeep.h"
#include "stepkeep/stateful.hpp"
#include "stepkeep/world.hpp"

namespace stepkeep::c {

World world_of(const stepkeep_world& given);
Sharing sharing_of(std::int32_t given);

}  // namespace stepkeep::c
