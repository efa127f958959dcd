#pragma once

#include <pthread.h>

#include <atomic>

namespace stepkeep {

/// Tells the process that has set it from that process's forked children, without a system call.
/// Safe from any thread.
class ProcessMark {
 public:
  void set() {
    [[maybe_unused]] static const int registered =
        ::pthread_atfork(nullptr, nullptr, [] { ++generation; });
    owner_ = generation.load();
  }
  void clear() { owner_ = nobody; }

  [[nodiscard]] bool is_in_child() const { return owner_ != nobody && owner_ != generation; }

 private:
  static constexpr unsigned nobody = 0;
  inline static std::atomic<unsigned> generation = 1;  ///< A child's is one more than its parent's.
  std::atomic<unsigned> owner_ = nobody;
};

}  // namespace stepkeep
