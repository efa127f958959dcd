#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "stepkeep/json.hpp"

namespace stepkeep {

/// The count of completed optimizer updates.
using Step = std::int64_t;

enum class BestMode : std::uint8_t { min, max };
enum class OnExisting : std::uint8_t { refuse, skip, replace };
enum class OnNan : std::uint8_t { flag, refuse, ignore, stop };
enum class OnWorldChange : std::uint8_t { refuse, reshard };
enum class ExportType : std::uint8_t { none, bf16, f16 };
enum class Mode : std::uint8_t { async, sync, overlap };
enum class CommitMode : std::uint8_t { automatic, rename, marker };
enum class Verify : std::uint8_t { fast, sha256 };

/// For `every_seconds`: no timed saves, also where no other trigger is named.
inline constexpr double off = std::numeric_limits<double>::infinity();

/// Everything that steers a Checkpointer. docs/reference/settings.md explains each key.
struct Settings {
  std::filesystem::path dir{};  ///< A folder, or "s3://bucket/prefix".

  // When to save: whenever any of these says so. If none is set, every 15 minutes.
  std::optional<Step> every_steps{};
  std::optional<std::int64_t> every_epochs{};
  std::optional<double> every_seconds{};
  std::vector<Step> at_steps{};
  std::optional<Step> total_steps{};
  bool save_final = true;

  // When to save and stop. Without `signals`, SIGTERM and Ctrl-C save, and then act as usual.
  std::vector<std::string> signals{};
  std::optional<double> stop_after_seconds{};

  // What to keep: the union of these, or everything if none is set.
  std::optional<std::int64_t> keep_last{};
  std::optional<std::int64_t> keep_best{};
  std::optional<Step> keep_every_steps{};
  std::string best_metric{};
  std::optional<BestMode> best_mode{};  ///< Needed unless the metric's name has "loss" in it.

  OnExisting on_existing = OnExisting::refuse;
  OnNan on_nan = OnNan::stop;

  // Where to start.
  std::string resume = "auto";
  std::filesystem::path init_from{};
  std::vector<std::string> accept_changes{};
  OnWorldChange on_world_change = OnWorldChange::refuse;

  // What to write.
  std::vector<std::string> skip{};
  bool trainable_only = false;
  ExportType export_as = ExportType::none;  ///< The key is `export`, which C++ reserves.
  std::string name = "step-{step:08d}";
  std::string pointer = "current.json";

  // How to write.
  Mode mode = Mode::async;
  std::optional<std::int64_t> max_staging_bytes{};
  std::int64_t max_shard_bytes = 2'000'000'000;
  std::optional<std::int64_t> threads{};
  CommitMode commit = CommitMode::automatic;
  std::string mirror{};  ///< "s3://bucket/prefix".
  bool spread_writes = true;
  double timeout_seconds = 600;
  bool quiet = false;

  /// Options for which a resume uses the program's value and not the saved one, such as
  /// "optimizer.lr" or "scheduler".
  std::vector<std::string> keep_live{};
  /// With `sha256`, saves also write SHA256SUMS, and restores check it.
  Verify verify = Verify::fast;

  // Local saves: to each node's own disk or memory, with a copy on another node.
  std::filesystem::path local_dir{};
  std::optional<Step> local_every_steps{};
  std::optional<double> local_every_seconds{};
  std::optional<std::int64_t> local_copies{};

  /// Save as often as possible while saving takes at most this share of the time, such as 0.02.
  std::optional<double> max_overhead{};
  /// Keep the first checkpoint of each period of this length. 3600 keeps one for each hour.
  std::optional<double> keep_every_seconds{};
  /// Checkpoints that are older than so many whole ones shed all but their weights and config.
  std::optional<std::int64_t> keep_full_last{};
  /// Export in the background at this interval, in the type `export_as`.
  std::optional<Step> export_every_steps{};

  // Each of these changes only the keys it is given, and throws Error{invalid_setting} for an
  // unknown key or a bad value. The Checkpointer checks the whole.

  /// Takes one `key=value`, as typed on a command line.
  void set(std::string_view assignment);
  /// Takes the members of a JSON object.
  void merge(const Json& object);
  /// Takes a JSON file, in which comments and trailing commas are allowed.
  void read(const std::filesystem::path& file);
};

/// Returns the keys of a settings file as a JSON object. Throws as `Settings::read` does.
Json read_settings(const std::filesystem::path& file);

/// The settings that a Checkpointer would use, as an object with every key: `settings`, overridden
/// by the environment variable STEPKEEP_SET, and checked. Throws Error{invalid_setting}.
Json effective_settings(Settings settings);

/// For a trainer's adapter, which fills in its trainer's defaults. Of `settings` as STEPKEEP_SET
/// overrides them, it gives {"has_trigger": whether they say when to save, "prunes": whether a rule
/// limits what is kept, "best_metric": the name or ""}. They need not be complete.
Json inspect_settings(Settings settings);

}  // namespace stepkeep
