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
/// checkpoint, a run folder or a pointer file. The meanings are tried in that order.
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
  std::int64_t generation = 0;
  std::string tag;
  std::string created_at;  ///< ISO 8601, in UTC.
  std::uint64_t bytes = 0;
  Metrics metrics;
  std::vector<std::string> items;
  std::string unhealthy;  ///< Why it is unhealthy, or empty.
  std::string damage;     ///< What is wrong with its manifest, or empty. `verify` looks deeper.
  bool latest = false;
  bool best = false;
  bool set_aside = false;
};

/// The object that `stepkeep ls --json` prints for it.
Json to_json(const CheckpointInfo& info);

struct SaveOptions {
  std::string tag{};     ///< Names the folder, and exempts the checkpoint from retention.
  std::string folder{};  ///< Names the folder only.
  std::optional<std::vector<std::string>> skip{};  ///< In place of the setting.
  std::optional<bool> trainable_only{};            ///< In place of the setting.
  /// For state that other code has trained: its count of epochs, and its metrics.
  std::optional<std::int64_t> epoch{};
  std::map<std::string, double> metrics{};
};

struct RestoreOptions {
  std::optional<std::vector<std::string>> skip{};  ///< In place of the setting.
  std::optional<bool> trainable_only{};            ///< In place of the setting.
  /// As in LoadOptions, for the weights, and for the parameters that optimizers name.
  std::vector<std::pair<std::string, std::string>> rename{};
};

/// How to load weights that do not match the live ones exactly.
struct LoadOptions {
  std::string item = "model";  ///< The tracked item to fill.
  std::string from_item{};     ///< The checkpoint's item to read, if it has another name.
  /// Pairs of a saved name's prefix and what replaces it. The first that fits is used. Then
  /// comes the first pattern that fits the whole name, such as {"*.gamma", "*.weight"}.
  std::vector<std::pair<std::string, std::string>> rename{};
  /// Shell patterns, such as "head.*", for tensors to leave alone. They see the renamed names.
  std::vector<std::string> exclude{};
  bool convert = false;  ///< Converts between f16, bf16, f32 and f64 where the dtypes differ.
};

/// What a partial load left.
struct LoadReport {
  std::vector<std::string> missing;  ///< Live tensors that kept their values.
  std::vector<std::string> unused;   ///< Saved tensors that went nowhere.
};

struct ExportOptions {
  /// An item, or a sub-module such as "model.encoder". Empty means every item with parameters.
  std::string module{};
  /// In place of the `export` setting. `none` keeps each tensor's dtype.
  std::optional<ExportType> dtype{};
};

}  // namespace stepkeep
