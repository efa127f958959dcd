#include "restore/download.hpp"

#include "ranks/file_shares.hpp"
#include "ranks/same_folder.hpp"

namespace stepkeep {
namespace {

void download_once(Repository& repository, Entry& entry, Coordinator& ranks, Reporter& reporter,
                   const Interrupt& interrupt) {
  const Round round{"a download"};
  const auto began = steady_seconds();
  auto& home = repository.home();
  auto& mirror = *repository.mirror();
  const bool was_locked = home.is_locked();
  HomeTier::Staged staged;  // On the main rank, until it is published.
  const OnExit tidy([&] {
    if (!staged.folder.empty()) home.abandon(staged.folder);
    if (!was_locked && home.is_locked()) repository.unlock();
  });
  const auto share = ranks.scatter(
      round, [] {},
      [&](const auto& all) {
        staged = repository.stage_copy_of(entry);
        return share_out(entry, repository.disk(), staged.folder, home.history(), all.size());
      });
  const auto copy = [&] {
    const auto folder = repository.dir() / share.to;
    if (!ranks.is_main()) require_visible(repository.disk(), folder);
    mirror.interruptibly(interrupt, [&] {
      copy_files(share.files, mirror.files(), mirror.address() / share.from, repository.disk(),
                 folder);
    });
  };
  ranks.gather(round, copy, [&](const auto&) {
    const auto source = entry.path;
    entry = repository.publish_copy(staged, entry);
    staged = {};
    reporter.post({Event::Kind::downloaded, entry.step(), entry.path, cat("from ", source),
                   entry.manifest.bytes(), steady_seconds() - began});
  });
}

}  // namespace

void download_from_mirror(Repository& repository, Entry& entry, Coordinator& ranks,
                          Reporter& reporter, const Interrupt& interrupt) {
  once_more_if_garbled([&] { download_once(repository, entry, ranks, reporter, interrupt); });
}

void download_best(Repository& repository, Coordinator& ranks, Reporter& reporter,
                   const Interrupt& interrupt) {
  if (repository.mirror() == nullptr) return;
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
    if (ranks.broadcast({"on_train_begin"}, is_lacking))
      download_from_mirror(repository, entry, ranks, reporter, interrupt);
  } catch (const Error& error) {
    if (!is_damage(error.code())) throw;
    if (ranks.is_main()) reporter.post({.step = entry.step(), .message = error.what()});
  }
}

}  // namespace stepkeep
