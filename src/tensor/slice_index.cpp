#include "tensor/slice_index.hpp"

#include <boost/json/value_from.hpp>
#include <mutex>
#include <unordered_map>

#include "base/fail.hpp"
#include "format/dtype.hpp"
#include "format/outline.hpp"
#include "tensor/slices.hpp"

namespace stepkeep {
namespace {

using boost::json::array;
using boost::json::object;
using boost::json::value_from;

/// A block as numbers: its part, then its offset and then its size along each axis.
using Block = std::vector<std::int64_t>;

/// Blocks that differ from one to the next by `step`, as those of an evenly cut tensor do.
struct Series {
  Block first;
  Block step;
  std::int64_t count = 1;

  /// It wraps around rather than overflows, whatever a forged index says.
  [[nodiscard]] std::int64_t number(std::int64_t block, std::size_t place) const {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(first[place]) +
                                     static_cast<std::uint64_t>(block) * step[place]);
  }
  [[nodiscard]] std::size_t axes() const { return first.size() / 2; }
};

// Making.

Block block_of(const Tensor& slice) {
  Block block{static_cast<std::int64_t>(outlined_part(slice))};
  const auto offset = slice.slice ? slice.slice->offset : Shape(slice.shape.size());
  block.insert(block.end(), offset.begin(), offset.end());
  block.insert(block.end(), slice.shape.begin(), slice.shape.end());
  return block;
}

void add_block(std::vector<Series>& all, const Block& block) {
  if (!all.empty()) {
    auto& last = all.back();
    Block step(block.size());
    for (std::size_t i = 0; i < block.size(); ++i)
      step[i] = block[i] - last.number(last.count - 1, i);
    if (last.count == 1 || step == last.step) {
      last = {last.first, step, last.count + 1};
      return;
    }
  }
  all.push_back({block, Block(block.size())});
}

Json encode_layout(const Tensor& whole) {
  std::vector<Series> all;
  for (const auto& slice : slices_of(whole)) add_block(all, block_of(slice));
  array blocks;
  for (const auto& [first, step, count] : all)
    blocks.push_back({{"first", value_from(first)}, {"step", value_from(step)}, {"count", count}});
  return {{"dtype", to_string(whole.dtype)},
          {"shape", value_from(whole.shape)},
          {"blocks", std::move(blocks)}};
}

/// Tensors that are cut alike, as those of a model's layers are, share a layout.
object encode_owner(const std::vector<Tensor>& wholes) {
  array layouts;
  object tensors;
  std::unordered_map<std::string, std::size_t> numbers;
  std::unordered_map<const TensorAccess*, std::string_view> first_names;
  for (const auto& whole : wholes) {
    const auto [first, is_first] = first_names.emplace(whole.access.get(), whole.name);
    if (!is_first && whole.bytes() > 0) {
      tensors[whole.name] = first->second;
      continue;
    }
    auto layout = encode_layout(whole);
    const auto [number, is_new] = numbers.emplace(dump_json(layout), layouts.size());
    if (is_new) layouts.push_back(std::move(layout));
    tensors[whole.name] = number->second;
  }
  return {{"layouts", std::move(layouts)}, {"tensors", std::move(tensors)}};
}

// Reading.

struct SliceLayout {
  Tensor whole;
  std::vector<Series> blocks;
};

Block parse_numbers(const JsonReader& list) {
  Block numbers;
  for (const auto& number : list.elements(1 + 2 * limits::dimensions)) {
    if (!number.value().is_int64()) number.refuse("a whole number");
    numbers.push_back(number.value().get_int64());
  }
  return numbers;
}

std::shared_ptr<const SliceLayout> parse_layout(const JsonReader& json, std::size_t parts) {
  const auto dtype = parse_dtype(json["dtype"].string());
  const auto shape = parse_numbers(json["shape"]);
  if (!dtype || !checked_bytes(*dtype, shape)) json.refuse("a possible dtype and shape");
  SliceLayout layout{.whole = {.dtype = *dtype, .shape = shape}, .blocks = {}};
  auto blocks_left = static_cast<std::int64_t>(parts);
  for (const auto& each : json["blocks"].elements()) {
    Series series{parse_numbers(each["first"]), parse_numbers(each["step"]), each["count"].count()};
    if (series.first.size() % 2 == 0 || series.step.size() != series.first.size() ||
        series.count > blocks_left) {
      each.refuse("blocks of the item's parts");
    }
    blocks_left -= series.count;
    layout.blocks.push_back(std::move(series));
  }
  return std::make_shared<const SliceLayout>(std::move(layout));
}

bool may_overlap(const Series& series, std::int64_t block, const Tensor& target) {
  const auto axes = series.axes();
  if (!target.slice || target.shape.size() != axes) return true;
  for (std::size_t axis = 0; axis < axes; ++axis) {
    const auto begin = series.number(block, 1 + axis);
    const auto wanted = target.slice->offset[axis];
    if (begin < 0 || begin >= wanted + target.shape[axis] ||
        wanted - begin >= series.number(block, 1 + axes + axis))
      return false;
  }
  return true;
}

/// Those of so many `parts` that have a block which `target` may need.
std::vector<std::size_t> parts_for(const SliceLayout& layout, std::size_t parts,
                                   const Tensor& target) {
  std::vector<std::size_t> found;
  for (const auto& series : layout.blocks) {
    for (std::int64_t block = 0; block < series.count; ++block) {
      const auto part = static_cast<std::size_t>(series.number(block, 0));
      if (part < parts && may_overlap(series, block, target)) found.push_back(part);
    }
  }
  return found;
}

/// The parts that have been read so far.
class Parts {
 public:
  explicit Parts(ReadPart read) : read_(std::move(read)) {}

  /// The index only says where to look. The parts' own headers say what is there.
  std::vector<Tensor> find(const std::string& name, const std::vector<std::size_t>& parts) {
    const std::scoped_lock guard(mutex_);
    std::vector<Tensor> found;
    for (const auto part : parts) {
      const auto& tensors = tensors_of(part);
      if (tensors.contains(name)) found.push_back(tensors.at(name));
    }
    return found;
  }

 private:
  using ByName = std::unordered_map<std::string, Tensor>;

  const ByName& tensors_of(std::size_t part) {
    if (const auto known = parts_.find(part); known != parts_.end()) return known->second;
    ByName tensors;
    for (auto& tensor : read_(part)) tensors.emplace(std::string(tensor.name), std::move(tensor));
    return parts_[part] = std::move(tensors);
  }

  ReadPart read_;
  std::mutex mutex_;
  std::unordered_map<std::size_t, ByName> parts_;
};

}  // namespace

std::string make_slice_index(const ItemRecord& record, std::span<const Json> outlines,
                             std::string_view source) {
  std::map<std::int64_t, std::vector<std::size_t>> parts_of;
  for (std::size_t part = 0; part < record.parts.size(); ++part)
    parts_of[record.parts[part].owner].push_back(part);
  object index;
  for (const auto& [owner, parts] : parts_of) {
    State all;
    bool is_indexed = parts.size() > 1;
    for (const auto part : parts) {
      is_indexed &= !outlines[part].is_null();
      if (outlines[part].is_null()) continue;
      auto state = parse_outline(outlines[part], part);
      std::ranges::move(state.tensors, std::back_inserter(all.tensors));
      merge_values(all.value, std::move(state.value));
    }
    const auto wholes = join_slices(std::move(all.tensors), source);
    if (!is_indexed) continue;
    auto section = encode_owner(wholes);
    if (!all.value.is_null()) section["value"] = std::move(all.value);
    index[cat(owner)] = std::move(section);
  }
  std::string text;
  if (!index.empty()) best_effort([&] { text = dump_json(std::move(index)) + '\n'; });
  return text.size() > limits::text_bytes ? "" : text;
}

std::optional<State> read_slice_index(const Json& index, std::int64_t owner, std::size_t parts,
                                      ReadPart read_part, const std::string& source) {
  const auto section = JsonReader(index, source)[cat(owner)];
  if (section.is_null()) return std::nullopt;
  std::vector<std::shared_ptr<const SliceLayout>> layouts;
  for (const auto& each : section["layouts"].elements())
    layouts.push_back(parse_layout(each, parts));

  const auto opened = std::make_shared<Parts>(std::move(read_part));
  const auto tensors = section["tensors"];
  State state{.value = section["value"].value()};
  std::unordered_map<std::string, std::size_t> places;
  for (const auto& member : tensors.object()) {
    const std::string name = member.key();
    const auto field = tensors[name];
    Tensor whole;
    if (field.value().is_string()) {
      if (!places.contains(field.string())) field.refuse("an earlier tensor's name");
      whole = state.tensors[places.at(field.string())];
    } else {
      if (std::cmp_greater_equal(field.count(), layouts.size())) field.refuse("a layout's number");
      const auto& layout = layouts[field.count()];
      whole = layout->whole;
      whole.name = name;
      const auto find_parts = [layout, parts](const Tensor& target) {
        return parts_for(*layout, parts, target);
      };
      const auto find = [opened, name, find_parts](const Tensor& target) {
        return opened->find(name, find_parts(target));
      };
      whole.access = join_on_demand(whole, find, find_parts, source);
    }
    whole.name = name;
    places.emplace(name, state.tensors.size());
    state.tensors.push_back(std::move(whole));
  }
  return state;
}

}  // namespace stepkeep
