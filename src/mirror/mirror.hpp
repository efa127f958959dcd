#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "environment.hpp"
#include "mirror/planner.hpp"
#include "ranks/team.hpp"
#include "transfer/hash_file.hpp"

namespace stepkeep {

/// Keeps a bucket up with the run folder, on a thread of its own, and reports failures as events.
///
/// It works in turns, which every rank takes: the main one says what to upload, each uploads a
/// share of the files, and the main one commits, until nothing is left.
class Mirror {
 public:
  Mirror(const Settings& settings, const Environment& environment, Team& team, Listener report);
  /// Cuts short what is under way.
  ~Mirror();
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;

  /// Asks for a turn, from any thread. Every rank must ask equally often.
  void catch_up();
  /// Waits for the turns, and says so if they outlast `timeout_seconds`. After that, or an
  /// interrupt, it does not wait for them again.
  void finish(const std::function<void()>& interrupt);

  // For the main rank.
  /// The longest that an upload has taken, or 0.
  [[nodiscard]] double slowest_seconds() const { return slowest_seconds_; }
  Planner& planner() { return planner_; }
  /// See `download_files`.
  void download(const Entry& entry, const Path& staged, const Progress& progress);

 private:
  enum class Outcome : std::uint8_t { uploaded, nothing_left, failed };

  void take_turns(const std::stop_token& stop);
  /// The same on every rank.
  Outcome upload_one(bool is_last_turn, const std::stop_token& stop);

  const Settings& settings_;
  const Environment& environment_;
  Team& team_;
  Listener report_;
  std::unique_ptr<Bucket> bucket_;
  Planner planner_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::int64_t turns_left_ = 0;
  bool has_waited_in_vain_ = false;
  std::atomic<double> slowest_seconds_ = 0;
  std::jthread thread_;
};

}  // namespace stepkeep
