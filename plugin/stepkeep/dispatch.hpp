#pragma once

// Which callback of a list is called when, and what its answer or failure means. `CallbackList`
// works through these functions, and so does the list of any other language.

#include <cstddef>
#include <functional>
#include <optional>
#include <span>

#include "stepkeep/callback.hpp"

namespace stepkeep {

/// The parts of a callback's `Control` or `Start` that its list goes by.
struct HookAnswer {
  bool stop = false;
  Step step = 0;
  bool has_resumed = false;  ///< Whether the `Start` has a path.
};

/// One callback of a list, bound to the hook that is being dispatched.
struct ListMember {
  std::function<HookAnswer()> hook;
  bool has_state = false;
  /// Set both for a Checkpointer, to its methods of these names.
  std::function<void()> hold_saves{};
  std::function<Control(bool failed, bool stopped)> release_saves{};
};

/// For `on_train_begin`. Members with state come first, so that their set-up cannot overwrite what
/// a resume loads. Ends at the first exception. Returns the index of the member whose `Start`
/// counts: the first that has resumed, or else the one at the highest step above 0.
std::optional<std::size_t> dispatch_begin(std::span<const ListMember> members);

/// For the hooks during training. Checkpointers hear of the hook first, so that the others find
/// them at the right step, and save last. Calls every member, and then throws the first exception.
Control dispatch_in_training(std::span<const ListMember> members);

/// For `on_train_end` and `on_failure`. Members with state come last, so that their clean-up
/// follows the last save. Calls every member, and then throws the first exception.
void dispatch_end(std::span<const ListMember> members);

}  // namespace stepkeep
