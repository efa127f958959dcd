#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "stepkeep/error.hpp"
#include "stepkeep/settings.hpp"
#include "stepkeep/world.hpp"

namespace stepkeep {

/// One thread at a time uses each channel, so that the threads' rounds cannot be confused.
enum class Channel : std::uint8_t { caller, background, vote, mirror };

/// Carries rounds of messages through the store: every rank sends one to the main rank, and gets
/// one back.
///
/// A rank has one key for each channel and direction, which its reader removes. Every value starts
/// with a random id of this attempt, so what an earlier attempt left is ignored and then
/// overwritten. A wait throws Error{rank_failed} at the time-out, or as soon as a rank that it
/// needs has left. The mirror's channel has no time-out: a slow bucket must not fail the other
/// channels.
class Messenger {
 public:
  struct Wait {
    Channel channel;
    std::string_view call;  ///< What the ranks are waiting for.
    const std::function<void()>& interrupt;
  };

  /// `run` tells this job's Checkpointers apart. Only the main rank's counts.
  Messenger(World world, std::string_view run, double timeout_seconds);

  /// Finds the other ranks. It comes before any round.
  void open(const Wait& wait);

  /// For the other ranks: a whole round.
  std::string ask(const Wait& wait, const std::string& request);
  /// For the main rank: the requests by rank, with an empty one for itself.
  std::vector<std::string> collect(const Wait& wait);
  /// For the main rank: ends the round.
  void answer(Channel channel, const std::function<std::string(std::size_t rank)>& answer_for);

  /// Asks the other ranks to come to the next round on the vote channel.
  void call_vote();
  bool is_vote_called();
  /// Tells the other ranks that this one goes no further until the save of `step` is committed.
  void announce_wait(Step step);
  bool is_awaited(Step step);
  /// How often a rank may look at the store without crowding it.
  [[nodiscard]] double tick_seconds() const;

  /// Makes every round that this rank has not finished fail with `reason`, here and elsewhere.
  void abandon(const std::string& reason) noexcept;
  /// For the main rank, whose process may host the store: lets the others read their answers, and
  /// removes the last keys.
  void linger() noexcept;

 private:
  void greet_main(const Wait& wait);
  void welcome_others(const Wait& wait);
  void await_others(const Wait& wait, const std::function<bool(std::size_t rank)>& has_come);
  void await(const Wait& wait, const std::function<bool()>& is_done,
             const std::function<std::string()>& absent);
  void require_nobody_left(Channel channel);

  [[nodiscard]] std::string key(std::string_view name) const;
  [[nodiscard]] std::string key(Channel channel, std::string_view name, std::size_t rank = 0) const;
  [[nodiscard]] std::string tag(Channel channel) const;
  void set(const std::string& key, const std::string& value);
  /// The rest of the key's value, if it starts with `prefix`.
  std::optional<std::string> get(const std::string& key, std::string_view prefix = {});
  void remove(const std::string& key);
  template <class Use>
  auto with_store(const Use& use);

  World world_;
  double timeout_seconds_;
  std::string id_;
  std::string space_;
  std::array<std::atomic<std::int64_t>, 4> rounds_{};  ///< Finished, by channel.

  std::mutex mutex_;  ///< For the store, and for the reason.
  std::optional<std::string> abandoned_;
};

}  // namespace stepkeep
