#include "base/interrupt.hpp"

#include <atomic>
#include <exception>
#include <memory>
#include <thread>

namespace stepkeep {

Progress Interrupt::while_reading() const {
  using Clock = std::chrono::steady_clock;
  struct Shared {
    std::thread::id caller = std::this_thread::get_id();
    Clock::time_point next_check = Clock::now() + interval;
    std::exception_ptr failure;
    std::atomic<bool> has_failed = false;
  };
  return [this, shared = std::make_shared<Shared>()](std::size_t) {
    if (shared->has_failed) std::rethrow_exception(shared->failure);
    if (std::this_thread::get_id() != shared->caller || Clock::now() < shared->next_check) return;
    shared->next_check = Clock::now() + interval;
    try {
      check();
    } catch (...) {
      shared->failure = std::current_exception();
      shared->has_failed = true;
      throw;
    }
  };
}

}  // namespace stepkeep
