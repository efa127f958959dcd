#pragma once

// The safetensors header and the index of a sharded file. No I/O.

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stepkeep/tensor.hpp"

namespace stepkeep::safetensors {

/// The header's length comes first, in this many bytes.
inline constexpr std::size_t length_bytes = 8;

/// From a name that has no bytes of its own to the name that has them.
using Ties = std::map<std::string, std::string>;

struct Slot {
  Tensor tensor;             ///< Name, dtype, shape and slice.
  std::uint64_t offset = 0;  ///< From the start of the data.
};

struct Header {
  std::vector<Slot> slots;  ///< In the order of the data.
  Ties ties;
};

/// Throws Error{unsupported}, naming the tensor, unless the format can hold it.
void require_storable(const Tensor& tensor);

/// Whether `name` can stand for another tensor's bytes.
bool can_be_tied(std::string_view name);

/// All that precedes the data of `tensors`, which follows in their order.
std::string encode_header(std::span<const Tensor> tensors, const Ties& ties);

/// The header's length, from the first bytes of a file. Throws Error{malformed} if it cannot be.
std::size_t parse_header_length(std::string_view first_bytes, std::uint64_t file_bytes,
                                std::string_view source);

/// Throws Error{malformed} unless the tensors fill `data_bytes` exactly, without overlap.
Header parse_header(std::string_view json, std::uint64_t data_bytes, std::string_view source);

/// From a tensor's name to the shard that holds it.
using WeightMap = std::map<std::string, std::string>;

std::string encode_index(const WeightMap& weight_map, std::uint64_t total_bytes);
WeightMap parse_index(std::string_view json, std::string_view source);

}  // namespace stepkeep::safetensors
