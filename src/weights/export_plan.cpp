#include "weights/export_plan.hpp"

#include <algorithm>
#include <numeric>

#include "base/text.hpp"
#include "format/dtype.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

/// No library takes so many steps to make one tensor, and a read goes through each of them.
constexpr std::size_t most_steps = 16;

Shape parse_counts(const JsonReader& array) {
  Shape counts;
  for (const auto& each : array.elements()) counts.push_back(each.count());
  return counts;
}

Shape parse_planned_shape(const JsonReader& array) {
  auto shape = parse_counts(array);
  if (!checked_bytes(DType::f64, shape)) array.refuse("a possible shape");
  return shape;
}

bool lies_inside(const StridedView& view, const Shape& sizes, const Shape& shape) {
  auto room = element_count(shape) - 1 - view.offset;
  if (room < 0 || view.strides.size() != sizes.size()) return false;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    const auto stride = view.strides[axis];
    if (sizes[axis] < 2 || stride == 0 || sizes[axis] - 1 > room / stride) return false;
    room -= (sizes[axis] - 1) * stride;
  }
  return true;
}

/// `number` counts the tensors of an entry that stands for several.
MadeTensor parse_made(const JsonReader& entry, std::int64_t number, const ExportPlan& plan) {
  MadeTensor made{entry["name"].optional_string(), parse_planned_shape(entry["shape"]), {}};
  if (const auto mark = made.name.find("{}"); mark != std::string::npos)
    made.name.replace(mark, 2,
                      cat(number + (entry["first"].is_null() ? 0 : entry["first"].counter())));
  auto unfilled = element_count(made.shape);
  for (const auto& block : entry["blocks"].elements()) {
    const auto from = block["from"];
    MadeTensor::Source source;
    const Shape* shape = nullptr;
    if (from.value().is_string() && plan.shapes.contains(from.string())) {
      source = from.string();
      shape = &plan.shapes.at(from.string());
    } else if (const auto place = static_cast<std::size_t>(from.count());
               place < plan.made.size() && plan.made[place].name.empty()) {
      source = place;
      shape = &plan.made[place].shape;
    } else {
      from.refuse("an earlier tensor without a name");
    }
    BlockCopy copy{parse_planned_shape(block["sizes"]),
                   {block["from_offset"].counter(), parse_counts(block["from_strides"])},
                   {block["offset"].counter(), parse_counts(block["strides"])}};
    const auto step = number == 0 ? 0 : entry["step"].count();
    if (number > 0 && step > element_count(*shape) / number) entry["step"].refuse("a smaller step");
    copy.from.offset += number * step;
    unfilled -= element_count(copy.sizes);
    if (!lies_inside(copy.from, copy.sizes, *shape) ||
        !lies_inside(copy.to, copy.sizes, made.shape) || unfilled < 0) {
      block.refuse("a block inside its tensors");
    }
    made.blocks.emplace_back(std::move(source), std::move(copy));
  }
  if (unfilled != 0 || made.blocks.empty()) entry["blocks"].refuse("blocks that fill the tensor");
  return made;
}

void parse_all_made(const JsonReader& entries, ExportPlan& plan) {
  std::vector<std::size_t> steps;  // That each tensor takes.
  for (const auto& entry : entries.elements()) {
    const auto count = entry["count"].is_null() ? 1 : entry["count"].count();
    for (std::int64_t number = 0; number < count; ++number) {
      auto made = parse_made(entry, number, plan);
      std::size_t most = 0;
      for (const auto& [source, copy] : made.blocks) {
        if (const auto* place = std::get_if<std::size_t>(&source))
          most = std::max(most, steps[*place]);
      }
      if (most == most_steps || steps.size() == limits::tensors_per_item)
        entries.refuse("fewer tensors and steps");
      steps.push_back(most + 1);
      plan.made.push_back(std::move(made));
    }
  }
}

}  // namespace

std::int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

std::vector<std::string> parse_strings(const JsonReader& array) {
  std::vector<std::string> strings;
  if (array.is_null()) return strings;
  for (const auto& each : array.elements()) strings.push_back(each.string());
  return strings;
}

PublishedNames parse_published_names(const JsonReader& object) {
  PublishedNames names;
  if (object.is_null()) return names;
  for (const auto& each : object.object()) names.emplace(each.key(), object[each.key()].string());
  return names;
}

ExportPlan parse_export_plan(const JsonReader& document) {
  const auto set_of = [&](std::string_view key) {
    const auto strings = parse_strings(document[key]);
    return std::set(strings.begin(), strings.end());
  };
  ExportPlan plan{.files = parse_strings(document["files"]),
                  .refusal = document["refusal"].optional_string(),
                  .left_out = set_of("left_out"),
                  .renamed = parse_published_names(document["renamed"]),
                  .trained = set_of("trained"),
                  .prefix = document["prefix"].optional_string()};
  if (const auto shapes = document["shapes"]; !shapes.is_null()) {
    for (const auto& each : shapes.object())
      plan.shapes.emplace(each.key(), parse_planned_shape(shapes[each.key()]));
  }
  if (!document["made"].is_null()) parse_all_made(document["made"], plan);
  if (const auto adapters = document["adapters"]; !adapters.is_null()) {
    for (const auto& each : adapters.object()) {
      const std::string folder(each.key());
      if (!folder.empty() && !(folder.ends_with('/') && names::is_inner_path(folder + "file")))
        adapters[folder].refuse("under the name of a folder");
      plan.adapters.emplace(folder, parse_published_names(adapters[folder]));
    }
  }
  return plan;
}

}  // namespace stepkeep
