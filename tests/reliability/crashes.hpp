#pragma once

#include "reliability/scenarios.hpp"

namespace stepkeep::test {

struct BrokenPromise : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Crashes a scenario before each call that changes the disk, and after the last, by a kill and by
/// power cuts. It audits every state that this leaves, and crashes the next process likewise.
class Crashes {
 public:
  /// Each is "one in so many". Zero means none.
  struct Depth {
    int points = 1;  ///< The calls at which the scenario crashes.
    int kills = 0;   ///< The kills after which the next process crashes too.
    int cuts = 0;    ///< The same for power cuts.
  };
  struct Moment {
    std::string name;
    World world;
  };
  struct Counts {
    int points = 0;           ///< In the scenario itself.
    int recovery_points = 0;  ///< In the processes that follow.
    int states = 0;           ///< Those that differ, and were audited.
  };

  explicit Crashes(Depth depth) : depth_(depth) {}

  /// Sees each sync as "PATH after CALL PATH", with the process's last change to any folder, or as
  /// "PATH at start-up". If it returns false, the sync does nothing. It is called under a lock.
  std::function<bool(const std::string& sync)> heeds_sync = [](const std::string&) { return true; };

  /// Throws the first BrokenPromise.
  Counts run(const Scenario& scenario);
  /// Runs `act` unbroken, and returns the moments at which it could have crashed.
  std::vector<Moment> record(const World& start, const std::function<void(Process&)>& act) const;

 private:
  void crash_recovery(const Moment& crash);
  std::vector<Moment> cut_power(const Moment& moment);
  void audit(const Moment& crash);

  Depth depth_;
  Counts counts_;
  std::set<std::pair<Ledger, std::size_t>> audited_;
};

}  // namespace stepkeep::test
