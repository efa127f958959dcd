#pragma once

// Which checkpoints a run can resume from, and what may happen to a name that is taken.

#include <cstdint>
#include <string>
#include <vector>

#include "policy/history.hpp"

namespace stepkeep {

/// The part of the tracked state that a save writes or a restore must find.
struct Scope {
  std::vector<std::string> skip{};
  bool trainable_only = false;

  [[nodiscard]] bool covers(const std::string& name) const;
};

struct Needs {
  std::vector<std::string> items{};
  bool trainable_only = false;
  std::vector<std::string> writers{};  ///< Lacking only where a save has skipped them.
};

/// Why a resume has passed over each of some checkpoints, by path.
using Reasons = std::map<std::filesystem::path, std::string>;

/// The checkpoint that the live state came from.
struct Origin {
  Entry entry{};
  Needs needs{};
  Reasons passed_over{};
};

/// What of `needs` the checkpoint lacks, in words, or an empty string.
std::string lacking(const Manifest& manifest, const Needs& needs);

/// Throws Error{state_mismatch} unless `dropped` is empty. It has the labels of the items that the
/// run's checkpoint holds, and the program neither tracks nor skips.
void require_nothing_dropped(const std::vector<std::string>& dropped);

/// Why an automatic resume passes over `entry` without reading its tensors, or an empty string. A
/// complete save that lacks an item is no such case: it is the program that has changed.
std::string why_unfit(const Entry& entry, const Needs& needs);

/// What happens to the checkpoint, if any, that already has the name of a new one.
enum class PublishMode : std::uint8_t {
  add,
  skip,       ///< The checkpoint that has the name stands in for it.
  replace,    ///< The checkpoint that has the name is deleted once this one is committed.
  supersede,  ///< The name is held by a partial, automatic or failed save, which is set aside.
};

/// Throws Error{already_exists} or Error{behind} where `rule` forbids the save. `uncommitted_id` is
/// that of a save whose commit failed, or empty.
PublishMode decide_publish_mode(const History& history, const Manifest& save, OnExisting rule,
                                std::string_view uncommitted_id);

/// Throws unless the save is as fit to resume from as the checkpoint that it would replace. Its
/// health is known only once it is written.
void require_no_worse(const History& history, const Manifest& save);

/// Whether the save lies behind the newest checkpoint, so that it cannot continue that history.
bool goes_behind(const History& history, const Manifest& save);

}  // namespace stepkeep
