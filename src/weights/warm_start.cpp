#include "weights/warm_start.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/fail.hpp"
#include "format/names.hpp"
#include "items/items.hpp"
#include "store/catalog.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"
#include "store/run_view.hpp"
#include "tensor/convert.hpp"
#include "weights/exported_names.hpp"

namespace stepkeep {
namespace {

Weights read_weight_file(Disk disk, const Path& file, std::size_t threads, Verify method) {
  const auto folder = file.parent_path();
  if (const auto entry = read_entry(disk, folder)) {
    CheckpointReader reader(disk, *entry, method);
    for (const auto& [name, item] : entry->manifest.items) {
      if (item.parts.size() == 1 && item.parts[0].tensors == file.filename())
        return read_weights(disk, *entry, name, threads, method);
    }
    if (names::is_tensor_file(file.native()) &&
        entry->checksums.contains(file.filename().native())) {
      return {.source = file, .tensors = reader.verified_tensors(file.filename(), threads)};
    }
  }
  const auto open = [&](const std::string& name) {
    return std::make_shared<const InputFile>(disk.open(folder / name));
  };
  return {.source = file, .tensors = read_tensors(file.filename(), open)};
}

bool matches(const std::string& pattern, const Tensor& tensor) {
  return pattern == tensor.name || ::fnmatch(pattern.c_str(), tensor.name.c_str(), 0) == 0;
}

void check_exclusions(const std::vector<Tensor>& saved, const std::vector<Tensor>& live,
                      const LoadOptions& options, const Warn& warn) {
  if (!saved.empty() && std::ranges::all_of(saved, allowances_for(options, false).leave_unused)) {
    fail(ErrorCode::invalid_use, "exclude (", join(options.exclude), ") matches every saved ",
         "tensor, so nothing would be loaded");
  }
  for (const auto& pattern : options.exclude) {
    const auto is_match = std::bind_front(matches, pattern);
    if (std::ranges::any_of(saved, is_match) || std::ranges::any_of(live, is_match)) continue;
    warn(cat("exclude: ", quote(pattern), " matches no tensor. A pattern must match a whole ",
             "name, as 'head.*' does"));
  }
}

}  // namespace

std::optional<Weights> read_weight_files(Disk disk, const Path& path, const std::string& item,
                                         std::size_t threads, Verify method) {
  if (path.empty()) return std::nullopt;
  for (const auto& file : {path, path / names::index_file(item), path / names::tensor_file(item)}) {
    if (is_weights_file(disk, file)) {
      // A checkpoint's folder is read as a checkpoint, even if its manifest is damaged.
      if (file != path && read_entry(disk, path)) return std::nullopt;
      return read_weight_file(disk, absolute(file), threads, method);
    }
  }
  return std::nullopt;
}

Weights read_weights(Disk disk, const Entry& entry, const std::string& item, std::size_t threads,
                     Verify method, const RankInfo& rank_info) {
  CheckpointReader reader(disk, entry, method);
  const auto record = entry.manifest.items.find(item);
  if (record == entry.manifest.items.end()) {
    if (auto adapters = read_exported_adapters(reader, threads)) return std::move(*adapters);
    fail(ErrorCode::state_mismatch, entry.path, " lacks ", item_label(item), "; it holds ",
         join(describe(entry).items));
  }
  return {
      .source = entry.path,
      .tensors =
          reader.verified_item(item, threads, owner_of(record->second.sharing, rank_info)).tensors,
      .record = record->second};
}

std::vector<Tensor> adapt(std::vector<Tensor> saved, Stateful& live, const LoadOptions& options,
                          const Warn& warn) {
  const auto state = live.capture();
  std::set<std::string> used;
  rename_tensors(saved, options.rename, used);
  warn_of_unused(options.rename, used, warn);
  check_exclusions(saved, state.tensors, options, warn);
  if (!options.convert) return saved;
  std::map<std::string, DType> wanted;
  for (const auto& tensor : state.tensors) wanted.emplace(tensor.name, tensor.dtype);
  for (auto& tensor : saved) {
    const auto found = wanted.find(tensor.name);
    if (found == wanted.end() || found->second == tensor.dtype) continue;
    if (!is_convertible(found->second) || !is_convertible(tensor.dtype)) continue;
    tensor = Converter::view(tensor, std::make_shared<Converter>(tensor, found->second));
  }
  return saved;
}

Allowances allowances_for(const LoadOptions& options, bool trainable_only) {
  const auto excluded = [patterns = options.exclude](const Tensor& tensor) {
    return std::ranges::any_of(patterns, [&](const auto& each) { return matches(each, tensor); });
  };
  return {.may_be_missing =
              [excluded, trainable_only](const Tensor& tensor) {
                return excluded(tensor) ||
                       (trainable_only && tensor.role == Role::frozen_parameter);
              },
          .leave_unused = excluded,
          .strict = options.strict};
}

}  // namespace stepkeep
