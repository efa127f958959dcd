#include "run/rehearsal.hpp"

#include <unistd.h>

#include <cstdlib>

#include "format/names.hpp"
#include "io/disk.hpp"

namespace stepkeep {

Rehearsal::Rehearsal(const Path& own_dir) {
  const char* variable = std::getenv(rehearsal_variable);
  const std::string_view text = variable != nullptr ? variable : "";
  if (text.empty()) return;
  const auto colon = text.find(':');
  last_step_ = parse_digits(text.substr(0, colon));
  if (!last_step_ || colon == std::string_view::npos) {
    fail(ErrorCode::invalid_setting, rehearsal_variable, " is for `stepkeep rehearse` to set");
  }
  notes_ = text.substr(colon + 1);
  const auto dir = (std::filesystem::current_path() / own_dir / "").lexically_normal();
  identity_ = {{"process", ::getpid()}, {"dir", printable(dir.parent_path().native())}};
  write_note("made", identity_);
}

void Rehearsal::write_note(std::string_view key, const Json& value) const {
  if (is_on())
    Disk().replace_file(notes_ / names::random_id(), dump_json(boost::json::object{{key, value}}));
}

bool Rehearsal::can_save_every_step(std::uint64_t bytes) const {
  constexpr Step most_saves = 200;
  constexpr std::uint64_t most_bytes = 1'000'000'000;
  const auto saves = std::max<Step>(last_step_.value_or(0), 1);
  return saves <= most_saves && bytes <= most_bytes / saves;
}

void Rehearsal::require_not_over(Step step) const {
  if (!stopped_at_ || step <= *stopped_at_) return;
  fail(ErrorCode::invalid_use, "the rehearsal has ended with step ", *stopped_at_);
}

void Rehearsal::began(bool is_main) {
  if (!std::exchange(has_begun_, true) && is_main) write_note("began", true);
}

void Rehearsal::loaded_weights() const { write_note("loaded_weights", identity_); }

void Rehearsal::restored(Step step, bool is_main) const {
  if (is_main) write_note("restored", step);
}

void Rehearsal::stopped(Step step, bool is_main) {
  if (!std::exchange(stopped_at_, step) && is_main) write_note("stopped", step);
}

}  // namespace stepkeep
