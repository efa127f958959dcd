#include "options.hpp"

#include <boost/json/value_to.hpp>

#include "boundary.hpp"

namespace stepkeep::c {
namespace {

using Names = std::vector<std::string>;

/// Hands out the members of an object, and refuses those that nobody took.
class Members {
 public:
  explicit Members(const char* json) {
    if (json == nullptr) return;
    auto value = json_argument(json, "options");
    if (!value.is_object()) refuse("options", "expected a JSON object");
    object_ = std::move(value.get_object());
  }

  template <class T, class Target>
  void take(const std::string& key, Target& target) {
    take_with(key, [&](const Json& value) { target = boost::json::value_to<T>(value); });
  }

  template <class Read>
  void take_with(const std::string& key, const Read& read) {
    known_ += (known_.empty() ? "" : ", ") + key;
    const auto* value = object_.if_contains(key);
    try {
      if (value != nullptr && !value->is_null()) read(*value);
    } catch (const std::exception&) {
      refuse("option '" + key + "'",
             dump_json(*value) + " does not have the form that stepkeep.h shows");
    }
    object_.erase(key);
  }

  void require_all_taken() const {
    if (object_.empty()) return;
    refuse("option '" + std::string(object_.begin()->key()) + "'", "expected one of " + known_);
  }

 private:
  boost::json::object object_;
  std::string known_;
};

void take_rename(Members& members, std::vector<std::pair<std::string, std::string>>& rename) {
  members.take_with("rename", [&](const Json& rules) {
    for (const auto& rule : rules.as_object())
      rename.emplace_back(rule.key(), rule.value().as_string());
  });
}

}  // namespace

SaveOptions save_options(const char* json) {
  SaveOptions options;
  Members members(json);
  members.take<std::string>("tag", options.tag);
  members.take<std::string>("folder", options.folder);
  members.take<Names>("skip", options.skip);
  members.take<bool>("trainable_only", options.trainable_only);
  members.take<std::int64_t>("epoch", options.epoch);
  members.take<std::map<std::string, double>>("metrics", options.metrics);
  members.require_all_taken();
  return options;
}

RestoreOptions restore_options(const char* json) {
  RestoreOptions options;
  Members members(json);
  members.take<Names>("skip", options.skip);
  members.take<bool>("trainable_only", options.trainable_only);
  take_rename(members, options.rename);
  members.require_all_taken();
  return options;
}

LoadOptions load_options(const char* json) {
  LoadOptions options;
  Members members(json);
  members.take<std::string>("item", options.item);
  members.take<std::string>("from_item", options.from_item);
  take_rename(members, options.rename);
  members.take<Names>("exclude", options.exclude);
  members.take<bool>("convert", options.convert);
  members.take<Json>("contract", options.contract);
  members.take<bool>("strict", options.strict);
  members.take<Json>("export_plan", options.export_plan);
  members.require_all_taken();
  return options;
}

ExportOptions export_options(const char* json) {
  ExportOptions options;
  Members members(json);
  members.take<std::string>("module", options.module);
  members.take_with("dtype", [&](const Json& dtype) {
    Settings settings;
    settings.merge(boost::json::object{{"export", dtype}});
    options.dtype = settings.export_as;
  });
  members.require_all_taken();
  return options;
}

ReadOptions read_options(const char* json) {
  ReadOptions options;
  Members members(json);
  members.take<Names>("names", options.names);
  members.take<std::int64_t>("rank", options.rank);
  members.take<bool>("with_value", options.with_value);
  members.require_all_taken();
  return options;
}

FollowOptions follow_options(const char* json) {
  FollowOptions options;
  Members members(json);
  members.take<Step>("after", options.after);
  members.take<double>("timeout_seconds", options.timeout_seconds);
  members.require_all_taken();
  return options;
}

}  // namespace stepkeep::c
