#pragma once

// Parameters that several ranks hold are saved once. This catches those that are not the same.

#include <map>
#include <string>
#include <vector>

#include "format/layout.hpp"

namespace stepkeep {

/// By item, and then by what the replicas of some parameters have in common: a digest of samples.
using Samples = std::map<std::string, std::map<std::string, std::string>>;

/// Reads a few hundred bytes of each trainable parameter.
Samples sample_parameters(const std::vector<CapturedItem>& items);

/// `samples` are by rank. Throws Error{ranks_disagree}, naming the item and two ranks.
void require_equal_replicas(const std::vector<Samples>& samples);

}  // namespace stepkeep
