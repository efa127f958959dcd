#pragma once

#include "base/reporter.hpp"
#include "ranks/coordinator.hpp"
#include "store/repository.hpp"

namespace stepkeep {

/// Reads the checkpoint at the path of `proposed`. Throws Error{ranks_disagree} unless this rank
/// sees one with that id there.
Entry read_proposed(Disk disk, const Entry& proposed);
/// Checks the same. If all is well, it reads only the start of the manifest.
void require_proposed(Disk disk, const Entry& proposed);

/// Picks the checkpoint to load, and decides when to fall back to an older one.
class Chooser {
 public:
  /// On the main rank, before anything is downloaded or read. Throws if the checkpoint does not do.
  using CheckManifest = std::function<void(const Entry&)>;

  Chooser(const Settings& settings, Repository& repository, Coordinator& ranks, Reporter& reporter,
          const Interrupt& interrupt)
      : settings_(settings),
        repository_(repository),
        ranks_(ranks),
        reporter_(reporter),
        interrupt_(interrupt) {}

  /// The main rank proposes each of its `lookup`'s candidates in turn, until `read` has succeeded
  /// on all ranks. Returns that one, with what `read` has given on this rank.
  ///
  /// Damage, bad health and partial saves are reasons to fall back. Anything else, such as another
  /// contract or an error that may pass, is thrown. Nothing on disk changes, apart from what is
  /// downloaded. Only the main rank's result says what was passed over.
  template <class Read>
  auto choose(const Lookup& lookup, const Needs& needs, const CheckManifest& check,
              const Read& read) {
    std::optional<std::invoke_result_t<Read, const Entry&>> contents;
    auto origin = first_readable(lookup, needs, check, [&](Entry& entry) {
      contents.reset();  // It may hold a download of the candidate before.
      ranks_.on_all({"the verification of a checkpoint"}, [&] {
        if (!ranks_.is_main()) entry = read_proposed(repository_.disk(), entry);
        contents.emplace(read(entry));
      });
    });
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): `first_readable` has read, or thrown.
    return std::pair(std::move(origin), std::move(*contents));
  }

  /// As `choose`, but `read` is collective, and no rank reads the manifest for it. Except on the
  /// main rank, it gets an entry with only a path, a name and an id, and leaves the one to return.
  Origin first_readable(const Lookup& lookup, const Needs& needs, const CheckManifest& check,
                        const std::function<void(Entry&)>& read);

 private:
  const Settings& settings_;
  Repository& repository_;
  Coordinator& ranks_;
  Reporter& reporter_;
  const Interrupt& interrupt_;
};

inline constexpr std::string_view way_around_lacking =
    "To go on without an item, name it in skip: as an option of restore for one resume, or as "
    "a setting for later saves too. To go on without frozen parameters, set trainable_only";

}  // namespace stepkeep
