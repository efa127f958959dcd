#include "store/checkpoint/checkpoint_reader.hpp"

#include <algorithm>
#include <ranges>

#include "base/fail.hpp"
#include "format/limits.hpp"
#include "tensor/slices.hpp"

namespace stepkeep {
namespace {

std::vector<Tensor> read_tensors_of(CheckpointFiles& files, const std::string& file,
                                    std::span<const std::string> wanted = {}) try {
  if (file.empty()) return {};
  return read_tensors(file, [&](const auto& name) { return files.use(name); }, wanted);
} catch (const Error& error) {
  files.rule_out_a_race(error);
  throw;
}

}  // namespace

void CheckpointReader::verify(std::size_t threads, const Progress& progress) {
  files_->verify(files_to_verify(entry().manifest, 1)[0], threads, progress);
}

State CheckpointReader::verified_item(const std::string& name, std::size_t threads,
                                      std::int64_t owner) {
  files_->take_used();
  auto state = item(name, owner);
  files_->verify(files_->take_used(), threads);
  return state;
}

std::vector<Tensor> CheckpointReader::verified_tensors(const std::string& file,
                                                       std::size_t threads) {
  files_->verify({file}, threads);
  return read_tensors_of(*files_, file);
}

State CheckpointReader::item(const std::string& name, std::int64_t owner,
                             std::span<const std::string> wanted) {
  const auto& record = entry().manifest.items.at(name);
  const auto owners = record.owners();
  if (!owners.contains(owner)) {
    fail(ErrorCode::state_mismatch, entry().path, " has no part of ", item_label(name), " for ",
         record.sharing == Sharing::per_position ? "position " : "rank ", owner);
  }
  if (!record.sliced && record.parts.size() == owners.size())
    return read_parts(record, owner, wanted);
  auto state = read_parts(record, owner, {});
  state.tensors = join_slices(std::move(state.tensors), cat(entry().path / name));
  return state;
}

State CheckpointReader::item_on_demand(const std::string& name, std::int64_t owner) {
  const auto& record = entry().manifest.items.at(name);
  const auto read_part = [files = files_, &record](std::size_t part) {
    return read_tensors_of(*files, record.parts.at(part).tensors);
  };
  auto state = indexed_item(name, owner, record.parts.size(), read_part);
  return state ? std::move(*state) : item(name, owner);
}

std::optional<State> CheckpointReader::indexed_item(const std::string& name, std::int64_t owner,
                                                    std::size_t parts, ReadPart read_part) {
  const auto& record = entry().manifest.items.at(name);
  if (record.slice_index.empty()) return std::nullopt;
  auto state = read_slice_index(read_value(record.slice_index), owner, parts, std::move(read_part),
                                cat(entry().path / record.slice_index));
  if (!state) return std::nullopt;
  for (const auto& part : record.parts) {
    if (part.owner == owner && !part.value.empty() && state->value.is_null())
      state->value = read_value(part.value);
  }
  return state;
}

std::vector<Tensor> CheckpointReader::tensors_in(const std::string& file) {
  return read_tensors_of(*files_, file);
}

void CheckpointReader::apply_variant(State& state, const std::string& name, std::int64_t owner,
                                     std::int64_t rank) {
  const auto& variants = entry().manifest.items.at(name).variants;
  const auto variant = std::ranges::find(variants, rank, &ItemPart::rank);
  if (variant == variants.end() || variant->owner != owner) return;
  if (!variant->value.empty()) state.value = read_value(variant->value);
  auto own = read_tensors_of(*files_, variant->tensors);
  std::set<std::string> dropped;
  for (const auto& tensor : own) dropped.insert(tensor.name);
  if (!variant->without.empty()) {
    const auto listed = read_value(variant->without);
    const auto source = cat(entry().path / variant->without);
    for (const auto& each : JsonReader(listed, source).elements()) dropped.insert(each.string());
  }
  std::erase_if(state.tensors, [&](const Tensor& tensor) { return dropped.contains(tensor.name); });
  std::ranges::move(own, std::back_inserter(state.tensors));
}

Json CheckpointReader::read_value(const std::string& file) try {
  return parse_json(files_->use(file)->read_all(limits::text_bytes), cat(entry().path / file));
} catch (const Error& error) {
  files_->rule_out_a_race(error);
  throw;
}

State CheckpointReader::read_parts(const ItemRecord& record, std::int64_t owner,
                                   std::span<const std::string> wanted) {
  State state;
  for (const auto& part : record.parts) {
    if (part.owner != owner) continue;
    auto tensors = read_tensors_of(*files_, part.tensors, wanted);
    if (state.tensors.empty()) state.tensors.swap(tensors);
    std::ranges::move(tensors, std::back_inserter(state.tensors));
    if (!part.value.empty() && (state.value.is_null() || record.sharing == Sharing::partitioned))
      merge_values(state.value, read_value(part.value));
  }
  return state;
}

void verify_checkpoint(Disk disk, const Entry& entry, std::size_t threads,
                       const Progress& progress) {
  const auto names = std::views::keys(entry.manifest.files);
  CheckpointFiles(disk, entry, Verify::sha256)
      .verify({names.begin(), names.end()}, threads, progress);
}

}  // namespace stepkeep
