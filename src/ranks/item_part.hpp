#pragma once

// An item's part as a message. Saves and restores both send it.

#include <boost/describe/class.hpp>

#include "format/manifest.hpp"

namespace stepkeep {

BOOST_DESCRIBE_STRUCT(ItemPart, (), (owner, tensors, value, rank, without))

}  // namespace stepkeep
