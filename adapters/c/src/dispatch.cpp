#include "stepkeep/dispatch.hpp"

#include <vector>

#include "boundary.hpp"

using namespace stepkeep;
using namespace stepkeep::c;

namespace {

/// One member of a binding's list, which is reached through the binding's `make_call`.
struct ForeignMember {
  stepkeep_error* (*make_call)(void* user, stepkeep_call* call);
  void* user;
  size_t index;

  HookAnswer operator()(int32_t action, bool failed = false, bool stopped = false) const {
    stepkeep_call call{sizeof call, index, action, failed, stopped, false, false, 0};
    throw_if_error(make_call(user, &call));
    return {.stop = call.stop, .step = call.step, .has_resumed = call.has_resumed};
  }
};

ListMember list_member(ForeignMember call, int32_t flags) {
  ListMember member{.hook = [call] { return call(STEPKEEP_ACTION_HOOK); },
                    .has_state = (flags & STEPKEEP_MEMBER_HAS_STATE) != 0};
  if ((flags & STEPKEEP_MEMBER_IS_CHECKPOINTER) == 0) return member;
  member.hold_saves = [call] { call(STEPKEEP_ACTION_HOLD_SAVES); };
  member.release_saves = [call](bool failed, bool stopped) {
    return Control{call(STEPKEEP_ACTION_RELEASE_SAVES, failed, stopped).stop};
  };
  return member;
}

}  // namespace

stepkeep_error* stepkeep_dispatch(int32_t phase, const int32_t* members, size_t count,
                                  stepkeep_error* (*make_call)(void* user, stepkeep_call* call),
                                  void* user, bool* stop, int64_t* start_from) {
  return guarded([&] {
    required(make_call, "make_call");
    std::vector<ListMember> list(count);
    for (size_t i = 0; i < count; ++i)
      list[i] = list_member({make_call, user, i}, required(members, "members")[i]);
    Control control;
    std::optional<size_t> chosen;
    switch (phase) {
      case STEPKEEP_PHASE_BEGIN:
        chosen = dispatch_begin(list);
        break;
      case STEPKEEP_PHASE_TRAINING:
        control = dispatch_in_training(list);
        break;
      case STEPKEEP_PHASE_END:
        dispatch_end(list);
        break;
      default:
        refuse("phase", "it is unknown");
    }
    if (stop != nullptr) *stop = control.stop;
    if (start_from != nullptr) *start_from = chosen ? static_cast<int64_t>(*chosen) : -1;
  });
}
