#pragma once

// For the adapter of an optimizer: which saved parameter group gives its options to which live one.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace stepkeep {

/// The names of the parameters in each of an optimizer's groups.
using ParameterGroups = std::vector<std::vector<std::string>>;

enum class GroupRule : std::uint8_t {
  /// The groups have the same parameters, in any order. Equal groups pair up in their order.
  same_parameters,
  /// The groups have the same parameters in the same order, as LBFGS needs.
  same_order,
  /// For `keep_live=params`. A live group gets the saved one that has most of its parameters, and
  /// the first of those if there is a tie. An empty group gets the saved one at its own index.
  most_in_common,
};

/// For each live group, the index of its saved one. Only `most_in_common` may leave a group
/// without one. The other rules throw Error{state_mismatch}, which names the difference.
std::vector<std::optional<std::size_t>> match_groups(const ParameterGroups& saved,
                                                     const ParameterGroups& live, GroupRule rule);

}  // namespace stepkeep
