#pragma once

// A program's side of `stepkeep rehearse`, and what the two tell each other.
//
// Besides STEPKEEP_SET, the command sets STEPKEEP_REHEARSAL to a folder that holds a
// `RehearsalPlan`. The program answers with notes: files in that folder, each a JSON object with
// one of these keys.
//
//   made            {"process": ID, "dir": the program's own setting}, for each Checkpointer
//   loaded_weights  the same, for one that has done so
//   began           once for each Checkpointer that trains or saves
//   restored        the step
//   epoch_ended     the first epoch's last step
//   stopped         the step, once it is durable
//   untracked       from Python: [{"what": words, "rank": N, "start": its first state's digest}]
//
// Python also makes the file `.has-epochs` there, if it tracks a loader.

#include <filesystem>
#include <optional>
#include <vector>

#include "stepkeep/json.hpp"
#include "stepkeep/settings.hpp"

namespace stepkeep {

inline constexpr const char* rehearsal_variable = "STEPKEEP_REHEARSAL";

struct RehearsalPlan {
  static constexpr Step steps_after_a_resume = 4;

  /// To save, where the program does not. It is stopped at the last of them.
  std::vector<Step> saves{};
  /// If not 0, the first epoch's end is wanted too. A program with epochs trains up to this step to
  /// find it, and then `steps_after_a_resume` further.
  Step epoch_end_by = 0;
  /// No run of this rehearsal goes further.
  Step furthest = 0;

  void write_to(const std::filesystem::path& notes) const;
};

/// Outside a rehearsal it does nothing.
class Rehearsal {
 public:
  explicit Rehearsal(const std::filesystem::path& own_dir);

  [[nodiscard]] bool is_on() const { return !notes_.empty(); }
  /// `settings`, with nothing pruned and nothing left to the clock. This is not done through
  /// STEPKEEP_SET, as the trainers' adapters would then choose other saves than in a real run.
  [[nodiscard]] Settings steer(Settings settings) const;
  [[nodiscard]] const std::vector<Step>& steps_to_save() const { return plan_.saves; }
  [[nodiscard]] bool wants_to_stop(Step step) const { return is_on() && step >= last_step_; }
  /// Whether saving a state of this size at every step is cheap. The first difference is then
  /// found at its very step.
  [[nodiscard]] bool can_save_every_step(std::uint64_t bytes) const;
  [[nodiscard]] bool has_begun() const { return has_begun_; }
  /// Whether anything shows that the program will report epochs.
  [[nodiscard]] bool expects_epochs(const Settings& settings) const;
  void look_for_an_epoch_end() { last_step_ = std::max(last_step_, plan_.epoch_end_by); }

  void loaded_weights() const;
  // Only the main rank's write a note.
  void began(bool is_main);
  void restored(Step step, bool is_main) const;
  /// Returns further steps to save.
  std::vector<Step> first_epoch_ended(Step step, bool is_main);
  /// Waits for the command to kill the process. If it returned, or exited, the program or its
  /// launcher would go on to publish a half-trained model.
  [[noreturn]] void halt(Step step, bool is_main) const;

 private:
  void write_note(std::string_view key, const Json& value) const;

  std::filesystem::path notes_;
  RehearsalPlan plan_;
  Step last_step_ = 0;
  Json identity_;
  bool has_begun_ = false;
};

}  // namespace stepkeep
