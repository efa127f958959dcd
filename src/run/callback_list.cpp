#include "stepkeep/callback.hpp"

#include <algorithm>
#include <exception>
#include <utility>

#include "restore/load.hpp"
#include "stepkeep/checkpointer.hpp"
#include "weights/warm_start.hpp"

namespace stepkeep {
namespace {

/// Lets every call run, and keeps the first failure for afterwards.
class FirstFailure {
 public:
  /// Returns whether `work` has succeeded.
  template <class Work>
  bool attempt(const Work& work) {
    try {
      work();
      return true;
    } catch (...) {
      if (!first_) first_ = std::current_exception();
      return false;
    }
  }

  void throw_first() const {
    if (first_) std::rethrow_exception(first_);
  }

 private:
  std::exception_ptr first_;
};

/// The same values, in memory of their own.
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

/// A Checkpointer hears of a hook first, so that the others find it at the right step, and acts on
/// it last.
template <class Hook>
Control CallbackList::dispatch(const Hook& hook) {
  std::vector<Checkpointer*> checkpointers;
  std::vector<Callback*> others;
  for (const auto& member : all_members()) {
    auto* checkpoints = as_checkpointer(member->callback);
    if (checkpoints != nullptr) checkpointers.push_back(checkpoints);
    if (checkpoints == nullptr) others.push_back(member->callback);
  }

  FirstFailure failures;
  for (auto* checkpoints : checkpointers) {
    failures.attempt([&] {
      checkpoints->hold_saves();
      hook(*checkpoints);
    });
  }
  bool failed = false;
  bool stopped = false;
  for (auto* callback : others)
    failed |= !failures.attempt([&] { stopped |= hook(*callback).stop; });
  Control answer{stopped};
  for (auto* checkpoints : checkpointers) {
    failures.attempt([&] { answer.stop |= checkpoints->release_saves(failed, stopped).stop; });
  }
  failures.throw_first();
  return answer;
}

Start CallbackList::on_train_begin() {
  connect();  // A nested list may have grown.
  auto members = all_members();
  std::ranges::stable_partition(members,
                                [](const auto& each) { return each->state.item != nullptr; });
  Start start;
  for (const auto& member : members) {
    const auto& [name, item] = member->state;
    Load restored;
    if (item && member->is_restored)
      restored.add(name, *item, copy_of(item->capture()), allowances_for({}, false), name);
    auto answer = member->callback->on_train_begin();
    StagingBuffer buffer;
    restored.apply(1, buffer);
    if (start.path.empty() && (!answer.path.empty() || answer.step > start.step)) {
      start = std::move(answer);
    }
  }
  for (const auto& member : members) member->is_restored = false;
  return start;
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

void CallbackList::on_train_end() {
  FirstFailure failures;
  auto members = all_members();
  std::ranges::stable_partition(members,
                                [](const auto& each) { return each->state.item == nullptr; });
  for (const auto& member : members) {
    member->is_restored = false;
    failures.attempt([&] { member->callback->on_train_end(); });
  }
  failures.throw_first();
}

void CallbackList::on_failure() noexcept {
  for (const auto& member : members_) member->callback->on_failure();
}

}  // namespace stepkeep
