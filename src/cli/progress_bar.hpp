#pragma once

#include <cstdint>
#include <mutex>

#include "store/checkpoint/checkpoint_reader.hpp"

namespace stepkeep::cli {

/// Shows how far some work has come, if stderr is a terminal. It erases itself at the end.
class ProgressBar {
 public:
  explicit ProgressBar(std::uint64_t total_bytes, std::string label = "verifying");
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  /// What to give the work. It is empty if there is nothing to show.
  Progress listener();

 private:
  void advance(std::uint64_t bytes);

  std::uint64_t total_bytes_;
  std::string label_;
  std::mutex mutex_;
  std::uint64_t done_bytes_ = 0;
  std::uint64_t percent_ = 0;
  std::size_t drawn_width_ = 0;
};

/// Verifies one checkpoint under a bar of its own.
CheckpointReader open_verified(const Entry& entry);

}  // namespace stepkeep::cli
