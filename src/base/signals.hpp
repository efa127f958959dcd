#pragma once

#include <map>
#include <string>
#include <vector>

namespace stepkeep {

/// The signal that "SIGTERM", "term" or "15" means. Throws Error{invalid_setting} for one that
/// cannot ask a process to stop.
int signal_number(const std::string& name);

/// Catches signals for as long as it lives, and then puts the earlier handlers back. So does a
/// forked child, at once. Several may watch the same signal.
class SignalWatch {
 public:
  explicit SignalWatch(const std::vector<std::string>& names);
  ~SignalWatch();
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;

  [[nodiscard]] bool received() const;

 private:
  std::map<int, unsigned> arrivals_at_start_;
};

}  // namespace stepkeep
