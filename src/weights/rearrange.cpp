#include "weights/rearrange.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <ranges>

#include "base/fail.hpp"
#include "format/dtype.hpp"
#include "format/layout.hpp"
#include "format/ties.hpp"

namespace stepkeep {
namespace {

/// A block of `source` on its way into another tensor.
class PlacedBlock {
 public:
  PlacedBlock(Tensor source, const BlockCopy& copy)
      : source_(std::move(source)), from_(copy.from.offset), to_(copy.to.offset) {
    for (std::size_t i = 0; i < copy.sizes.size(); ++i)
      axes_.push_back({copy.sizes[i], copy.from.strides[i], copy.to.strides[i]});
    if (axes_.empty()) axes_.push_back({1, 1, 1});
    std::ranges::sort(axes_, std::greater{}, &Axis::to);
    for (auto i = axes_.size() - 1; i > 0; --i)
      axes_[i - 1].reach = axes_[i].reach + (axes_[i].size - 1) * axes_[i].to;
  }

  [[nodiscard]] const Tensor& source() const { return source_; }
  [[nodiscard]] std::int64_t count() const {
    std::int64_t count = 1;
    for (const auto& axis : axes_) count *= axis.size;
    return count;
  }

  /// Fills its share of `out`, which is the other tensor's elements from `first` on. It reads the
  /// source in one piece, as that may be in a bucket.
  void copy_into(std::int64_t first, std::span<std::byte> out) const {
    const auto size = static_cast<std::int64_t>(element_size(source_.dtype));
    const Window window{first, first + std::ssize(out) / size};
    const auto& row = axes_.back();
    auto lowest = std::numeric_limits<std::int64_t>::max();
    std::int64_t highest = -1;
    for_each_row(window, 0, from_, to_, [&](std::int64_t from, std::int64_t, std::int64_t count) {
      lowest = std::min(lowest, from);
      highest = std::max(highest, from + (count - 1) * row.from);
    });
    if (highest < 0) return;
    std::vector<std::byte> bytes((highest + 1 - lowest) * size);
    source_.read(lowest * size, bytes);
    const auto copy_row = [&](std::int64_t from, std::int64_t to, std::int64_t count) {
      const auto run = row.from == 1 && row.to == 1 ? count : 1;
      for (std::int64_t i = 0; i < count; i += run) {
        std::memcpy(&out[(to + i * row.to - first) * size],
                    &bytes[(from + i * row.from - lowest) * size], run * size);
      }
    };
    for_each_row(window, 0, from_, to_, copy_row);
  }

 private:
  struct Axis {
    std::int64_t size;
    std::int64_t from;       ///< The stride in the source.
    std::int64_t to;         ///< The stride in the other tensor.
    std::int64_t reach = 0;  ///< How far the later axes lead in the other tensor.
  };
  struct Window {
    std::int64_t begin;
    std::int64_t end;
  };

  /// Calls `visit(from, to, count)` for as much of each innermost row as lands in the window.
  template <class Visit>
  void for_each_row(const Window& window, std::size_t depth, std::int64_t from, std::int64_t to,
                    const Visit& visit) const {
    const auto& axis = axes_[depth];
    const auto steps_to = [&](std::int64_t distance) {
      return std::clamp<std::int64_t>((distance + axis.to - 1) / axis.to, 0, axis.size);
    };
    const auto begin = steps_to(window.begin - axis.reach - to);
    const auto end = steps_to(window.end - to);
    if (depth + 1 == axes_.size()) {
      if (begin < end) visit(from + begin * axis.from, to + begin * axis.to, end - begin);
      return;
    }
    for (auto i = begin; i < end; ++i)
      for_each_row(window, depth + 1, from + i * axis.from, to + i * axis.to, visit);
  }

  Tensor source_;
  std::int64_t from_;
  std::int64_t to_;
  std::vector<Axis> axes_;  ///< Outermost first, as the other tensor has them.
};

class Assembled final : public TensorAccess {
 public:
  explicit Assembled(std::vector<PlacedBlock> blocks) : blocks_(std::move(blocks)) {}

  void read(std::size_t offset, std::span<std::byte> out) const override {
    const auto first = offset / element_size(blocks_[0].source().dtype);
    std::ranges::fill(out, std::byte{});  // Forged blocks may overlap, and so leave a hole.
    for (const auto& block : blocks_) block.copy_into(static_cast<std::int64_t>(first), out);
  }
  void write(std::size_t, std::span<const std::byte>) const override {
    fail(ErrorCode::invalid_use, "a rearranged tensor can only be read");
  }

 private:
  std::vector<PlacedBlock> blocks_;
};

/// Empty unless the blocks fill the shape.
std::optional<Tensor> assemble(const std::string& name, const Shape& shape,
                               std::vector<PlacedBlock> blocks) {
  auto unfilled = element_count(shape);
  for (const auto& block : blocks) {
    unfilled -= std::min(unfilled, block.count());
    if (block.source().dtype == blocks[0].source().dtype) continue;
    fail(ErrorCode::state_mismatch, quote(name), " would be made of tensors of different dtypes");
  }
  if (blocks.empty() || unfilled > 0) return {};
  const auto dtype = blocks[0].source().dtype;
  const auto role = blocks[0].source().role;
  return Tensor{.name = name,
                .dtype = dtype,
                .shape = shape,
                .role = role,
                .access = std::make_shared<Assembled>(std::move(blocks))};
}

using TensorsByName = std::map<std::string_view, const Tensor*>;

TensorsByName index_by_name(const std::vector<Tensor>& tensors) {
  TensorsByName index;
  for (const auto& tensor : tensors) index.emplace(tensor.name, &tensor);
  return index;
}

/// Null if there is none of that name.
const Tensor* find_planned(const TensorsByName& index, const std::string& name,
                           const Shape& shape) {
  const auto found = index.find(name);
  if (found == index.end()) return nullptr;
  if (found->second->shape != shape) {
    fail(ErrorCode::state_mismatch, quote(name), " is ", describe_type(*found->second),
         ", and the export's plan is for ", format_shape(shape));
  }
  return found->second;
}

Tensor named(Tensor tensor, const std::string& name) {
  tensor.name = name;
  return tensor;
}

/// Appends those of the plan's `made` that have a name.
void add_made(const std::vector<Tensor>& own, const ExportPlan& plan,
              std::vector<PublishedTensor>& published) {
  const auto index = index_by_name(own);
  const auto most_bytes = total_bytes(own);
  std::vector<std::optional<PublishedTensor>> steps;
  for (const auto& made : plan.made) {
    std::vector<PlacedBlock> blocks;
    std::set<std::string> sources;
    for (const auto& [source, copy] : made.blocks) {
      if (const auto* name = std::get_if<std::string>(&source)) {
        const auto* tensor = find_planned(index, *name, plan.shapes.at(*name));
        if (tensor == nullptr) continue;
        blocks.emplace_back(*tensor, copy);
        sources.insert(*name);
      } else if (const auto& step = steps[std::get<std::size_t>(source)]) {
        blocks.emplace_back(step->tensor, copy);
        sources.insert(step->sources.begin(), step->sources.end());
      }
    }
    auto& step = steps.emplace_back();
    if (blocks.empty()) continue;
    auto tensor = assemble(made.name, made.shape, std::move(blocks));
    if (!tensor || tensor->bytes() > most_bytes) {
      fail(ErrorCode::state_mismatch, "cannot export ", quote(*sources.begin()),
           ": it is published as one tensor with others, which were not saved. Export from the ",
           "program, or from a save without trainable_only");
    }
    if (made.name.empty()) {
      step = {std::move(*tensor), std::move(sources)};
    } else {
      published.push_back({std::move(*tensor), std::move(sources)});
    }
  }
}

void add_tied_names(const std::vector<Tensor>& own, const ExportPlan& plan,
                    std::vector<PublishedTensor>& published) {
  std::vector<Tensor> all;
  std::set<std::string> taken;
  for (const auto& [tensor, sources] : published) {
    all.push_back(tensor);
    if (taken.insert(tensor.name).second) continue;
    fail(ErrorCode::state_mismatch, "the export would have two tensors named ", quote(tensor.name));
  }
  const auto count = all.size();
  for (const auto& tensor : own) {
    if (plan.left_out.contains(tensor.name) && !taken.contains(tensor.name)) all.push_back(tensor);
  }
  const auto first = first_of_ties(all);
  for (auto i = count; i < all.size(); ++i) {
    if (first[i] < count) published.push_back({all[i], published[first[i]].sources});
  }
}

}  // namespace

std::vector<PublishedTensor> to_published(const std::vector<Tensor>& own, const ExportPlan& plan) {
  std::multimap<std::string_view, const std::string*> new_names;
  for (const auto& [name, source] : plan.renamed) new_names.emplace(source, &name);
  std::vector<PublishedTensor> published;
  for (const auto& tensor : own) {
    const auto& name = tensor.name;
    const auto [first, last] = new_names.equal_range(name);
    for (auto each = first; each != last; ++each)
      published.push_back({named(tensor, *each->second), {name}});
    if (first == last && !plan.shapes.contains(name) && !plan.left_out.contains(name))
      published.push_back({tensor, {name}});
  }
  add_made(own, plan, published);
  add_tied_names(own, plan, published);
  return published;
}

std::vector<Tensor> from_published(const std::vector<Tensor>& published, const ExportPlan& plan) {
  const auto index = index_by_name(published);
  const auto most_bytes = total_bytes(published);
  std::map<MadeTensor::Source, std::vector<PlacedBlock>> blocks;
  std::set<std::string_view> used;
  for (auto place = plan.made.size(); place-- > 0;) {
    const auto& made = plan.made[place];
    std::optional<Tensor> tensor;
    if (made.name.empty()) {
      tensor = assemble("", made.shape, std::move(blocks[place]));
    } else if (const auto* found = find_planned(index, made.name, made.shape)) {
      tensor = *found;
      used.insert(made.name);
    }
    if (!tensor || tensor->bytes() > most_bytes) continue;
    for (const auto& [source, copy] : made.blocks)
      blocks[source].emplace_back(*tensor, BlockCopy{copy.sizes, copy.to, copy.from});
  }
  std::vector<Tensor> own;
  std::set<std::string> taken;
  for (const auto& tensor : published) {
    if (used.contains(tensor.name)) continue;
    const auto renamed = plan.renamed.find(tensor.name);
    const auto& name = renamed == plan.renamed.end() ? tensor.name : renamed->second;
    if (taken.insert(name).second) own.push_back(named(tensor, name));
  }
  for (const auto& [name, shape] : plan.shapes) {
    auto tensor = assemble(name, shape, std::move(blocks[name]));
    if (tensor && !taken.contains(name)) own.push_back(std::move(*tensor));
  }
  return own;
}

Tensor untied(const Tensor& tensor) {
  const BlockCopy whole{{element_count(tensor.shape)}, {0, {1}}, {0, {1}}};
  return assemble(tensor.name, tensor.shape, {PlacedBlock(tensor, whole)}).value_or(tensor);
}

}  // namespace stepkeep
