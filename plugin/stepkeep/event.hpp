#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "stepkeep/settings.hpp"

namespace stepkeep {

/// Something that the caller should be able to know.
struct Event {
  enum class Kind : std::uint8_t {
    started,    ///< A save began.
    committed,  ///< A checkpoint is on stable storage. Has `bytes` and `seconds`.
    skipped,    ///< A save was not made.
    failed,     ///< A save, or the tidying after it, failed. The error is also thrown.
    pruned,     ///< Retention deleted a checkpoint.
    fell_back,  ///< A restore passed over this checkpoint.
    set_aside,  ///< A checkpoint was moved to `path`, out of the run's way.
    restored,   ///< The live state now comes from this checkpoint.
    exported,   ///< An export is on stable storage. Has `bytes` and `seconds`.
    warning,
    uploaded,       ///< The mirror has this checkpoint. Has `bytes` and `seconds`.
    upload_failed,  ///< The mirror is behind, until a later upload succeeds. Nothing is thrown.
    downloaded,     ///< A checkpoint has come from the mirror. Has `bytes` and `seconds`.
    saved_locally,  ///< The nodes have a save in `local_dir`. Has `bytes` and `seconds`.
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

/// Called in order of events, inside a call to the Checkpointer and on that call's thread.
/// It must not call the Checkpointer, except for `request_save`.
using Listener = std::function<void(const Event&)>;

}  // namespace stepkeep
