#pragma once

#include <pthread.h>

#include <atomic>

namespace stepkeep {

/// Tells the process that made it from that process's forked children, without a system call.
class ProcessMark {
 public:
  ProcessMark() {
    [[maybe_unused]] static const int registered =
        ::pthread_atfork(nullptr, nullptr, [] { ++forks; });
  }

  [[nodiscard]] bool is_in_child() const { return forks != forks_at_creation_; }

 private:
  inline static std::atomic<unsigned> forks = 0;
  unsigned forks_at_creation_ = forks;
};

}  // namespace stepkeep
