#include "format/outline.hpp"

#include <boost/json/value_from.hpp>
#include <boost/json/value_to.hpp>

#include "base/fail.hpp"
#include "format/ties.hpp"

namespace stepkeep {
namespace {

using boost::json::array;
using boost::json::value_from;
using boost::json::value_to;

struct Outlined final : TensorAccess {
  explicit Outlined(std::size_t number) : part(number) {}

  void read(std::size_t, std::span<std::byte>) const override { refuse(); }
  void write(std::size_t, std::span<const std::byte>) const override { refuse(); }
  [[noreturn]] static void refuse() { fail(ErrorCode::invalid_use, "an outline has no values"); }

  std::size_t part;
};

}  // namespace

Json outline_of(const std::vector<Tensor>& tensors, const Json& value) {
  const auto first = first_of_ties(tensors);
  array rows;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& tensor = tensors[i];
    array row{tensor.name, first[i], static_cast<int>(tensor.dtype), value_from(tensor.shape)};
    if (tensor.slice) {
      row.push_back(value_from(tensor.slice->whole));
      row.push_back(value_from(tensor.slice->offset));
    }
    rows.push_back(std::move(row));
  }
  return boost::json::object{{"tensors", std::move(rows)}, {"value", value}};
}

State parse_outline(const Json& outline, std::size_t part) {
  State state{.value = outline.at("value")};
  for (const auto& row : outline.at("tensors").as_array()) {
    Tensor tensor{.name = value_to<std::string>(row.at(0)),
                  .dtype = static_cast<DType>(row.at(2).to_number<int>()),
                  .shape = value_to<Shape>(row.at(3))};
    if (row.as_array().size() > 4)
      tensor.slice = {.whole = value_to<Shape>(row.at(4)), .offset = value_to<Shape>(row.at(5))};
    const auto first = row.at(1).to_number<std::size_t>();
    tensor.access = first < state.tensors.size() ? state.tensors[first].access
                                                 : std::make_shared<Outlined>(part);
    state.tensors.push_back(std::move(tensor));
  }
  return state;
}

std::size_t outlined_part(const Tensor& tensor) {
  return dynamic_cast<const Outlined&>(*tensor.access).part;
}

}  // namespace stepkeep
