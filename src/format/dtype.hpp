#pragma once

#include <optional>
#include <string_view>

#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// The dtype that safetensors calls `name`.
std::optional<DType> parse_dtype(std::string_view name);

/// The size of such a tensor, unless a dimension is negative or a limit is broken.
std::optional<std::size_t> checked_bytes(DType dtype, const Shape& shape);

inline bool is_float(DType dtype) { return dtype >= DType::f16; }

inline bool is_parameter(Role role) {
  return role == Role::parameter || role == Role::frozen_parameter;
}

inline const Shape& whole_shape(const Tensor& tensor) {
  return tensor.slice ? tensor.slice->whole : tensor.shape;
}

/// Whether it is a run of elements, of a whole that has another count of axes than one.
inline bool is_flat_slice(const Tensor& tensor) {
  return tensor.slice && tensor.shape.size() == 1 && tensor.slice->whole.size() != 1;
}

/// The whole's shape, as the tensor's offset counts in it.
Shape frame_of(const Tensor& tensor);

/// Whether the tensor is no slice, or one that lies inside a whole of a possible size.
bool fits_its_whole(const Tensor& tensor);

/// Of the whole tensor, such as "F32 [32, 64]".
std::string describe_type(const Tensor& tensor);

}  // namespace stepkeep
