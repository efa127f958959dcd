#pragma once

// A part of an item without its bytes, as its rank reports it. From the outlines, the main rank
// checks and indexes the slices without opening a file.

#include "stepkeep/stateful.hpp"

namespace stepkeep {

/// The names, types, places and ties of the tensors. `value` goes along as it is.
Json outline_of(const std::vector<Tensor>& tensors, const Json& value);

/// Its tensors cannot be read. Tied ones have the same `access`.
State parse_outline(const Json& outline, std::size_t part);

/// The `part` that `parse_outline` was given for this tensor.
std::size_t outlined_part(const Tensor& tensor);

}  // namespace stepkeep
