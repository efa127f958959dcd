// The one table of settings' keys, and the calls that fill a Settings through it.

#include <algorithm>
#include <array>
#include <numeric>

#include "fail.hpp"
#include "format/json.hpp"
#include "format/limits.hpp"
#include "settings/values.hpp"
#include "stepkeep/settings.hpp"
#include "store/disk.hpp"

namespace stepkeep {
namespace {

template <auto Member, auto Parse>
void required(Settings& settings, const Json& value) {
  settings.*Member = Parse(value);
}

template <auto Member, auto Parse>
void optional(Settings& settings, const Json& value) {
  settings.*Member = std::remove_reference_t<decltype(settings.*Member)>{};
  if (!values::is_unset(value)) settings.*Member = Parse(value);
}

template <auto Member, auto Parse>
void list(Settings& settings, const Json& value) {
  (settings.*Member).clear();
  for (const auto& element : values::list(value)) (settings.*Member).push_back(Parse(element));
}

template <class Enum, const auto& Names>
Enum one_of(const Json& value) {
  return static_cast<Enum>(values::choice(value, Names));
}

// In the order of their enums.
constexpr auto best_modes = std::to_array<std::string_view>({"min", "max"});
constexpr auto existing_rules = std::to_array<std::string_view>({"refuse", "skip", "replace"});
constexpr auto nan_rules = std::to_array<std::string_view>({"flag", "refuse", "ignore"});
constexpr auto export_types = std::to_array<std::string_view>({"none", "bf16", "f16"});
constexpr auto modes = std::to_array<std::string_view>({"async", "sync", "overlap"});
constexpr auto commit_modes = std::to_array<std::string_view>({"auto", "rename", "marker"});

struct Key {
  std::string_view name;
  void (*assign)(Settings&, const Json&);
};

using S = Settings;
constexpr auto keys = std::to_array<Key>({
    {"dir", required<&S::dir, values::text>},
    {"every_steps", optional<&S::every_steps, values::count>},
    {"every_epochs", optional<&S::every_epochs, values::count>},
    {"every_seconds", optional<&S::every_seconds, values::seconds>},
    {"at_steps", list<&S::at_steps, values::count>},
    {"total_steps", optional<&S::total_steps, values::count>},
    {"save_final", required<&S::save_final, values::flag>},
    {"signals", list<&S::signals, values::text>},
    {"stop_after_seconds", optional<&S::stop_after_seconds, values::seconds>},
    {"keep_last", optional<&S::keep_last, values::count>},
    {"keep_best", optional<&S::keep_best, values::count>},
    {"keep_every_steps", optional<&S::keep_every_steps, values::count>},
    {"best_metric", optional<&S::best_metric, values::text>},
    {"best_mode", required<&S::best_mode, one_of<BestMode, best_modes>>},
    {"on_existing", required<&S::on_existing, one_of<OnExisting, existing_rules>>},
    {"on_nan", required<&S::on_nan, one_of<OnNan, nan_rules>>},
    {"resume", required<&S::resume, values::text>},
    {"init_from", optional<&S::init_from, values::text>},
    {"accept_changes", list<&S::accept_changes, values::text>},
    {"skip", list<&S::skip, values::text>},
    {"trainable_only", required<&S::trainable_only, values::flag>},
    {"export", required<&S::export_as, one_of<ExportType, export_types>>},
    {"name", required<&S::name, values::text>},
    {"pointer", optional<&S::pointer, values::text>},
    {"mode", required<&S::mode, one_of<Mode, modes>>},
    {"max_staging_bytes", optional<&S::max_staging_bytes, values::bytes>},
    {"max_shard_bytes", required<&S::max_shard_bytes, values::bytes>},
    {"threads", optional<&S::threads, values::count>},
    {"commit", required<&S::commit, one_of<CommitMode, commit_modes>>},
    {"quiet", required<&S::quiet, values::flag>},
});

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    auto diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const auto replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

void assign(Settings& settings, std::string_view name, const Json& value) {
  const auto* key = std::ranges::find(keys, name, &Key::name);
  if (key == keys.end()) {
    const auto typed = lowercase(name.substr(0, limits::name_bytes));
    const auto nearest = std::ranges::min(
        keys, {}, [&](const Key& each) { return edit_distance(typed, each.name); });
    fail(ErrorCode::invalid_setting, "unknown setting ", quote(name), "; did you mean ",
         quote(nearest.name), "?");
  }
  try {
    key->assign(settings, value);
  } catch (const std::invalid_argument& error) {
    const auto shown = value.is_string() ? std::string(value.get_string()) : dump_json(value);
    fail(ErrorCode::invalid_setting, name, " = ", quote(shown), ": ", error.what());
  }
}

}  // namespace

void Settings::set(std::string_view assignment) {
  const auto equals = assignment.find('=');
  if (equals == std::string_view::npos) {
    fail(ErrorCode::invalid_setting, "expected key=value, found ", quote(assignment));
  }
  merge(boost::json::object{{trim(assignment.substr(0, equals)), assignment.substr(equals + 1)}});
}

void Settings::merge(const Json& object) {
  if (!object.is_object()) {
    fail(ErrorCode::invalid_setting, "expected a JSON object of settings, found ",
         quote(dump_json(object)));
  }
  auto merged = *this;
  for (const auto& member : object.get_object()) assign(merged, member.key(), member.value());
  *this = std::move(merged);
}

void Settings::read(const std::filesystem::path& file) {
  Json object;
  try {
    object = parse_typed_json(Disk().read_text(file, limits::typed_bytes), file.native());
  } catch (const Error& error) {
    throw Error(ErrorCode::invalid_setting, error.what(), error.cause());
  }
  with_context(file.native(), ErrorCode::invalid_setting, [&] { merge(object); });
}

}  // namespace stepkeep
