#include "run/rehearsal.hpp"

#include <unistd.h>

#include <algorithm>
#include <boost/json/value_from.hpp>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "format/json.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "io/disk.hpp"

namespace stepkeep {
namespace {

constexpr const char* plan_file = ".plan";

RehearsalPlan read_plan(const Path& notes) {
  const auto document = parse_json(Disk().read_text(notes / plan_file, limits::typed_bytes), "it");
  const JsonReader fields(document, plan_file);
  RehearsalPlan plan{.epoch_end_by = fields["epoch_end_by"].count(),
                     .furthest = fields["furthest"].count()};
  for (const auto& step : fields["saves"].elements()) plan.saves.push_back(step.count());
  if (plan.saves.empty()) fields["saves"].refuse("some steps");
  return plan;
}

}  // namespace

void RehearsalPlan::write_to(const Path& notes) const {
  Disk().write_file(notes / plan_file, dump_json({{"saves", boost::json::value_from(saves)},
                                                  {"epoch_end_by", epoch_end_by},
                                                  {"furthest", furthest}}));
}

Rehearsal::Rehearsal(const Path& own_dir) {
  const char* variable = std::getenv(rehearsal_variable);
  if (variable == nullptr || *variable == '\0') return;
  notes_ = variable;
  try {
    plan_ = read_plan(notes_);
  } catch (const Error& error) {
    fail(ErrorCode::invalid_setting, rehearsal_variable,
         " is for `stepkeep rehearse` to set: ", error.what());
  }
  last_step_ = std::ranges::max(plan_.saves);
  const auto dir = (std::filesystem::current_path() / own_dir / "").lexically_normal();
  identity_ = {{"process", ::getpid()}, {"dir", printable(dir.parent_path().native())}};
  write_note("made", identity_);
}

Settings Rehearsal::steer(Settings settings) const {
  if (!is_on()) return settings;
  settings.keep_last = limits::counter;
  settings.on_existing = OnExisting::skip;
  settings.every_seconds = off;
  settings.stop_after_seconds = settings.max_overhead = settings.local_every_seconds = std::nullopt;
  settings.local_every_steps = settings.local_copies = std::nullopt;
  settings.local_dir.clear();
  return settings;
}

void Rehearsal::write_note(std::string_view key, const Json& value) const {
  if (is_on())
    Disk().replace_file(notes_ / names::random_id(), dump_json(boost::json::object{{key, value}}));
}

bool Rehearsal::can_save_every_step(std::uint64_t bytes) const {
  constexpr Step most_saves = 200;
  constexpr std::uint64_t most_bytes = 1'000'000'000;
  const auto saves = std::max<Step>(plan_.furthest, 1);
  return saves <= most_saves && bytes <= most_bytes / saves;
}

bool Rehearsal::expects_epochs(const Settings& settings) const {
  return settings.every_epochs || Disk().exists(notes_ / ".has-epochs");
}

void Rehearsal::began(bool is_main) {
  if (!is_on() || std::exchange(has_begun_, true)) return;
  if (is_main) write_note("began", true);
}

void Rehearsal::loaded_weights() const { write_note("loaded_weights", identity_); }

void Rehearsal::restored(Step step, bool is_main) const {
  if (is_main) write_note("restored", step);
}

std::vector<Step> Rehearsal::first_epoch_ended(Step step, bool is_main) {
  if (is_main) write_note("epoch_ended", step);
  if (step >= plan_.epoch_end_by) return {};
  last_step_ = std::min(plan_.furthest, std::max(std::ranges::max(plan_.saves),
                                                 step + RehearsalPlan::steps_after_a_resume));
  return {step + 1, last_step_};
}

void Rehearsal::halt(Step step, bool is_main) const {
  constexpr std::chrono::minutes if_the_command_is_gone{1};
  std::fflush(nullptr);
  if (is_main) write_note("stopped", step);
  std::this_thread::sleep_for(if_the_command_is_gone);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace stepkeep
