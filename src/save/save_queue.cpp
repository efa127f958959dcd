#include "save/save_queue.hpp"

namespace stepkeep {

void SaveQueue::post(Thread thread, std::function<void()> job) {
  owner_.set();
  jobs_of(thread).post(std::move(job));
}

void SaveQueue::release() {
  memory_.reset();
  lent_.clear();
  owner_.clear();
}

void SaveQueue::take_snapshot(const std::shared_ptr<Snapshot>& snapshot) {
  if (snapshot->frozen) lent_.push_back(snapshot->frozen);
  if (snapshot->writer && snapshot->overlaps) {
    overlap_.begin(snapshot);
  } else if (snapshot->writer) {
    snapshot->writer->pipeline().snapshot();
  }
  if (settings_.mode == Mode::sync) wait();
}

void SaveQueue::warm_up(std::vector<CapturedItem> items) {
  const auto& share = ranks_.host_share();
  const auto plan =
      plan_for(std::move(items), settings_, lanes_of(settings_, share), ranks_.rank_info());
  const auto need = staging_need(plan.files, settings_, share);
  warming_ = {};
  post(Thread::local,
       [&buffer = memory(), need, threads = ranks_.threads(), stop = warming_.get_token()] {
         best_effort([&] {  // The save will try again, and report.
           buffer.warm(need.bytes, threads, stop);
           if (need.device) buffer.pin(*need.device);
         });
       });
}

void SaveQueue::stop_warming_and_end_overlap() {
  warming_.request_stop();
  overlap_.end();
}

void SaveQueue::wait(Thread thread) {
  const auto stalled = stall_.run();
  stop_warming_and_end_overlap();
  while (!jobs_of(thread).is_idle(Interrupt::interval)) interrupt_.check();
  drain(thread);
  release_checked_weights();
}

void SaveQueue::wait() {
  wait(Thread::local);
  wait(Thread::home);
}

void SaveQueue::wait_noncollective() {
  const auto step = overlap_.take_last_step();
  if (step && !ranks_.is_alone() && !is_idle()) ranks_.messenger().announce_wait(*step);
  wait();
}

bool SaveQueue::wait_briefly(Thread thread, std::chrono::seconds patience) {
  stop_warming_and_end_overlap();
  return jobs_of(thread).is_idle(patience);
}

}  // namespace stepkeep
