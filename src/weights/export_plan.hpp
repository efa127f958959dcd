#pragma once

// How a model's own library would publish its tensors. An adapter records that in each checkpoint,
// so that an export needs no library. docs/reference/format.md describes the file.

#include <map>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "format/json.hpp"
#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// Elements of a row-major tensor: those at `offset` plus any index times `strides`.
struct StridedView {
  std::int64_t offset = 0;
  Shape strides{};
};

/// Copies between two tensors the elements at each index below `sizes`.
struct BlockCopy {
  Shape sizes;
  StridedView from;
  StridedView to;
};

/// A tensor that is put together from blocks of others.
struct MadeTensor {
  /// A tensor of the model, or the place in `ExportPlan::made` of an earlier one.
  using Source = std::variant<std::string, std::size_t>;

  std::string name;  ///< Empty if it only serves to make others.
  Shape shape;
  std::vector<std::pair<Source, BlockCopy>> blocks;
};

/// From the name in an export to the name in the model.
using PublishedNames = std::map<std::string, std::string>;

/// A model's tensor that the plan does not mention is published as it is, unless it has `adapters`.
struct ExportPlan {
  std::vector<std::string> files{};  ///< Those beside the plan that belong to the model.
  std::string refusal{};             ///< Why the model cannot be exported, if it cannot.
  std::set<std::string> left_out{};
  PublishedNames renamed{};
  std::vector<MadeTensor> made{};
  std::map<std::string, Shape> shapes{};  ///< For each of the model's tensors that `made` reads.
  /// PEFT's adapters, by their folder: empty, or with a slash at its end.
  std::map<std::string, PublishedNames> adapters{};
  std::set<std::string> trained{};  ///< Tensors that belong to no adapter, and go with each.
  std::string prefix{};             ///< What those get before their names.
};

/// Throws Error{malformed}, also if a block does not lie inside its two tensors.
ExportPlan parse_export_plan(const JsonReader& document);
PublishedNames parse_published_names(const JsonReader& object);
std::vector<std::string> parse_strings(const JsonReader& array);

std::int64_t element_count(const Shape& shape);

}  // namespace stepkeep
