#include "format/layout.hpp"

#include <algorithm>
#include <boost/json/value_from.hpp>
#include <utility>

#include "base/fail.hpp"
#include "format/dtype.hpp"
#include "format/outline.hpp"
#include "format/safetensors.hpp"
#include "format/ties.hpp"

namespace stepkeep {
namespace {

/// Below this, one file is quick enough, and is what other tools expect.
constexpr std::uint64_t smallest_cut = std::uint64_t{256} << 20U;

struct Shard {
  std::vector<Tensor> tensors;
  safetensors::Ties ties;
  std::uint64_t bytes = 0;
  bool is_unchanged = false;
};

/// How to cut an item's tensors.
struct Cut {
  std::uint64_t lane_bytes = 0;
  std::uint64_t max_shard_bytes = 0;
  std::set<std::string> unchanged{};  ///< These share no shard with others.

  /// The size of even parts that fit the lanes.
  [[nodiscard]] std::uint64_t aim_for(std::uint64_t bytes) const {
    return bytes / std::max<std::uint64_t>((bytes + lane_bytes - 1) / lane_bytes, 1) + 1;
  }
};

/// A shard ends once it has reached its aim, or before it would pass the limit.
std::vector<Shard> cut_shards(std::vector<Tensor> tensors, const Cut& cut) {
  std::size_t unchanged = 0;  // So many come first.
  if (!cut.unchanged.empty()) {
    const auto is_unchanged = [&](const Tensor& each) { return cut.unchanged.contains(each.name); };
    unchanged = tensors.size() - std::ranges::stable_partition(tensors, is_unchanged).size();
  }
  const auto unchanged_aim = cut.aim_for(total_bytes(std::span(tensors).first(unchanged)));
  const auto other_aim = cut.aim_for(total_bytes(std::span(tensors).subspan(unchanged)));
  const auto first = first_of_ties(tensors);
  std::vector<Shard> shards(1);
  shards[0].tensors.reserve(tensors.size());
  std::vector<std::pair<std::size_t, std::size_t>> places(tensors.size());  // A shard, and in it.
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    auto& tensor = tensors[i];
    if (first[i] != i && safetensors::can_be_tied(tensor.name)) {
      auto& shard = shards[places[first[i]].first];
      shard.ties.emplace(tensor.name, shard.tensors[places[first[i]].second].name);
      continue;
    }
    const auto held = shards.back().bytes;
    const bool is_unchanged = i < unchanged;
    if (held > 0 &&
        (held >= (is_unchanged ? unchanged_aim : other_aim) ||
         held + tensor.bytes() > cut.max_shard_bytes || is_unchanged != shards.back().is_unchanged))
      shards.emplace_back();
    shards.back().is_unchanged = is_unchanged;
    places[i] = {shards.size() - 1, shards.back().tensors.size()};
    shards.back().bytes += tensor.bytes();
    shards.back().tensors.push_back(std::move(tensor));
  }
  return shards;
}

FilePlan plan_shard(std::string name, Shard shard) {
  // The format allows no padding, so only widest first keeps every element aligned.
  const auto width = [](const Tensor& tensor) { return element_size(tensor.dtype); };
  if (!std::ranges::is_sorted(shard.tensors, std::greater{}, width))
    std::ranges::stable_sort(shard.tensors, std::greater{}, width);
  auto head = safetensors::encode_header(shard.tensors, shard.ties);
  return {.name = std::move(name),
          .head = std::move(head),
          .tensors = std::move(shard.tensors),
          .is_unchanged = shard.is_unchanged};
}

/// Returns the name of the file to start reading at.
std::string plan_shards(const std::string& item, std::vector<Shard> shards,
                        std::vector<FilePlan>& files) {
  if (shards.size() == 1) {
    return files.emplace_back(plan_shard(names::tensor_file(item), std::move(shards[0]))).name;
  }
  safetensors::WeightMap weight_map;
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const auto file = names::shard_file(item, i, shards.size());
    for (const auto& tensor : shards[i].tensors) weight_map.emplace(tensor.name, file);
    bytes += shards[i].bytes;
    files.push_back(plan_shard(file, std::move(shards[i])));
  }
  files.push_back(
      {.name = names::index_file(item), .head = safetensors::encode_index(weight_map, bytes)});
  return files.back().name;
}

/// Cuts the tensors evenly, and returns the name of the file to start reading at.
std::string plan_tensors(const std::string& stem, std::vector<Tensor> tensors, bool is_model,
                         const NonFiniteByName& non_finite_at_start, const Cut& cut,
                         std::vector<FilePlan>& files) {
  if (tensors.empty()) return "";
  const auto first_file = files.size();
  auto name = plan_shards(stem, cut_shards(std::move(tensors), cut), files);
  for (auto& file : std::span(files).subspan(first_file)) {
    file.is_model = is_model;
    file.non_finite_at_start = non_finite_at_start;
  }
  return name;
}

/// Lays out one item, or one part of it, in files whose names start with `stem`.
ItemPart plan_part(const std::string& stem, CapturedItem item, std::uint64_t lane_bytes,
                   std::uint64_t max_shard_bytes, std::vector<FilePlan>& files) {
  ItemPart part{.owner = item.assignment.owner};
  if (!item.state.value.is_null()) {
    part.value = names::value_file(stem);
    files.push_back({.name = part.value, .head = value_text(item)});
  }
  part.tensors =
      plan_tensors(stem, std::move(item.state.tensors), item.is_model(), item.non_finite_at_start,
                   {lane_bytes, max_shard_bytes, std::move(item.unchanged)}, files);
  return part;
}

/// Gives each file, the largest first, to the writer with the least to do, and keeps this rank's.
std::vector<FilePlan> own_share(std::vector<FilePlan> files, const FileLayout& layout) {
  if (layout.writers == 1) return layout.rank == 0 ? std::move(files) : std::vector<FilePlan>();
  const auto is_free = [](const FilePlan& file) {
    return !file.tensors.empty() && std::ranges::all_of(file.tensors, is_equal_everywhere);
  };
  std::ranges::stable_sort(files, std::greater{}, [&](const FilePlan& file) {
    return std::pair(!is_free(file), total_bytes(file.tensors));
  });
  std::vector<std::uint64_t> loads(layout.writers);
  std::vector<FilePlan> own;
  for (auto& file : files) {
    const auto writer = is_free(file) ? std::ranges::min_element(loads) : loads.begin();
    *writer += total_bytes(file.tensors);
    if (std::cmp_equal(writer - loads.begin(), layout.rank)) own.push_back(std::move(file));
  }
  return own;
}

void keep_what_is_due(CapturedItem& item) {
  if (item.assignment.writes_the_rest) return;
  if (item.sharing == Sharing::partitioned && item.assignment.part) return;
  item.state.value = nullptr;
  std::erase_if(item.state.tensors,
                [&](const Tensor& tensor) { return !item.assignment.part || !tensor.slice; });
}

/// Also outlines it, if it is one of several that a restore joins.
void keep_own_part(CapturedItem& item, CheckpointPlan& plan) {
  const bool is_joined = item.is_joined();
  keep_what_is_due(item);
  if (!is_joined || !item.assignment.part) return;
  const bool merges_values = item.sharing == Sharing::partitioned;
  plan.outlines[item.name] =
      outline_of(item.state.tensors, merges_values ? item.state.value : Json());
}

std::set<std::string> names_with_nan(const NonFiniteByName& counts) {
  std::set<std::string> names;
  for (const auto& [name, count] : counts) {
    if (count.nans > 0) names.insert(name);
  }
  return names;
}

}  // namespace

bool CapturedItem::is_weights() const {
  return is_model() ? !state.tensors.empty()
                    : std::ranges::any_of(state.tensors, is_parameter, &Tensor::role);
}

bool CapturedItem::is_worth_dividing() const {
  constexpr std::uint64_t negligible_bytes = std::uint64_t{8} << 20U;
  return std::ranges::any_of(state.tensors, is_equal_everywhere) ||
         total_bytes(state.tensors) > negligible_bytes;
}

bool is_equal_everywhere(const Tensor& tensor) {
  return is_parameter(tensor.role) || tensor.role == Role::optimizer_state;
}

std::string value_text(const CapturedItem& item) {
  return with_context(item_label(item.name), ErrorCode::unsupported,
                      [&] { return dump_json_file(item.state.value); });
}

bool has_slices(const std::vector<Tensor>& tensors) {
  return std::ranges::any_of(tensors, [](const Tensor& each) { return each.slice.has_value(); });
}

std::uint64_t total_bytes(std::span<const Tensor> tensors) {
  std::uint64_t bytes = 0;
  for (const auto& tensor : tensors) bytes += tensor.bytes();
  return bytes;
}

std::uint64_t FilePlan::bytes() const { return head.size() + total_bytes(tensors); }

namespace {

/// All of the item's record but its parts.
ItemRecord take_record(CapturedItem& item) {
  return {
      .sharing = item.sharing,
      .sliced = has_slices(item.state.tensors),
      .weights = item.is_weights(),
      .optimizer = std::ranges::count(item.state.tensors, Role::optimizer_state, &Tensor::role) > 0,
      .trainable_only = item.trainable_only,
      .frozen_weights = std::move(item.frozen_weights),
      .contract = std::move(item.contract),
      .identity = std::move(item.identity),
      .options = std::move(item.options),
      .nan_at_start = names_with_nan(item.non_finite_at_start),
      .is_optional = item.is_optional};
}

void plan_parts(std::vector<CapturedItem>& group, std::size_t lanes, const FileLayout& layout,
                CheckpointPlan& plan) {
  std::uint64_t bytes = 0;
  for (const auto& item : group) bytes += total_bytes(item.state.tensors);
  for (auto& item : group) {
    const auto record = plan.items.find(item.name);
    const auto& assignment = item.assignment;
    const auto stem = assignment.parts > 1
                          ? names::part(item.name, item.sharing, assignment.part.value_or(0))
                          : item.name;
    auto part = plan_part(stem, std::move(item), std::max(bytes / lanes, smallest_cut),
                          layout.max_shard_bytes, plan.files);
    part.rank = static_cast<std::int64_t>(layout.rank);
    if (record != plan.items.end()) record->second.parts.push_back(std::move(part));
  }
}

}  // namespace

CheckpointPlan plan_files(std::vector<CapturedItem> items, const FileLayout& layout) {
  CheckpointPlan plan;
  std::vector<CapturedItem> common;
  std::vector<CapturedItem> own;
  for (auto& item : items) {
    if (item.is_common() ? layout.rank == 0 : item.assignment.part.has_value()) {
      plan.items[item.name] = take_record(item);
    }
    if (!item.is_common()) {
      keep_own_part(item, plan);
      own.push_back(std::move(item));
      continue;
    }
    // The ranks' plans must agree, so none may depend on what differs between them.
    if (layout.writers > 1 && !(item.is_alike_everywhere && item.is_worth_dividing())) {
      if (layout.rank == 0) own.push_back(std::move(item));
      continue;
    }
    if (layout.rank > 0) item.state.value = nullptr;
    // What only rank 0 may write goes into as few files as can be.
    if (layout.writers > 1) std::ranges::stable_partition(item.state.tensors, is_equal_everywhere);
    common.push_back(std::move(item));
  }

  plan_parts(common, layout.lanes * layout.writers, layout, plan);
  plan.files = own_share(std::move(plan.files), layout);
  plan_parts(own, layout.lanes, layout, plan);
  return plan;
}

void plan_variants(std::vector<Variant> variants, const FileLayout& layout, CheckpointPlan& plan) {
  for (auto& variant : variants) {
    const auto stem = names::part(variant.item, Sharing::per_rank, layout.rank);
    ItemPart part{.owner = variant.owner, .rank = static_cast<std::int64_t>(layout.rank)};
    if (!variant.value.empty()) {
      part.value = names::value_file(stem);
      plan.files.push_back({.name = part.value, .head = std::move(variant.value)});
    }
    if (!variant.without.empty()) {
      part.without = names::without_file(stem);
      plan.files.push_back(
          {.name = part.without, .head = dump_json_file(boost::json::value_from(variant.without))});
    }
    const auto lane_bytes = std::max(total_bytes(variant.tensors) / layout.lanes, smallest_cut);
    part.tensors =
        plan_tensors(stem, std::move(variant.tensors), variant.is_model,
                     variant.non_finite_at_start, {lane_bytes, layout.max_shard_bytes}, plan.files);
    plan.variants[variant.item] = std::move(part);
  }
}

}  // namespace stepkeep
