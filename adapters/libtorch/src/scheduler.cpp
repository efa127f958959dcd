// torch's schedulers cannot save themselves, and hide their state. This file reaches it by two
// means that the language allows. If torch renames a member, it fails to compile.

#include "stepkeep/libtorch/scheduler.hpp"

namespace stepkeep::libtorch {
namespace {

using torch::optim::LRScheduler;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;

/// A derived class may form a pointer to a protected member of its base.
struct StepCount : LRScheduler {
  static unsigned& of(LRScheduler& scheduler) { return scheduler.*&StepCount::step_count_; }
};

void visit_plateau(Fields& fields, Plateau& scheduler);
bool is_minimising(const Plateau& scheduler);

/// An explicit instantiation may name private members. It defines the two functions above.
template <auto mode, auto best, auto num_bad_epochs, auto cooldown_counter, auto last_epoch>
struct PlateauMembers {
  friend void visit_plateau(Fields& fields, Plateau& scheduler) {
    fields("best", scheduler.*best);
    fields("num_bad_epochs", scheduler.*num_bad_epochs);
    fields("cooldown_counter", scheduler.*cooldown_counter);
    fields("last_epoch", scheduler.*last_epoch);
  }
  friend bool is_minimising(const Plateau& scheduler) { return scheduler.*mode == Plateau::min; }
};
template struct PlateauMembers<&Plateau::mode, &Plateau::best, &Plateau::num_bad_epochs,
                               &Plateau::cooldown_counter, &Plateau::last_epoch>;

}  // namespace

void detail::visit_step_count(Fields& fields, LRScheduler& scheduler) {
  fields("step_count", StepCount::of(scheduler));
}

std::shared_ptr<Stateful> scheduler_state(LRScheduler& scheduler) {
  return fields_state([&](Fields& fields) { detail::visit_step_count(fields, scheduler); });
}

std::shared_ptr<Stateful> scheduler_state(Plateau& scheduler) {
  return fields_state([&](Fields& fields) { visit_plateau(fields, scheduler); },
                      boost::json::object{{"mode", is_minimising(scheduler) ? "min" : "max"}});
}

}  // namespace stepkeep::libtorch
