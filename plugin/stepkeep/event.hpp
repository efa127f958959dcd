#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "stepkeep/settings.hpp"

namespace stepkeep {

/// Something that has happened, as a Listener gets it. Unless `quiet` is set, each event but
/// `started` and `saved_locally` is also printed to stderr.
struct Event {
  enum class Kind : std::uint8_t {
    started,        ///< A save began.
    committed,      ///< A checkpoint is on stable storage. Has `bytes` and `seconds`.
    skipped,        ///< A save or an export was not made. `message` says why.
    failed,         ///< A save, or the clean-up after it, failed. The error is also thrown.
    pruned,         ///< Retention deleted a checkpoint.
    fell_back,      ///< A restore could not use this checkpoint, and tries an older one.
    set_aside,      ///< A checkpoint was moved out of the run, to `path`.
    restored,       ///< The live state now comes from this checkpoint.
    exported,       ///< An export is on stable storage. Has `bytes` and `seconds`.
    warning,        ///< Something else needs attention. See `message`.
    uploaded,       ///< The mirror has this checkpoint. Has `bytes` and `seconds`.
    upload_failed,  ///< The mirror is behind, until a later upload succeeds or training ends.
    downloaded,     ///< A checkpoint has come from the mirror. Has `bytes` and `seconds`.
    saved_locally,  ///< A save to `local_dir` is complete. Has `bytes` and `seconds`.
    shed,           ///< A checkpoint has shed its training state, as `keep_full_last` asks.
  };

  Kind kind = Kind::warning;
  Step step = -1;  ///< -1 where the step is unknown.
  std::filesystem::path path{};
  std::string message{};  ///< The reason or the cause, where there is one.
  std::uint64_t bytes = 0;
  double seconds = 0;
};

/// The kind as it is spelled above.
std::string_view to_string(Event::Kind kind);
/// The line that the default listener prints. Safe for a terminal.
std::string to_string(const Event& event);

/// Called with each event in order, inside your next call to the Checkpointer and on that call's
/// thread, so it needs no locks. It must not call the Checkpointer, except for `request_save`.
using Listener = std::function<void(const Event&)>;

}  // namespace stepkeep
