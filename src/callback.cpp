#include "stepkeep/callback.hpp"

#include <exception>
#include <utility>

namespace stepkeep {
namespace {

template <class Hook>
void tell_all(const std::vector<Callback*>& callbacks, const Hook& hook) {
  std::exception_ptr first_failure;
  for (auto* callback : callbacks) {
    try {
      hook(*callback);
    } catch (...) {
      if (!first_failure) first_failure = std::current_exception();
    }
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

template <class Hook>
Control ask_all(const std::vector<Callback*>& callbacks, const Hook& hook) {
  Control answer;
  tell_all(callbacks, [&](Callback& each) { answer.stop |= hook(each).stop; });
  return answer;
}

}  // namespace

Start CallbackList::on_train_begin() {
  Start start;
  for (auto* callback : callbacks_) {
    auto answer = callback->on_train_begin();
    if (start.path.empty() && (!answer.path.empty() || answer.step > start.step)) {
      start = std::move(answer);
    }
  }
  return start;
}

void CallbackList::on_before_optimizer_step() {
  tell_all(callbacks_, [](Callback& each) { each.on_before_optimizer_step(); });
}

Control CallbackList::on_step_end(Step step) {
  return ask_all(callbacks_, [&](Callback& each) { return each.on_step_end(step); });
}

Control CallbackList::on_evaluation(Step step, const Metrics& metrics) {
  return ask_all(callbacks_, [&](Callback& each) { return each.on_evaluation(step, metrics); });
}

Control CallbackList::on_epoch_end() {
  return ask_all(callbacks_, [](Callback& each) { return each.on_epoch_end(); });
}

Control CallbackList::poll() {
  return ask_all(callbacks_, [](Callback& each) { return each.poll(); });
}

void CallbackList::on_train_end() {
  tell_all(callbacks_, [](Callback& each) { each.on_train_end(); });
}

void CallbackList::on_failure() noexcept {
  for (auto* callback : callbacks_) callback->on_failure();
}

}  // namespace stepkeep
