#pragma once

#include <deque>
#include <set>

#include "weights/run_reader.hpp"

namespace stepkeep {

/// What a follower has yet to give, or to tell of. An entry with a `problem` has neither id nor
/// step, so only its name places it among the others.
class Backlog {
 public:
  struct Turn {
    Entry entry;
    CheckpointInfo info;
  };

  /// Leaves out what the run holds up to the step `after`, or without that all that it holds.
  Backlog(std::shared_ptr<RunReader> run, std::optional<Step> after);

  /// The oldest that is not done. One look at the whole run serves many calls, for as long as the
  /// tier's revision stays, and each checkpoint in its turn is as that look saw it.
  std::optional<Turn> next();
  void mark_done(const Entry& entry);
  /// Makes `next` look at the whole run again.
  void drop_last_look() { turns_.clear(); }
  /// After `next` has given nothing: whether the run has finished.
  [[nodiscard]] bool is_over() const { return is_over_; }

 private:
  [[nodiscard]] bool is_done(const Entry& entry) const;
  bool can_spare_a_look();
  void look();
  void queue_turns(const RunView& view);
  bool ends_with_lost(const std::string& id, const Catalog& catalog);

  std::shared_ptr<RunReader> run_;
  std::set<std::string> ids_;            ///< Of those that are done.
  std::set<std::string> damaged_;        ///< The names of those that have been told of.
  std::deque<Turn> turns_;               ///< As of the last look.
  std::optional<std::string> revision_;  ///< From before that look.
  bool is_over_ = false;
};

}  // namespace stepkeep
