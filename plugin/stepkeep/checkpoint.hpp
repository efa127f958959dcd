#pragma once

// The arguments and results of the Checkpointer's explicit calls.

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "stepkeep/callback.hpp"
#include "stepkeep/tensor.hpp"

namespace stepkeep {

/// Names a checkpoint: "latest", "best", a step, a tag or folder name in the run, or the path of a
/// checkpoint, a run folder or a pointer file. The meanings are tried in that order, so write
/// "./best" for a folder of that name.
struct Which {
  Which(std::integral auto step) : text(std::to_string(step)) {}
  Which(const char* name) : text(name) {}
  Which(std::string name) : text(std::move(name)) {}
  Which(const std::filesystem::path& path) : text(path.string()) {}

  std::string text;
};

/// One checkpoint, as its manifest describes it.
struct CheckpointInfo {
  std::filesystem::path path;
  Step step = -1;  ///< -1 if the manifest is damaged.
  /// Rises when the run is rolled back or started over. Checkpoints are ordered by generation, and
  /// then by step.
  std::int64_t generation = 0;
  std::string tag;
  std::string created_at;  ///< ISO 8601, in UTC.
  std::uint64_t bytes = 0;
  Metrics metrics;
  std::vector<std::string> items;
  /// Where it holds NaN or infinity. Empty if it is healthy.
  std::string unhealthy;
  /// What is wrong with its manifest, or empty. `Checkpointer::verify` checks the other files too.
  std::string damage;
  /// Whether it is the run's newest healthy checkpoint.
  bool latest = false;
  /// Whether it is the best by `best_metric`.
  bool best = false;
  /// Whether a rollback or a fallback has taken it out of the run.
  bool set_aside = false;
  /// Whether it has shed its training state, so that it serves only for its weights.
  bool shed = false;
};

/// The object that `stepkeep ls --json` prints for it.
Json to_json(const CheckpointInfo& info);

struct SaveOptions {
  /// A name for the checkpoint and its folder. Retention never deletes a tagged checkpoint.
  std::string tag{};
  /// A name for the folder, without that protection.
  std::string folder{};
  /// The items to leave out of this save. Unset means the setting `skip`.
  std::optional<std::vector<std::string>> skip{};
  /// Whether to leave out frozen parameters. Unset means the setting `trainable_only`.
  std::optional<bool> trainable_only{};
  /// The count of completed epochs to record, as when you convert another tool's checkpoint. Unset
  /// means the run's own count.
  std::optional<std::int64_t> epoch{};
  /// Metrics to record, besides those that `on_evaluation` has given for the step.
  std::map<std::string, double> metrics{};
};

struct RestoreOptions {
  /// The items to leave as they are. Unset means the setting `skip`.
  std::optional<std::vector<std::string>> skip{};
  /// Whether to accept a checkpoint without its frozen parameters. Unset means the setting.
  std::optional<bool> trainable_only{};
  /// As in LoadOptions. It also applies to the parameter names in an optimizer's state.
  std::vector<std::pair<std::string, std::string>> rename{};
};

/// How to load weights that do not match the model exactly. Any other difference is an error.
struct LoadOptions {
  /// The tracked item to load into.
  std::string item = "model";
  /// The checkpoint's item to read, such as "average". Empty means the same name as `item`.
  std::string from_item{};
  /// Rules that turn saved names into the model's. A rule without `*` replaces a prefix, as
  /// {"module.", ""} does. One with `*` is a pattern for the whole name, such as {"*.gamma",
  /// "*.weight"}. Each name gets the first prefix that matches, and then the first pattern that
  /// matches. A rule that matches nothing gives a warning.
  std::vector<std::pair<std::string, std::string>> rename{};
  /// Shell patterns for tensors not to load, such as "head.*". They must match the whole name,
  /// after `rename`. A pattern that matches nothing gives a warning.
  std::vector<std::string> exclude{};
  bool convert = false;  ///< Converts between f16, bf16, f32 and f64 where the dtypes differ.
  /// The `Stateful::contract` that the weights were trained under, if their file records none. An
  /// adapter with other settings than the item's is refused.
  Json contract{};
  /// With false, names that only one side has are skipped and reported. A different shape is still
  /// an error, so `exclude` that tensor. So is having no name in common.
  bool strict = true;
  /// How the model's library lays out its files, as in the format's `export.plan.json`. Weights
  /// from a plain file get their names and shapes back by it, unless `rename` has rules.
  Json export_plan{};
};

/// What `load_weights` did not load.
struct LoadReport {
  std::vector<std::string> missing;  ///< Live tensors that kept their values.
  std::vector<std::string> unused;   ///< Saved tensors that were not used.
};

struct ExportOptions {
  /// An item, or a sub-module such as "model.encoder", whose prefix is then dropped from the names.
  /// Empty means every item with parameters.
  std::string module{};
  /// The type to round floats to. `none` keeps each tensor's dtype. Unset means the setting
  /// `export`.
  std::optional<ExportType> dtype{};
};

}  // namespace stepkeep
