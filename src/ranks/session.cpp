#include "ranks/session.hpp"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>

#include "environment.hpp"
#include "fail.hpp"
#include "format/checksums.hpp"
#include "format/json.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t id_length = 16;

std::size_t index_of(Line line) { return static_cast<std::size_t>(line); }
std::string hello_key(std::size_t rank) { return cat("stepkeep/hello/", rank); }
std::string welcome_key(std::size_t rank) { return cat("stepkeep/welcome/", rank); }

void sleep_for(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

std::string list_ranks(const std::vector<std::size_t>& ranks) {
  std::vector<std::string> numbers(ranks.size());
  std::ranges::transform(ranks, numbers.begin(), [](auto rank) { return cat(rank); });
  return cat(ranks.size() == 1 ? "rank " : "ranks ", join(numbers));
}

}  // namespace

Session::Session(World world, std::string_view run, double timeout_seconds)
    : world_(std::move(world)),
      timeout_seconds_(timeout_seconds),
      id_(names::random_id()),
      space_(sha256(run).substr(0, id_length)) {}

// The store.

std::string Session::key(std::string_view name) const {
  return cat("stepkeep/", space_, '/', name);
}

std::string Session::key(Line line, std::string_view name, std::size_t rank) const {
  return key(cat(index_of(line), '/', name, '/', rank));
}

std::string Session::tag(Line line) const {
  return cat(id_, ' ', rounds_.at(index_of(line)).load(), ' ');
}

template <class Use>
auto Session::with_store(const Use& use) {
  const std::scoped_lock guard(mutex_);
  try {
    return use(*world_.store);
  } catch (const std::exception& error) {
    const std::string_view cause = error.what();
    fail(ErrorCode::rank_failed,
         "the ranks' store has failed, as it does if rank 0 hosts it and dies: ",
         cause.substr(0, cause.find('\n')));
  }
}

void Session::set(const std::string& key, const std::string& value) {
  with_store([&](KeyValueStore& store) { store.set(key, value); });
}

std::optional<std::string> Session::get(const std::string& key, std::string_view prefix) {
  const auto value = with_store([&](KeyValueStore& store) { return store.get(key); });
  if (!value || !value->starts_with(prefix)) return std::nullopt;
  return value->substr(prefix.size());
}

void Session::remove(const std::string& key) {
  with_store([&](KeyValueStore& store) { store.remove(key); });
}

// Waiting.

double Session::tick_seconds() const { return std::max(0.05, 1e-4 * world_.size); }

void Session::await(const Wait& wait, const std::function<bool()>& is_done,
                    const std::function<std::string()>& absent) {
  const auto began = steady_seconds();
  const auto shortest_pause = std::max(1e-4, 2e-5 * world_.size);
  for (auto next_look = tick_seconds(); !is_done();) {
    const auto waited = steady_seconds() - began;
    if (waited >= next_look) {
      next_look = waited + tick_seconds();
      wait.interrupt();
      require_nobody_left(wait.line);
    }
    if (waited >= timeout_seconds_ && wait.line != Line::mirror) {
      fail(ErrorCode::rank_failed, absent(), " did not answer within ",
           format_number(timeout_seconds_, 6), " s (timeout_seconds), in ", wait.call);
    }
    sleep_for(std::clamp(waited / 8, shortest_pause, tick_seconds()));
  }
}

/// Tells the others whom it is waiting for, because their time may run out first.
void Session::await_others(const Wait& wait, const std::function<bool(std::size_t)>& has_come) {
  std::vector<std::size_t> absent(static_cast<std::size_t>(world_.size) - 1);
  std::iota(absent.begin(), absent.end(), 1);
  const auto tell_from = steady_seconds() + tick_seconds();
  std::size_t told = 0;
  const auto all_have_come = [&] {
    std::erase_if(absent, has_come);
    if (!absent.empty() && absent.size() != told && steady_seconds() >= tell_from) {
      set(key(wait.line, "absent"), tag(wait.line) + list_ranks(absent));
      told = absent.size();
    }
    return absent.empty();
  };
  await(wait, all_have_come, [&] { return list_ranks(absent); });
  if (told > 0) remove(key(wait.line, "absent"));
}

void Session::require_nobody_left(Line line) {
  if (const auto text = get(key("left"), id_)) {
    const auto notice = parse_json(*text, "a rank's notice");
    // A rank that has finished this round is not needed for it.
    if (notice.at("rounds").at(index_of(line)).as_int64() <= rounds_.at(index_of(line))) {
      fail(ErrorCode::rank_failed, std::string_view(notice.at("reason").as_string()));
    }
  }
  const std::scoped_lock guard(mutex_);
  if (abandoned_) fail(ErrorCode::rank_failed, *abandoned_);
}

void Session::abandon(const std::string& reason) noexcept {
  best_effort([&] {
    {
      const std::scoped_lock guard(mutex_);
      if (abandoned_) return;
      abandoned_ = reason;
    }
    if (get(key("left"), id_)) return;  // The first to leave knows the cause.
    boost::json::array rounds;
    for (const auto& count : rounds_) rounds.push_back(count.load());
    set(key("left"), id_ + dump_json({{"rounds", rounds}, {"reason", reason}}));
  });
}

void Session::linger() noexcept {
  best_effort([&] {
    constexpr double patience = 5;
    const auto end = steady_seconds() + std::min(patience, timeout_seconds_);
    for (int rank = 1; rank < world_.size; ++rank) {
      for (const auto line : {Line::caller, Line::background, Line::mirror}) {
        while (get(key(line, "answer", rank), id_) && steady_seconds() < end) sleep_for(0.002);
      }
    }
    remove(key("awaited"));
    if (!get(key("ballot"), id_)) return;
    // The end of training may have cut a ballot short.
    for (int rank = 0; rank < world_.size; ++rank) {
      for (const auto* name : {"request", "answer", "absent"})
        remove(key(Line::ballot, name, rank));
    }
    remove(key("ballot"));
  });
}

// Finding each other. A rank's hello is a new random word, and the welcome repeats it before the
// session's id. The rank then makes that id its hello, which no earlier attempt can have done.

void Session::open(const Wait& wait) { world_.rank == 0 ? welcome_others(wait) : greet_main(wait); }

void Session::greet_main(const Wait& wait) {
  set(hello_key(world_.rank), id_);
  std::optional<std::string> welcome;
  await(
      wait, [&] { return (welcome = get(welcome_key(world_.rank), id_)).has_value(); },
      [] { return "rank 0"; });
  id_ = welcome.value_or("").substr(0, id_length);
  space_ = welcome.value_or("").substr(id_length);
  set(hello_key(world_.rank), id_);
}

void Session::welcome_others(const Wait& wait) {
  std::vector<std::string> answered(world_.size);
  await_others(wait, [&](std::size_t rank) {
    const auto hello = get(hello_key(rank)).value_or("");
    if (hello == id_) {
      remove(hello_key(rank));
      remove(welcome_key(rank));
    } else if (std::exchange(answered[rank], hello) != hello) {
      set(welcome_key(rank), hello + id_ + space_);
    }
    return hello == id_;
  });
}

// Rounds.

std::string Session::ask(const Wait& wait, const std::string& request) {
  require_nobody_left(wait.line);
  const auto round = tag(wait.line);
  const auto mailbox = key(wait.line, "answer", world_.rank);
  set(key(wait.line, "request", world_.rank), round + request);
  std::optional<std::string> answer;
  await(
      wait, [&] { return (answer = get(mailbox, round)).has_value(); },
      [&] { return get(key(wait.line, "absent"), round).value_or("rank 0"); });
  remove(mailbox);
  ++rounds_.at(index_of(wait.line));
  return answer.value_or("");
}

std::vector<std::string> Session::collect(const Wait& wait) {
  std::vector<std::string> requests(world_.size);
  await_others(wait, [&](std::size_t rank) {
    const auto mailbox = key(wait.line, "request", rank);
    auto request = get(mailbox, tag(wait.line));
    if (!request) return false;
    requests[rank] = std::move(*request);
    remove(mailbox);
    return true;
  });
  require_nobody_left(wait.line);  // A rank that has given up has told its caller so.
  return requests;
}

void Session::answer(Line line, const std::function<std::string(std::size_t)>& answer_for) {
  for (int rank = 1; rank < world_.size; ++rank) {
    set(key(line, "answer", rank), tag(line) + answer_for(rank));
  }
  ++rounds_.at(index_of(line));
}

void Session::announce_wait(Step step) { set(key("awaited"), cat(id_, ' ', step, ' ')); }

bool Session::is_awaited(Step step) {
  return get(key("awaited"), cat(id_, ' ', step, ' ')).has_value();
}

void Session::call_ballot() { set(key("ballot"), tag(Line::ballot)); }

bool Session::is_ballot_called() { return get(key("ballot"), tag(Line::ballot)).has_value(); }

}  // namespace stepkeep
