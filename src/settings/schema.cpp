// The one table of settings' keys, and the calls that fill a Settings through it.

#include <algorithm>
#include <array>
#include <boost/json/value_from.hpp>
#include <numeric>

#include "base/fail.hpp"
#include "format/json.hpp"
#include "format/limits.hpp"
#include "settings/validate.hpp"
#include "settings/values.hpp"
#include "stepkeep/settings.hpp"

namespace stepkeep {
namespace {

// The words for each enum's values, in its order.
using Words = std::vector<std::string_view>;
Words names_of(BestMode) { return {"min", "max"}; }
Words names_of(OnExisting) { return {"refuse", "skip", "replace"}; }
Words names_of(OnNan) { return {"flag", "refuse", "ignore", "stop"}; }
Words names_of(OnWorldChange) { return {"refuse", "reshard"}; }
Words names_of(ExportType) { return {"none", "bf16", "f16"}; }
Words names_of(Mode) { return {"async", "sync", "overlap"}; }
Words names_of(Verify) { return {"fast", "sha256"}; }
Words names_of(CommitMode) { return {"auto", "rename", "marker"}; }

struct Key {
  std::string_view name;
  void (*assign)(Settings&, const Json&);
  Json (*show)(const Settings&);
};

template <class Value>
Json as_json(const Value& value) {
  if constexpr (std::is_enum_v<Value>) {
    return Json(names_of(value)[static_cast<std::size_t>(value)]);
  } else if constexpr (requires { value.native(); }) {
    return Json(printable(value.native()));
  } else if constexpr (requires { value.has_value(); }) {
    return value ? as_json(*value) : Json();
  } else {
    return boost::json::value_from(value);
  }
}

template <auto Member>
Json show(const Settings& settings) {
  return as_json(settings.*Member);
}

template <auto Member, auto Parse>
constexpr Key required(std::string_view name) {
  return {name, [](Settings& settings, const Json& value) { settings.*Member = Parse(value); },
          show<Member>};
}

template <auto Member, auto Parse>
constexpr Key optional(std::string_view name) {
  const auto assign = [](Settings& settings, const Json& value) {
    settings.*Member = std::remove_reference_t<decltype(settings.*Member)>{};
    if (!values::is_unset(value)) settings.*Member = Parse(value);
  };
  return {name, assign, show<Member>};
}

template <auto Member, auto Parse>
constexpr Key list(std::string_view name) {
  const auto assign = [](Settings& settings, const Json& value) {
    (settings.*Member).clear();
    for (const auto& element : values::list(value)) (settings.*Member).push_back(Parse(element));
  };
  return {name, assign, show<Member>};
}

template <class Enum>
Enum one_of(const Json& value) {
  return static_cast<Enum>(values::choice(value, names_of(Enum{})));
}

/// Alone among the keys, it differs between being left out and being turned off. Null is the first,
/// as programs pass on options that nobody gave.
void assign_every_seconds(Settings& settings, const Json& value) {
  settings.every_seconds = values::is_unset(value) ? off : values::seconds(value);
  if (value.is_null() || value == "") settings.every_seconds.reset();
  if (values::is_auto(value)) settings.every_seconds = automatic_timer;
}

Json show_every_seconds(const Settings& settings) { return as_json(timer_seconds(settings)); }

using S = Settings;
constexpr auto keys = std::to_array<Key>({
    required<&S::dir, values::text>("dir"),
    optional<&S::every_steps, values::count>("every_steps"),
    optional<&S::every_epochs, values::count>("every_epochs"),
    {"every_seconds", assign_every_seconds, show_every_seconds},
    list<&S::at_steps, values::count>("at_steps"),
    optional<&S::total_steps, values::count>("total_steps"),
    required<&S::save_final, values::flag>("save_final"),
    list<&S::signals, values::text>("signals"),
    optional<&S::stop_after_seconds, values::seconds>("stop_after_seconds"),
    optional<&S::keep_last, values::count>("keep_last"),
    optional<&S::keep_best, values::count>("keep_best"),
    optional<&S::keep_every_steps, values::count>("keep_every_steps"),
    optional<&S::keep_every_seconds, values::seconds>("keep_every_seconds"),
    optional<&S::keep_full_last, values::count>("keep_full_last"),
    optional<&S::best_metric, values::text>("best_metric"),
    optional<&S::best_mode, one_of<BestMode>>("best_mode"),
    required<&S::on_existing, one_of<OnExisting>>("on_existing"),
    required<&S::on_nan, one_of<OnNan>>("on_nan"),
    required<&S::resume, values::text>("resume"),
    optional<&S::init_from, values::text>("init_from"),
    list<&S::accept_changes, values::text>("accept_changes"),
    list<&S::keep_live, values::text>("keep_live"),
    required<&S::on_world_change, one_of<OnWorldChange>>("on_world_change"),
    required<&S::verify, one_of<Verify>>("verify"),
    list<&S::skip, values::text>("skip"),
    required<&S::trainable_only, values::flag>("trainable_only"),
    required<&S::export_as, one_of<ExportType>>("export"),
    optional<&S::export_every_steps, values::count>("export_every_steps"),
    required<&S::name, values::text>("name"),
    optional<&S::pointer, values::text>("pointer"),
    required<&S::mode, one_of<Mode>>("mode"),
    optional<&S::max_staging_bytes, values::bytes>("max_staging_bytes"),
    required<&S::max_shard_bytes, values::bytes>("max_shard_bytes"),
    optional<&S::threads, values::count>("threads"),
    required<&S::commit, one_of<CommitMode>>("commit"),
    optional<&S::mirror, values::text>("mirror"),
    optional<&S::local_dir, values::text>("local_dir"),
    optional<&S::local_every_steps, values::count>("local_every_steps"),
    optional<&S::local_every_seconds, values::seconds>("local_every_seconds"),
    optional<&S::local_copies, values::count>("local_copies"),
    optional<&S::max_overhead, values::share>("max_overhead"),
    required<&S::spread_writes, values::flag>("spread_writes"),
    required<&S::timeout_seconds, values::seconds>("timeout_seconds"),
    required<&S::quiet, values::flag>("quiet"),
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

std::string_view nearest_key(std::string_view name) {
  const auto typed = lowercase(name.substr(0, limits::name_bytes));
  return std::ranges::min(keys, {},
                          [&](const Key& each) { return edit_distance(typed, each.name); })
      .name;
}

/// A key inside a value, as in "dir=run,keep_last=2", shows that another setting was meant.
void require_one_assignment(std::string_view assignment) {
  const auto parts = split(assignment, '=');
  for (std::size_t i = 1; i + 1 < parts.size(); ++i) {
    const auto separator = parts[i].find_last_of(",:&| \t\n");
    if (separator == std::string_view::npos) continue;
    const auto word = lowercase(parts[i].substr(separator + 1, limits::name_bytes));
    const auto key = nearest_key(word);
    if (edit_distance(word, key) > key.size() / 4) continue;
    fail(ErrorCode::invalid_setting, quote(assignment), " seems to set ", key, " too. Give each ",
         "setting by itself, with ';' between them in STEPKEEP_SET. If all of it is one value, ",
         "put that in quotes");
  }
}

void assign(Settings& settings, std::string_view name, const Json& value) {
  const auto* key = std::ranges::find(keys, name, &Key::name);
  if (key == keys.end()) {
    fail(ErrorCode::invalid_setting, "unknown setting ", quote(name), "; did you mean ",
         quote(nearest_key(name)), "?");
  }
  try {
    key->assign(settings, value);
  } catch (const std::invalid_argument& error) {
    const auto shown = value.is_string() ? std::string(value.get_string()) : dump_json(value);
    fail(ErrorCode::invalid_setting, name, " = ", quote(shown), ": ", error.what());
  }
}

}  // namespace

Json to_json(const Settings& settings) {
  boost::json::object all;
  for (const auto& key : keys) all[key.name] = key.show(settings);
  return all;
}

Json shared_settings(const Settings& settings) {
  auto shared = to_json(settings);
  for (const auto* own : {"dir", "stop_after_seconds", "max_staging_bytes", "threads", "quiet"}) {
    shared.get_object().erase(own);
  }
  shared.get_object()["local_dir"] = settings.local_dir.empty() ? "unset" : "set";
  return shared;
}

boost::json::object parse_assignment(std::string_view assignment) {
  const auto equals = assignment.find('=');
  if (equals == std::string_view::npos) {
    fail(ErrorCode::invalid_setting, "expected key=value, found ", quote(assignment));
  }
  const auto typed = trim(assignment.substr(equals + 1));
  const auto value = values::unquoted(typed);
  if (value == typed) require_one_assignment(assignment);
  return {{trim(assignment.substr(0, equals)), value}};
}

void Settings::set(std::string_view assignment) { merge(parse_assignment(assignment)); }

void Settings::merge(const Json& object) {
  if (!object.is_object()) {
    fail(ErrorCode::invalid_setting, "expected a JSON object of settings, found ",
         quote(dump_json(object)));
  }
  auto merged = *this;
  for (const auto& member : object.get_object()) assign(merged, member.key(), member.value());
  *this = std::move(merged);
}

}  // namespace stepkeep
