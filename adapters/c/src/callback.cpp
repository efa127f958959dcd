#include "callback.hpp"

#include "boundary.hpp"
#include "item.hpp"
#include "results.hpp"

namespace stepkeep::c {
namespace {

class ForeignCallback final : public Callback {
 public:
  explicit ForeignCallback(const stepkeep_callback& given) : given_(given) {
    if (given.name == nullptr && given.state == nullptr) return;
    state_.name = required(given.name, "callback's name");
    state_.item = make_item(given.state, "callback's state");
  }

  Start on_train_begin() override {
    call(given_.on_train_begin);
    return {};
  }
  void on_before_optimizer_step() override { call(given_.on_before_optimizer_step); }
  Control on_step_end(Step step) override { return call_for_answer(given_.on_step_end, step); }
  Control on_evaluation(Step step, const Metrics& metrics) override {
    std::vector<const char*> names;
    std::vector<double> values;
    for (const auto& [name, value] : metrics) {
      names.push_back(name.c_str());
      values.push_back(value);
    }
    return call_for_answer(given_.on_evaluation, step, names.data(), values.data(), metrics.size());
  }
  Control on_epoch_end() override { return call_for_answer(given_.on_epoch_end); }
  Control poll() override { return call_for_answer(given_.poll); }
  void on_train_end() override { call(given_.on_train_end); }
  void on_failure() noexcept override {
    if (given_.on_failure != nullptr) given_.on_failure(given_.user);
  }

  NamedItem checkpoint_state() override { return state_; }
  void on_restore(const Start& start) override { call(given_.on_restore, &StartView(start).get()); }
  void on_commit(const Event& commit) override {
    if (given_.on_commit != nullptr) call_listener(given_.on_commit, given_.user, commit);
  }

 private:
  void call(auto* function, auto... arguments) const {
    if (function != nullptr) throw_if_error(function(given_.user, arguments...));
  }
  Control call_for_answer(auto* function, auto... arguments) const {
    Control answer;
    call(function, arguments..., &answer.stop);
    return answer;
  }

  stepkeep_callback given_;
  NamedItem state_;
};

}  // namespace

std::unique_ptr<Callback> make_callback(const stepkeep_callback& callback) {
  return std::make_unique<ForeignCallback>(callback);
}

}  // namespace stepkeep::c
