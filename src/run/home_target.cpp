#include "run/home_target.hpp"

#include "ranks/same_folder.hpp"

namespace stepkeep {

void HomeTarget::enter(const Path& staged) {
  if (!run_.ranks.is_main() && is_shared_folder()) require_visible(run_.disk, staged);
}

void HomeTarget::leave(const Path& staged) {
  // Where hosts cache a shared folder, each must flush its own entries.
  if (!run_.ranks.is_main()) run_.disk.sync_folder(staged);
}

SaveTarget::Place HomeTarget::stage(const Manifest& manifest) {
  staged_ = std::make_unique<HistoryWriter::StagedSave>(history_.stage(manifest));
  const auto& [entry, mode, folder, began] = *staged_;
  return {.staged = folder.filename(),
          .destination = entry.path.filename(),
          .is_skipped = mode == PublishMode::skip,
          .is_saved = entry.step() == manifest.step && !entry.manifest.partial};
}

Manifest HomeTarget::publish(std::vector<Contribution> written, SliceIndexes& indexes) {
  auto manifest = history_.publish(*staged_, std::move(written), indexes, run_.waiting.take());
  is_published_ = true;
  run_.reporter.attempt(manifest.step, run_.settings.dir,
                        [&] { repository_.update_pointer(run_.settings.pointer); });
  return manifest;
}

void HomeTarget::abandon() noexcept {
  if (staged_ && !is_published_) repository_.home().abandon(staged_->folder);
}

void HomeTarget::clean_up() {
  if (staged_) history_.clean_up_after(*staged_);
}

}  // namespace stepkeep
