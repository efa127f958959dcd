#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <vector>

#include "policy/division.hpp"
#include "process_mark.hpp"
#include "ranks/session.hpp"
#include "stepkeep/json.hpp"
#include "stepkeep/settings.hpp"

namespace stepkeep {

/// The ranks of a run, which act together in meetings. A single process is a team of one, whose
/// meetings are plain calls.
class Team {
 public:
  struct Report {
    boost::json::object terms{};  ///< What must be equal on every rank.
    Json facts{};                 ///< For the main rank to decide by.
  };
  /// One for all, or one for each rank.
  using Answers = std::vector<Json>;
  static Answers to_all(Json answer = {}) {
    Answers answers;
    answers.push_back(std::move(answer));
    return answers;
  }
  using Decide = std::function<Answers(const std::vector<Json>& facts)>;

  /// `interrupt` is called now and then while the caller's line waits.
  Team(const Settings& settings, const std::function<void()>& interrupt)
      : settings_(settings), interrupt_(interrupt) {}

  void join(World world);
  [[nodiscard]] Seat seat() const { return {world_.rank, world_.size, world_.position}; }
  [[nodiscard]] bool is_main() const { return world_.rank == 0; }
  [[nodiscard]] bool is_alone() const { return world_.size == 1; }
  [[nodiscard]] bool is_forked_copy() const { return owner_ && owner_->is_in_child(); }

  /// Every rank reports, the main one decides, and every rank gets its answer. If a report or the
  /// decision throws, or the terms differ, every rank throws the same error, and they can meet
  /// again. If a rank goes silent, every meeting fails until `leave`.
  Json meet(const Session::Wait& wait, const std::function<Report()>& report, const Decide& decide);
  /// For a thread that can be told to stop. It then throws, and the team stays whole.
  Json meet_until(const std::stop_token& stop, Line line, std::string_view call,
                  const std::function<Report()>& report, const Decide& decide);
  /// On the caller's line, as are the next three.
  Json meet(std::string_view call, const std::function<Report()>& report, const Decide& decide);
  /// Runs `work` on the main rank alone, and gives its result to all.
  Json lead(std::string_view call, boost::json::object terms, const std::function<Json()>& work);
  /// The same, for work with no result.
  void on_main(std::string_view call, boost::json::object terms, const std::function<void()>& work);
  /// Runs `work` on every rank, and returns once it has succeeded on all.
  void all(std::string_view call, const std::function<void()>& work);

  /// Only between the first meeting of several ranks and `leave`.
  Session& session() { return *session_; }
  /// Once no line is in use. Ranks that still wait for this one fail with `reason`; an empty one
  /// says that all have met for the last time. The next meeting starts a new session.
  void leave(std::string_view reason) noexcept;

 private:
  Json exchange(const Session::Wait& wait, const Json& request, const Decide& decide,
                std::exception_ptr& own_failure);

  const Settings& settings_;
  const std::function<void()>& interrupt_;
  World world_;
  std::unique_ptr<Session> session_;
  std::optional<ProcessMark> owner_;
};

}  // namespace stepkeep
