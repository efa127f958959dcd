#pragma once

// manifest.json. docs/reference/format.md describes each field.

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "format/json.hpp"
#include "format/lineage.hpp"
#include "stepkeep/callback.hpp"
#include "stepkeep/settings.hpp"
#include "stepkeep/stateful.hpp"

namespace stepkeep {

inline constexpr std::int64_t format_version = 2;

/// The settings that say what to keep. The manifest records them for the `stepkeep` command.
struct Retention {
  std::optional<std::int64_t> keep_last{};
  std::optional<std::int64_t> keep_best{};
  std::optional<Step> keep_every_steps{};
  std::string best_metric{};
  BestMode best_mode = BestMode::min;
  std::optional<double> keep_every_seconds{};
  std::optional<std::int64_t> keep_full_last{};

  /// Whether any rule limits which checkpoints are kept.
  [[nodiscard]] bool prunes() const {
    return keep_last || keep_best || keep_every_steps || keep_every_seconds;
  }
};

/// What a run's saves to its home have cost so far. Each checkpoint carries the totals on, so they
/// outlast pruning and restarts.
struct SavingCost {
  std::int64_t saves = 0;  ///< 0 if nothing is recorded.
  std::uint64_t bytes = 0;
  double waited_seconds = 0;   ///< For which the main rank's training stood still.
  double durable_seconds = 0;  ///< From each save's start until its files were on stable storage.
};

/// The files of an item, or of as much of it as one rank has.
struct ItemPart {
  std::int64_t owner = 0;  ///< A rank or a position, as the item's sharing says.
  std::string tensors{};   ///< Its tensor file or index, or empty.
  std::string value{};     ///< Its JSON file, or empty.
  std::int64_t rank = 0;   ///< That wrote it, if the item has several parts.
  std::string without{};   ///< Of a variant: its list of the tensors that it lacks, or empty.
};

/// Ranks exchange these, so a new field also goes into the list in save/stages.cpp.
struct ItemRecord {
  std::vector<ItemPart> parts{};  ///< Several with one owner hold slices of the same tensors.
  Sharing sharing = Sharing::replicated;
  bool sliced = false;          ///< Some of its tensors are slices.
  bool weights = false;         ///< It is the model or has parameters, so an export takes it.
  bool optimizer = false;       ///< It has an optimizer's tensors.
  bool trainable_only = false;  ///< Frozen parameters were left out.
  /// Their fingerprints, by how a rank held them. Empty if none was recorded.
  std::map<std::string, std::string> frozen_weights{};
  Json contract{};
  Json identity{};
  Json options{};             ///< The `ItemOptions::values` that the run goes by.
  std::string slice_index{};  ///< Its file, or empty.
  /// Tensors whose bits read as NaN before any training, as 4-bit weights packed into floats do.
  std::set<std::string> nan_at_start{};
  bool is_optional = false;  ///< Not stored: such an item is left out if it has no file.
  /// What single ranks have in place of their owner's value and tensors.
  std::vector<ItemPart> variants{};

  [[nodiscard]] std::set<std::int64_t> owners() const;
};

/// Such as "the item 'model'".
std::string item_label(const std::string& name);
std::string_view to_string(Sharing sharing);

struct Manifest {
  std::int64_t version = format_version;
  std::string id{};
  std::string run_id{};
  std::int64_t generation = 0;
  Lineage lineage{};
  Step step = -1;
  std::int64_t epoch = 0;
  std::string folder{};  ///< The name it was published under.
  std::string tag{};
  std::string created_at{};
  std::int64_t world_size = 1;
  bool partial = false;                ///< It lacks something that the run which saved it needs.
  bool is_export = false;              ///< Weights alone, and no part of any run's history.
  bool is_automatic = false;           ///< No setting or call of the program asked for it.
  bool is_mid_epoch = false;           ///< The loop had not ended the epoch of this step.
  std::vector<std::string> skipped{};  ///< The names that this save was told to leave out.
  std::vector<std::string> shed{};     ///< The items that it has lost since, to `keep_full_last`.
  std::string unhealthy{};
  Json contract{};
  Json metadata{};
  Json progress{};
  Metrics metrics{};
  Retention retention{};
  std::string pointer{};
  std::string mirror{};  ///< A digest of the run's `mirror` setting, or empty.
  SavingCost cost{};     ///< With this save.
  std::map<std::string, ItemRecord> items{};
  std::map<std::string, std::uint64_t, std::less<>> files{};  ///< From path to size.

  [[nodiscard]] std::uint64_t bytes() const;
};

/// Those that exports and averages take.
std::vector<std::string> items_with_weights(const Manifest& manifest);

/// Each file that stepkeep wrote for an item, with its variant, or its part among several.
std::map<std::string, const ItemPart*> files_of_items(const Manifest& manifest);
/// The rest: tracked files, and those of writers.
std::vector<std::string> other_files(const Manifest& manifest);

/// What the field `format` holds.
std::string format_name();
/// Returns the version. Throws Error{malformed} or Error{newer_format}.
std::int64_t require_known_format(const JsonReader& field, std::string_view source);

std::string encode_manifest(const Manifest& manifest);

/// Whether `text` claims to be stepkeep's, in any version, however damaged the rest is.
bool looks_like_manifest(std::string_view text);

/// Throws Error{malformed} or Error{newer_format}.
Manifest parse_manifest(std::string_view text, std::string_view source);

/// Null if nothing is recorded.
Json encode_cost(const SavingCost& cost);

Json encode_metrics(const Metrics& metrics);
Metrics parse_metrics(const JsonReader& object);

/// A `created_at` in seconds since 1970. Empty if it is none.
std::optional<double> seconds_of(const std::string& timestamp);

}  // namespace stepkeep
