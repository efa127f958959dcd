#include "run/download.hpp"

#include "ranks/file_shares.hpp"
#include "ranks/same_folder.hpp"

namespace stepkeep {
namespace {

void download_once(RunContext& run, Repository& repository, Entry& entry) {
  const Round round{"a download"};
  const auto began = steady_seconds();
  auto& home = repository.home();
  auto& mirror = *repository.mirror();
  const bool was_locked = home.is_locked();
  Path staged;  // On the main rank, until it is published.
  const OnExit tidy([&] {
    if (!staged.empty()) home.abandon(staged);
    if (!was_locked && home.is_locked()) repository.unlock();
  });
  const auto share = run.ranks.scatter(
      round, [] {},
      [&](const auto& ranks) {
        staged = repository.stage_copy_of(entry);
        return share_out(entry, staged, ranks.size());
      });
  const auto copy = [&] {
    const auto folder = home.address() / share.to;
    if (!run.ranks.is_main()) require_visible(run.disk, folder);
    mirror.interruptibly(run.interrupt, [&] {
      copy_files(share.files, mirror, mirror.address() / share.from, home, folder);
    });
  };
  run.ranks.gather(round, copy, [&](const auto&) {
    const auto source = entry.path;
    entry = repository.publish_copy(staged, entry);
    staged.clear();
    run.reporter.post({Event::Kind::downloaded, entry.step(), entry.path, cat("from ", source),
                       entry.manifest.bytes(), steady_seconds() - began});
  });
}

}  // namespace

void download_from_mirror(RunContext& run, Repository& repository, Entry& entry) {
  try {
    download_once(run, repository, entry);
  } catch (const Error& error) {
    // A bit that flips on the way must not cost a good checkpoint.
    if (error.code() != ErrorCode::checksum_mismatch) throw;
    download_once(run, repository, entry);
  }
}

void download_best(RunContext& run, Repository& repository) {
  if (repository.mirror() == nullptr || !run.settings.keep_best) return;
  Entry entry;
  const auto is_lacking = [&] {
    const auto view = repository.view();
    const auto* best = view.best();
    // One whose name is taken has been replaced.
    if (best == nullptr || find_named(repository.home().history(), best->name) != nullptr)
      return false;
    entry = *best;
    return true;
  };
  try {
    if (run.ranks.broadcast({"on_train_begin"}, is_lacking))
      download_from_mirror(run, repository, entry);
  } catch (const Error& error) {
    if (!is_damage(error.code())) throw;
    if (run.ranks.is_main()) run.reporter.post({.step = entry.step(), .message = error.what()});
  }
}

}  // namespace stepkeep
