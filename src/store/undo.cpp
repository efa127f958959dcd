#include "store/undo.hpp"

#include <algorithm>

#include "store/merge.hpp"

namespace stepkeep {
namespace {

/// The rollbacks that still hold, oldest first. One that only repeats the one before is left out.
std::vector<const Rollback*> standing_rollbacks(const std::vector<Rollback>& rollbacks) {
  std::vector<const Rollback*> standing;
  const Rollback* before = nullptr;
  for (const auto& rollback : rollbacks) {
    if (!rollback.restored.empty()) {
      std::erase_if(standing,
                    [&](const Rollback* each) { return each->set_aside == rollback.restored; });
    } else if (!rollback.set_aside.empty() || before == nullptr ||
               before->target != rollback.target) {
      standing.push_back(&rollback);
    }
    before = &rollback;
  }
  return standing;
}

}  // namespace

Rollback undoable_rollback_to(const Catalog& run, const Entry& target) {
  auto rollback = rollback_to(run, target);
  for (const auto& entry : run.history) {
    if (!entry.problem && is_ahead(entry, target)) rollback.set_aside.push_back(entry.manifest.id);
  }
  return rollback;
}

Undo plan_undo(const Catalog& run, const Path& dir) {
  const auto standing = standing_rollbacks(run.journal.rollbacks);
  if (standing.empty()) fail(ErrorCode::not_found, dir, " has no rollback to undo");
  const auto& last_rollback = *standing.back();
  const auto& ids = last_rollback.set_aside;
  const auto refusal =
      cat("cannot undo the rollback of ", dir, " to step ", last_rollback.from_step, ": ");
  if (ids.empty()) {
    fail(ErrorCode::not_found, refusal,
         "it set nothing aside, or an earlier release of stepkeep made it");
  }
  auto restored = find_set_aside(run, {ids.begin(), ids.end()});
  if (restored.empty() || restored.back().manifest.id != ids.back()) {
    const auto* last = newest(run.history);
    fail(ErrorCode::not_found, refusal, "the newest checkpoint that it set aside has been pruned, ",
         "moved or damaged. `stepkeep ls ", dir, "` lists what is left",
         last != nullptr && !last->manifest.mirror.empty()
             ? ". If the run's mirror has it, undo the rollback at the mirror's address"
             : "");
  }
  Undo undo{.rollback = rollback_to(run, restored.back()),
            .restored = std::move(restored),
            .set_aside = {}};
  undo.rollback.restored = ids;
  std::ranges::copy_if(run.history, std::back_inserter(undo.set_aside), [&](const Entry& entry) {
    return is_abandoned(entry, std::span(&undo.rollback, 1));
  });
  return undo;
}

}  // namespace stepkeep
