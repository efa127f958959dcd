#pragma once

// A program's side of `stepkeep rehearse`, and what the two tell each other.
//
// Besides STEPKEEP_SET, the command sets STEPKEEP_REHEARSAL to "LAST-STEP:FOLDER". The program
// answers with notes: files in that folder, each a JSON object with one of these keys.
//
//   made            {"process": ID, "dir": the program's own setting}, for each Checkpointer
//   loaded_weights  the same, for one that has done so
//   began           once for each Checkpointer that trains or saves
//   restored        the step
//   stopped         the step, once it is durable
//   untracked       from Python: [{"what": words, "rank": N, "start": its first state's digest}]

#include <filesystem>
#include <optional>

#include "stepkeep/json.hpp"
#include "stepkeep/settings.hpp"

namespace stepkeep {

inline constexpr const char* rehearsal_variable = "STEPKEEP_REHEARSAL";

/// Outside a rehearsal it does nothing.
class Rehearsal {
 public:
  explicit Rehearsal(const std::filesystem::path& own_dir);

  [[nodiscard]] bool is_on() const { return last_step_.has_value(); }
  [[nodiscard]] bool wants_to_stop(Step step) const { return is_on() && step >= last_step_; }
  /// Whether saving a state of this size at every step is cheap. The first difference is then
  /// found at its very step.
  [[nodiscard]] bool can_save_every_step(std::uint64_t bytes) const;
  /// Throws Error{invalid_use} in a loop that goes on after it was told to stop.
  void require_not_over(Step step) const;

  void loaded_weights() const;
  // Only the main rank's write a note.
  void began(bool is_main);
  void restored(Step step, bool is_main) const;
  void stopped(Step step, bool is_main);

 private:
  void write_note(std::string_view key, const Json& value) const;

  std::optional<Step> last_step_;
  std::filesystem::path notes_;
  Json identity_;
  bool has_begun_ = false;
  std::optional<Step> stopped_at_;
};

}  // namespace stepkeep
