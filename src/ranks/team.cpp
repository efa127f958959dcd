#include "ranks/team.hpp"

#include "fail.hpp"
#include "policy/contract.hpp"
#include "run/reporter.hpp"
#include "store/disk.hpp"

namespace stepkeep {
namespace {

using boost::json::object;

/// The exception being handled, for the other ranks.
Json describe_failure(int rank) {
  auto error = Error(ErrorCode::callback_failed, message_of(std::current_exception()));
  try {
    throw;
  } catch (const Error& own) {
    error = own;
  } catch (...) {  // NOLINT(bugprone-empty-catch): it is the caller's own, as assumed above.
  }
  return object{{"failed", rank},
                {"code", static_cast<int>(error.code())},
                {"errno", error.cause().value()},
                {"message", error.what()}};
}

[[noreturn]] void throw_failure(const Json& failure) {
  throw Error(static_cast<ErrorCode>(failure.at("code").as_int64()),
              cat("rank ", failure.at("failed").as_int64(), ": ",
                  std::string_view(failure.at("message").as_string())),
              {failure.at("errno").to_number<int>(), std::generic_category()});
}

bool is_failure(const Json& message) { return message.as_object().contains("failed"); }

void require_same_terms(const Json& main, const Json& other, std::size_t rank) {
  // Of two different calls, the other terms say nothing more.
  auto found = differences(main.at("call"), other.at("call"), "the call");
  if (found.empty()) found = differences(main, other);
  if (found.empty()) return;
  std::vector<std::string> fields;
  fields.reserve(found.size());
  for (const auto& [field, left, right] : found) {
    fields.push_back(cat(field, " is ", left, " on rank 0 and ", right, " on rank ", rank));
  }
  fail(ErrorCode::ranks_disagree, join(fields, "; "),
       ". Every rank must make the same calls, with the same settings, contract and items");
}

/// The main rank's part of a meeting: the messages to send back.
Team::Answers judge(std::vector<Json> requests, const Team::Decide& decide,
                    std::exception_ptr& own_failure) try {
  const auto failed = std::ranges::find_if(requests, is_failure);
  if (failed != requests.end()) return Team::to_all(*failed);
  std::vector<Json> facts;
  for (auto& request : requests) {
    require_same_terms(requests[0].at("terms"), request.at("terms"), facts.size());
    facts.push_back(std::move(request.at("facts")));
  }
  auto answers = decide(facts);
  for (auto& answer : answers) answer = object{{"answer", std::move(answer)}};
  return answers;
} catch (...) {
  own_failure = std::current_exception();
  return Team::to_all(describe_failure(0));
}

}  // namespace

void Team::join(World world) {
  const auto refuse = [](const auto&... cause) {
    fail(ErrorCode::invalid_use, "cannot join the world: ", cause...);
  };
  if (world.rank < 0 || world.rank >= world.size) {
    refuse("rank ", world.rank, " is not one of ", world.size);
  }
  if (world.position < 0) refuse("positions count from 0");
  if (world.size > 1 && !world.store) refuse("several ranks need a store");
  leave("has joined another world");
  world_ = std::move(world);
  if (!is_alone()) owner_.emplace();
}

Json Team::meet(const Session::Wait& wait, const std::function<Report()>& report,
                const Decide& decide) {
  if (is_alone()) return decide(std::vector<Json>(1, report().facts)).front();
  std::exception_ptr own_failure;
  Json request;
  try {
    auto [terms, facts] = report();
    terms["call"] = wait.call;
    terms["the count of ranks"] = world_.size;
    request = object{{"terms", std::move(terms)}, {"facts", std::move(facts)}};
  } catch (...) {
    own_failure = std::current_exception();
    request = describe_failure(world_.rank);
  }
  auto answer = exchange(wait, request, decide, own_failure);
  if (!is_failure(answer)) return std::move(answer.at("answer"));
  if (answer.at("failed").as_int64() == world_.rank) std::rethrow_exception(own_failure);
  throw_failure(answer);
}

Json Team::exchange(const Session::Wait& wait, const Json& request, const Decide& decide,
                    std::exception_ptr& own_failure) try {
  if (!session_) {
    session_ = std::make_unique<Session>(world_, settings_.dir.native(), settings_.timeout_seconds);
    session_->open(wait);
  }
  if (!is_main()) return parse_json(session_->ask(wait, dump_json(request)), "rank 0's answer");

  std::vector<Json> requests;
  for (const auto& text : session_->collect(wait)) {
    requests.push_back(requests.empty() ? request : parse_json(text, "a rank's report"));
  }
  const auto answers = judge(std::move(requests), decide, own_failure);
  session_->answer(wait.line,
                   [&](std::size_t rank) { return dump_json(answers[rank % answers.size()]); });
  return answers.front();
} catch (const Error& error) {
  const bool names_a_rank = error.code() == ErrorCode::rank_failed;
  session_->abandon(names_a_rank ? error.what()
                                 : cat("rank ", world_.rank, " has given up: ", error.what()));
  throw;
} catch (const std::exception& error) {
  session_->abandon(printable(cat("rank ", world_.rank, " has given up: ", error.what())));
  throw;
}

Json Team::meet_until(const std::stop_token& stop, Line line, std::string_view call,
                      const std::function<Report()>& report, const Decide& decide) {
  struct Stopped {};  // No std::exception, so that `exchange` lets it pass.
  const auto give_up = [&] {
    if (stop.stop_requested()) throw Stopped();
  };
  return meet({line, call, give_up}, report, decide);
}

Json Team::meet(std::string_view call, const std::function<Report()>& report,
                const Decide& decide) {
  return meet({Line::caller, call, interrupt_}, report, decide);
}

Json Team::lead(std::string_view call, object terms, const std::function<Json()>& work) {
  return meet(
      call, [&] { return Report{.terms = std::move(terms)}; },
      [&](const auto&) { return Team::to_all(work()); });
}

void Team::on_main(std::string_view call, object terms, const std::function<void()>& work) {
  lead(call, std::move(terms), [&] { return work(), Json(); });
}

void Team::all(std::string_view call, const std::function<void()>& work) {
  meet(call, [&] { return work(), Report{}; }, [](const auto&) { return Team::to_all(); });
}

void Team::leave(std::string_view reason) noexcept {
  if (!session_) return;
  if (!reason.empty())
    best_effort([&] { session_->abandon(cat("rank ", world_.rank, ' ', reason)); });
  if (is_main()) session_->linger();
  session_.reset();
}

}  // namespace stepkeep
