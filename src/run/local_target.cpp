#include "run/local_target.hpp"

#include "format/names.hpp"
#include "ranks/move_files.hpp"

namespace stepkeep {

SaveTarget::Place LocalTarget::stage(const Manifest& manifest) {
  const auto name = NodeFolder::name_for(series_, manifest.step);
  entry_ = {.path = root() / name, .name = name};
  entry_.manifest = manifest;
  entry_.manifest.id = names::random_id();
  entry_.manifest.run_id = series_.run_id;
  entry_.manifest.generation = series_.generation;
  entry_.manifest.created_at = timestamp_now();
  return {.staged = name, .destination = name};
}

Manifest LocalTarget::publish(std::vector<Contribution> written, SliceIndexes& indexes) {
  for (const auto& contribution : written) {
    const auto names = std::views::keys(contribution.files);
    written_.emplace_back(names.begin(), names.end());
  }
  add_contributions(entry_, std::move(written), indexes);
  if (!entry_.is_healthy()) fail(ErrorCode::unhealthy, "there is ", entry_.manifest.unhealthy);
  const auto folder = entry_.path;
  entry_ = complete_checkpoint(run_.disk, folder, std::move(entry_), indexes, run_.settings);
  run_.disk.write_file(folder / names::checksums, encode_checksums(entry_.checksums));
  run_.disk.sync_folder(folder);
  written_[0].insert({std::string(names::manifest), std::string(names::checksums)});
  for (const auto& [name, item] : entry_.manifest.items) {
    if (!item.slice_index.empty()) written_[0].insert(item.slice_index);
  }
  return entry_.manifest;
}

void LocalTarget::copy_to_neighbours(const Path& folder) {
  const auto copying = round("the copying of a local save");
  const auto transfers = run_.ranks.scatter(
      copying, [] {},
      [&](const auto&) { return plan_copies(entry_, written_, tier_.nodes(), tier_.copies()); });
  run_.ranks.on_all(copying, [&] { tier_.move(transfers, folder); });
}

}  // namespace stepkeep
