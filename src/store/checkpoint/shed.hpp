#pragma once

// Takes the training state out of a published checkpoint, where it lies.
//
// Several files must change at once. So their new contents go into a note first, which a reader
// goes by for as long as the files disagree.

#include <functional>
#include <optional>

#include "format/shedding_note.hpp"
#include "io/disk.hpp"
#include "policy/history.hpp"

namespace stepkeep {

struct Shedding {
  Entry entry;
  std::vector<std::string> items;  ///< Those that go.
  std::uint64_t bytes = 0;         ///< Of their files.
  SheddingNote note{};
};

/// Empty if the checkpoint has no weights to keep, or nothing else. Throws damage.
std::optional<Shedding> plan_shedding(Disk disk, const Entry& entry);

/// `fence` comes before each change. After a crash at any point, the checkpoint is whole or shed.
void shed(Disk disk, const Shedding& plan, const std::function<void()>& fence);

/// Ends what a crash has left of shedding in the folder, if anything. One that is still whole stays
/// so, as it may be needed by now. Its note then stays too, unless `is_only_writer`: a request of
/// an earlier job may yet change the manifest.
void settle_shedding(
    Disk disk, const Path& folder, bool is_only_writer, const std::function<void()>& fence = [] {});

}  // namespace stepkeep
