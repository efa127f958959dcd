#include "save/overlap.hpp"

namespace stepkeep {

void Overlap::begin(std::shared_ptr<Snapshot> snapshot) {
  snapshot->writer->pipeline().begin_overlap();
  last_step_ = snapshot->step;
  snapshot_ = std::move(snapshot);
}

void Overlap::end() {
  if (!snapshot_) return;
  const auto stalled = stall_.run();
  std::exchange(snapshot_, nullptr)->writer->pipeline().end_overlap();
}

void Overlap::end_if_copied() {
  if (snapshot_ && snapshot_->writer->pipeline().has_copied()) end();
}

void Overlap::abort_save() {
  if (!snapshot_) return;
  snapshot_->abort(std::make_exception_ptr(
      Error(ErrorCode::invalid_use,
            cat("step ", snapshot_->step, " was not saved: mode=overlap needs ",
                "on_before_optimizer_step before every update, and the next one came without. ",
                "Call that hook, or use mode=async"))));
  end();
}

}  // namespace stepkeep
