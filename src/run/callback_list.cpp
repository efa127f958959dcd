#include "stepkeep/callback.hpp"

#include <algorithm>
#include <utility>

#include "base/fail.hpp"
#include "restore/load.hpp"
#include "stepkeep/checkpointer.hpp"
#include "stepkeep/dispatch.hpp"
#include "weights/warm_start.hpp"

namespace stepkeep {
namespace {

/// A copy of `state` whose tensors have memory of their own.
State copy_of(State state) {
  for (auto& tensor : state.tensors) {
    const auto bytes = std::make_shared<std::vector<std::byte>>(tensor.bytes());
    tensor.read(0, *bytes);
    tensor = {.name = tensor.name,
              .dtype = tensor.dtype,
              .shape = tensor.shape,
              .data = bytes->data(),
              .owner = bytes};
  }
  return state;
}

Checkpointer* as_checkpointer(Callback* callback) { return dynamic_cast<Checkpointer*>(callback); }

/// Binds each of `members` to `hook`, which takes the member's index. Both must outlive the result.
template <class Members, class Hook>
std::vector<ListMember> bind_hook(const Members& members, const Hook& hook) {
  std::vector<ListMember> bound(members.size());
  for (std::size_t i = 0; i < members.size(); ++i) {
    bound[i].hook = [&hook, i] { return hook(i); };
    bound[i].has_state = members[i]->state.item != nullptr;
    if (auto* checkpoints = as_checkpointer(members[i]->callback)) {
      bound[i].hold_saves = [checkpoints] { checkpoints->hold_saves(); };
      bound[i].release_saves = [checkpoints](bool failed, bool stopped) {
        return checkpoints->release_saves(failed, stopped);
      };
    }
  }
  return bound;
}

}  // namespace

void CallbackList::add(Callback& callback) {
  members_.push_back(std::make_shared<Member>(Member{&callback, callback.checkpoint_state()}));
  try {
    connect();
  } catch (...) {
    members_.pop_back();
    throw;
  }
}

std::vector<std::shared_ptr<CallbackList::Member>> CallbackList::all_members() const {
  std::vector<std::shared_ptr<Member>> all;
  for (const auto& member : members_) {
    const auto* list = dynamic_cast<const CallbackList*>(member->callback);
    std::ranges::copy(list != nullptr ? list->all_members() : std::vector{member},
                      std::back_inserter(all));
  }
  return all;
}

/// Has each Checkpointer track the others' state, and tell them of its restores and commits.
void CallbackList::connect() {
  const auto members = all_members();
  for (const auto& candidate : members) {
    auto* checkpoints = as_checkpointer(candidate->callback);
    if (checkpoints == nullptr) continue;
    for (const auto& member : members) {
      if (member == candidate || std::ranges::count(member->connected, checkpoints) > 0) continue;
      if (member->state.item) checkpoints->track(member->state.name, member->state.item);
      checkpoints->add_listener([checkpoints, weak = std::weak_ptr(member)](const Event& event) {
        const auto alive = weak.lock();
        if (!alive) return;
        if (event.kind == Event::Kind::committed) alive->callback->on_commit(event);
        if (event.kind == Event::Kind::restored) {
          alive->is_restored = true;
          alive->callback->on_restore(checkpoints->last_restore());
        }
      });
      member->connected.push_back(checkpoints);
    }
  }
}

template <class Hook>
Control CallbackList::dispatch(const Hook& hook) {
  const auto members = all_members();
  const auto call = [&](std::size_t i) { return HookAnswer{hook(*members[i]->callback).stop}; };
  return dispatch_in_training(bind_hook(members, call));
}

void CallbackList::end_with(void (Callback::*hook)()) {
  const auto members = all_members();
  const auto call = [&](std::size_t i) {
    members[i]->is_restored = false;
    (members[i]->callback->*hook)();
    return HookAnswer{};
  };
  dispatch_end(bind_hook(members, call));
}

Start CallbackList::on_train_begin() {
  connect();  // A nested list may have grown.
  const auto members = all_members();
  std::vector<Start> starts(members.size());
  const auto call = [&](std::size_t i) {
    const auto& [name, item] = members[i]->state;
    Load restored;
    if (item && members[i]->is_restored)
      restored.add(name, *item, copy_of(item->capture()), allowances_for({}, false), name);
    starts[i] = members[i]->callback->on_train_begin();
    StagingBuffer buffer;
    restored.apply(1, buffer);
    return HookAnswer{.step = starts[i].step, .has_resumed = !starts[i].path.empty()};
  };
  const auto chosen = dispatch_begin(bind_hook(members, call));
  for (const auto& member : members) member->is_restored = false;
  return chosen ? starts[*chosen] : Start{};
}

void CallbackList::on_before_optimizer_step() {
  dispatch([](Callback& each) { return each.on_before_optimizer_step(), Control{}; });
}

Control CallbackList::on_step_end(Step step) {
  return dispatch([&](Callback& each) { return each.on_step_end(step); });
}

Control CallbackList::on_evaluation(Step step, const Metrics& metrics) {
  return dispatch([&](Callback& each) { return each.on_evaluation(step, metrics); });
}

Control CallbackList::on_epoch_end() {
  return dispatch([](Callback& each) { return each.on_epoch_end(); });
}

Control CallbackList::poll() {
  return dispatch([](Callback& each) { return each.poll(); });
}

void CallbackList::on_train_end() { end_with(&Callback::on_train_end); }

void CallbackList::on_failure() noexcept {
  best_effort([&] { end_with(&Callback::on_failure); });
}

}  // namespace stepkeep
