#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "stepkeep/callback.hpp"
#include "stepkeep/settings.hpp"

namespace stepkeep {

/// Notices a `best_metric` that does not come, such as a misspelt one. Other metrics may well come
/// first, so it waits until the lack begins to cost checkpoints.
class MetricWatch {
 public:
  explicit MetricWatch(const Settings& settings)
      : awaited_(settings.best_metric), harmless_saves_(settings.keep_last.value_or(1)) {}

  void note(const Metrics& metrics) {
    if (metrics.contains(awaited_)) awaited_.clear();
    if (awaited_.empty()) return;
    for (const auto& [name, value] : metrics) reported_.insert(quote(name));
  }

  /// Counts a save. Returns whether other metrics have come, and retention can now drop one of
  /// those counted.
  bool count_save() { return --harmless_saves_ < 0 && !reported_.empty(); }

  /// Empty if the metric has come, or the warning has been taken.
  std::string take_warning() {
    if (awaited_.empty()) return "";
    const std::vector<std::string> names(reported_.begin(), reported_.end());
    auto warning =
        cat("best_metric ", quote(awaited_), " has not been reported, and no new checkpoint ",
            "ranks until it is. Those that ranked before are kept. Reported so far: ",
            names.empty() ? "nothing" : join(names));
    awaited_.clear();
    return warning;
  }

 private:
  std::string awaited_;
  std::int64_t harmless_saves_;
  std::set<std::string> reported_;
};

}  // namespace stepkeep
