#pragma once

#include <chrono>
#include <functional>

namespace stepkeep {

/// Hears how many more bytes have been read. It may be called from several threads at once.
using Progress = std::function<void(std::size_t bytes)>;

/// The caller's way to end a long wait. See `Checkpointer::set_interrupt`.
struct Interrupt {
  static constexpr std::chrono::milliseconds interval{50};

  std::function<void()> check = [] {};

  /// For work that this thread shares with others: checks now and then, on this thread alone, and
  /// throws on all of them once a check has thrown.
  [[nodiscard]] Progress while_reading() const;
};

}  // namespace stepkeep
