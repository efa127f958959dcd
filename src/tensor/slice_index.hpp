#pragma once

// The index of an item's slices, which says which part holds which block of each tensor. It spares
// a rank the other ranks' files. docs/reference/format.md describes it.

#include <functional>
#include <optional>
#include <span>

#include "format/manifest.hpp"

namespace stepkeep {

/// The text of the index, from the `outline_of` each of the record's parts, or null for one without
/// slices. Empty if no owner has several parts, or it would pass the limit of size. Throws
/// Error{malformed} unless each owner's slices add up.
std::string make_slice_index(const ItemRecord& record, std::span<const Json> outlines,
                             std::string_view source);

/// Gives the tensors of the part with that number.
using ReadPart = std::function<std::vector<Tensor>(std::size_t part)>;

/// An owner's whole tensors, and the merged value of a partitioned item. Empty if the index has
/// nothing on that owner. Each part is read once, when a tensor or a `window` first needs it.
std::optional<State> read_slice_index(const Json& index, std::int64_t owner, std::size_t parts,
                                      ReadPart read_part, const std::string& source);

}  // namespace stepkeep
