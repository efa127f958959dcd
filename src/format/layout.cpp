#include "format/layout.hpp"

#include <algorithm>

#include "fail.hpp"
#include "format/dtype.hpp"
#include "format/names.hpp"
#include "format/safetensors.hpp"
#include "policy/matching.hpp"

namespace stepkeep {
namespace {

/// Below this, one file is quick enough, and is what other tools expect.
constexpr std::uint64_t smallest_cut = std::uint64_t{256} << 20U;

struct Shard {
  std::vector<Tensor> tensors;
  safetensors::Ties ties;
  std::uint64_t bytes = 0;
};

/// A shard ends once it has reached `aim`, or before it would pass `limit`.
std::vector<Shard> cut_shards(std::vector<Tensor> tensors, std::uint64_t aim, std::uint64_t limit) {
  const auto first = first_of_ties(tensors);
  std::vector<Shard> shards(1);
  std::vector<std::size_t> shard_of(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& tensor = tensors[i];
    if (first[i] != i && safetensors::can_be_tied(tensor.name)) {
      shards[shard_of[first[i]]].ties.emplace(tensor.name, tensors[first[i]].name);
      continue;
    }
    const auto held = shards.back().bytes;
    if (held > 0 && (held >= aim || held + tensor.bytes() > limit)) shards.emplace_back();
    shard_of[i] = shards.size() - 1;
    shards.back().bytes += tensor.bytes();
    shards.back().tensors.push_back(tensor);
  }
  return shards;
}

FilePlan plan_shard(std::string name, Shard shard) {
  // The format allows no padding, so only widest first keeps every element aligned.
  std::ranges::stable_sort(shard.tensors, std::greater{},
                           [](const Tensor& tensor) { return element_size(tensor.dtype); });
  auto head = safetensors::encode_header(shard.tensors, shard.ties);
  return {.name = std::move(name), .head = std::move(head), .tensors = std::move(shard.tensors)};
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

}  // namespace

std::uint64_t total_bytes(const std::vector<Tensor>& tensors) {
  std::uint64_t bytes = 0;
  for (const auto& tensor : tensors) bytes += tensor.bytes();
  return bytes;
}

std::uint64_t FilePlan::bytes() const { return head.size() + total_bytes(tensors); }

CheckpointPlan plan_files(std::vector<CapturedItem> items, std::uint64_t max_shard_bytes,
                          std::size_t lanes) {
  std::uint64_t everything = 0;
  for (const auto& item : items) everything += total_bytes(item.state.tensors);
  const auto share = std::max(everything / lanes, smallest_cut);

  CheckpointPlan plan;
  for (auto& item : items) {
    auto& [tensors, value] = item.state;
    auto& record = plan.items[item.name];
    record.weights = std::ranges::any_of(tensors, is_parameter, &Tensor::role);
    record.trainable_only = item.trainable_only;
    record.contract = std::move(item.contract);
    if (!value.is_null()) {
      record.value = names::value_file(item.name);
      auto text = with_context(cat("the item ", quote(item.name)), ErrorCode::unsupported,
                               [&] { return dump_json_file(item.state.value); });
      plan.files.push_back({.name = record.value, .head = std::move(text)});
    }
    if (!tensors.empty()) {
      const auto bytes = total_bytes(tensors);
      const auto even_part = bytes / std::max<std::uint64_t>((bytes + share - 1) / share, 1) + 1;
      record.tensors = plan_shards(
          item.name, cut_shards(std::move(tensors), even_part, max_shard_bytes), plan.files);
    }
  }
  return plan;
}

}  // namespace stepkeep
