#pragma once

#include <memory>

#include "stepkeep.h"
#include "stepkeep/stateful.hpp"

namespace stepkeep::c {

/// The item whose state the callbacks of `item` supply.
std::shared_ptr<Stateful> make_item(const stepkeep_item& item);

}  // namespace stepkeep::c
