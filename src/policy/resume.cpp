#include "policy/resume.hpp"

#include <algorithm>

#include "base/fail.hpp"

namespace stepkeep {

bool Scope::covers(const std::string& name) const {
  return std::ranges::find(skip, name) == skip.end();
}

std::string lacking(const Manifest& manifest, const Needs& needs) {
  std::vector<std::string> absent;
  for (const auto& name : needs.items) {
    const auto item = manifest.items.find(name);
    if (item == manifest.items.end()) {
      absent.push_back(item_label(name));
    } else if (item->second.trainable_only && !needs.trainable_only) {
      absent.push_back(cat("the frozen parameters of ", quote(name)));
    }
  }
  for (const auto& name : needs.writers) {
    if (std::ranges::count(manifest.skipped, name) > 0)
      absent.push_back(cat("the files of ", quote(name)));
  }
  return absent.empty()
             ? ""
             : cat(manifest.shed.empty() ? "it lacks " : "it has shed ", join(absent, " and "));
}

void require_nothing_dropped(const std::vector<std::string>& dropped) {
  if (dropped.empty()) return;
  fail(ErrorCode::state_mismatch, "the run's checkpoint holds ", join(dropped, " and "),
       ", which the program does not track, so later checkpoints would lose that state. Track it ",
       "before on_train_begin. To go on without it, name it in the setting skip");
}

std::string why_unfit(const Entry& entry, const Needs& needs) {
  if (entry.problem) return entry.problem->what();
  if (!entry.is_healthy()) return cat("it is unhealthy: ", entry.manifest.unhealthy);
  if (entry.is_shed()) return "it has shed its training state";
  return entry.manifest.partial ? lacking(entry.manifest, needs) : "";
}

bool goes_behind(const History& history, const Manifest& save) {
  const auto* last = newest(history);
  return last != nullptr && last->manifest.generation >= save.generation &&
         last->step() > save.step;
}

void require_no_worse(const History& history, const Manifest& save) {
  const auto* holder = find_named(history, save.folder);
  if (holder == nullptr || !holder->is_healthy()) return;
  if (!save.unhealthy.empty()) {
    fail(ErrorCode::unhealthy, holder->path, " is healthy, and was not replaced: step ", save.step,
         " has ", save.unhealthy);
  }
  if (save.partial && !holder->manifest.partial) {
    fail(ErrorCode::already_exists, holder->path, " is complete, and a save that leaves something ",
         "out does not replace it; give the save a tag or a folder of its own");
  }
}

PublishMode decide_publish_mode(const History& history, const Manifest& save, OnExisting rule,
                                std::string_view uncommitted_id) {
  const auto* holder = find_named(history, save.folder);
  if (holder == nullptr) {
    if (rule == OnExisting::refuse && goes_behind(history, save)) {
      fail(ErrorCode::behind, "step ", save.step, " lies behind ", history.back().path,
           "; resume from that, roll back, use another dir, or set on_existing=replace");
    }
    return PublishMode::add;
  }
  // A disk that fails a commit may also fail its undoing. The next try must not be refused for it.
  if (!uncommitted_id.empty() && holder->manifest.id == uncommitted_id)
    return PublishMode::supersede;
  if (rule == OnExisting::replace || is_saved_again(holder->manifest, save)) {
    require_no_worse(history, save);
    return PublishMode::replace;
  }
  const bool gives_way = (holder->manifest.partial && !save.partial) ||
                         (holder->manifest.is_automatic && !save.is_automatic);
  if (gives_way && holder->step() == save.step) return PublishMode::supersede;
  if (rule == OnExisting::skip) return PublishMode::skip;
  fail(ErrorCode::already_exists, holder->path,
       " already holds a checkpoint; set on_existing to skip or replace, or use another name");
}

}  // namespace stepkeep
