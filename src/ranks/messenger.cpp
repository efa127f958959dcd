#include "ranks/messenger.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include "base/clock.hpp"
#include "base/fail.hpp"
#include "format/checksums.hpp"
#include "format/json.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t id_length = 16;

std::size_t index_of(Channel channel) { return static_cast<std::size_t>(channel); }
std::string hello_key(std::size_t rank) { return cat("stepkeep/hello/", rank); }
std::string welcome_key(std::size_t rank) { return cat("stepkeep/welcome/", rank); }

void sleep_for(double seconds) { std::this_thread::sleep_for(Seconds(seconds)); }

std::string list_ranks(const std::vector<std::size_t>& ranks) {
  std::vector<std::string> numbers(ranks.size());
  std::ranges::transform(ranks, numbers.begin(), [](auto rank) { return cat(rank); });
  return cat(ranks.size() == 1 ? "rank " : "ranks ", join(numbers));
}

}  // namespace

Messenger::Messenger(World world, std::string_view run, double timeout_seconds)
    : world_(std::move(world)),
      timeout_seconds_(timeout_seconds),
      id_(names::random_id()),
      space_(sha256(run).substr(0, id_length)) {}

// The store.

std::string Messenger::key(std::string_view name) const {
  return cat("stepkeep/", space_, '/', name);
}

std::string Messenger::key(Channel channel, std::string_view name, std::size_t rank) const {
  return key(cat(index_of(channel), '/', name, '/', rank));
}

std::string Messenger::tag(Channel channel) const {
  return cat(id_, ' ', rounds_.at(index_of(channel)).load(), ' ');
}

template <class Use>
auto Messenger::with_store(const Use& use) {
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

void Messenger::set(const std::string& key, const std::string& value) {
  with_store([&](KeyValueStore& store) { store.set(key, value); });
}

std::optional<std::string> Messenger::get(const std::string& key, std::string_view prefix) {
  const auto value = with_store([&](KeyValueStore& store) { return store.get(key); });
  if (!value || !value->starts_with(prefix)) return std::nullopt;
  return value->substr(prefix.size());
}

void Messenger::remove(const std::string& key) {
  with_store([&](KeyValueStore& store) { store.remove(key); });
}

// Waiting.

double Messenger::tick_seconds() const { return std::max(0.05, 1e-4 * world_.size); }

void Messenger::await(const Wait& wait, const std::function<bool()>& is_done,
                      const std::function<std::string()>& absent) {
  const auto began = steady_seconds();
  const auto shortest_pause = std::max(1e-4, 2e-5 * world_.size);
  for (auto next_look = tick_seconds(); !is_done();) {
    const auto waited = steady_seconds() - began;
    if (waited >= next_look) {
      next_look = waited + tick_seconds();
      wait.interrupt();
      require_nobody_left(wait.channel);
    }
    if (waited >= timeout_seconds_ && wait.channel != Channel::mirror) {
      fail(ErrorCode::rank_failed, absent(), " did not answer within ",
           format_number(timeout_seconds_, 6), " s (timeout_seconds), in ", wait.call);
    }
    sleep_for(std::clamp(waited / 8, shortest_pause, tick_seconds()));
  }
}

/// Tells the others whom it is waiting for, because their time may run out first.
void Messenger::await_others(const Wait& wait, const std::function<bool(std::size_t)>& has_come) {
  std::vector<std::size_t> absent(static_cast<std::size_t>(world_.size) - 1);
  std::iota(absent.begin(), absent.end(), 1);
  const auto tell_from = steady_seconds() + tick_seconds();
  std::size_t told = 0;
  const auto all_have_come = [&] {
    std::erase_if(absent, has_come);
    if (!absent.empty() && absent.size() != told && steady_seconds() >= tell_from) {
      set(key(wait.channel, "absent"), tag(wait.channel) + list_ranks(absent));
      told = absent.size();
    }
    return absent.empty();
  };
  await(wait, all_have_come, [&] { return list_ranks(absent); });
  if (told > 0) remove(key(wait.channel, "absent"));
}

void Messenger::require_nobody_left(Channel channel) {
  if (const auto text = get(key("left"), id_)) {
    const auto notice = parse_json(*text, "a rank's notice");
    // A rank that has finished this round is not needed for it.
    if (notice.at("rounds").at(index_of(channel)).as_int64() <= rounds_.at(index_of(channel))) {
      fail(ErrorCode::rank_failed, std::string_view(notice.at("reason").as_string()));
    }
  }
  const std::scoped_lock guard(mutex_);
  if (abandoned_) fail(ErrorCode::rank_failed, *abandoned_);
}

void Messenger::abandon(const std::string& reason) noexcept {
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

void Messenger::linger() noexcept {
  best_effort([&] {
    constexpr double patience = 5;
    const auto end = steady_seconds() + std::min(patience, timeout_seconds_);
    for (int rank = 1; rank < world_.size; ++rank) {
      for (const auto channel : {Channel::caller, Channel::background, Channel::mirror}) {
        while (get(key(channel, "answer", rank), id_) && steady_seconds() < end) sleep_for(0.002);
      }
    }
    remove(key("awaited"));
    if (!get(key("vote"), id_)) return;
    // The end of training may have cut a vote short.
    for (int rank = 0; rank < world_.size; ++rank) {
      for (const auto* name : {"request", "answer", "absent"})
        remove(key(Channel::vote, name, rank));
    }
    remove(key("vote"));
  });
}

// Finding each other. A rank's hello is a new random word, and the welcome repeats it before the
// attempt's id. The rank then makes that id its hello, which no earlier attempt can have done.

void Messenger::open(const Wait& wait) {
  world_.rank == 0 ? welcome_others(wait) : greet_main(wait);
}

void Messenger::greet_main(const Wait& wait) {
  set(hello_key(world_.rank), id_);
  std::optional<std::string> welcome;
  await(
      wait, [&] { return (welcome = get(welcome_key(world_.rank), id_)).has_value(); },
      [] { return "rank 0"; });
  id_ = welcome.value_or("").substr(0, id_length);
  space_ = welcome.value_or("").substr(id_length);
  set(hello_key(world_.rank), id_);
}

void Messenger::welcome_others(const Wait& wait) {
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

std::string Messenger::ask(const Wait& wait, const std::string& request) {
  require_nobody_left(wait.channel);
  const auto round = tag(wait.channel);
  const auto mailbox = key(wait.channel, "answer", world_.rank);
  set(key(wait.channel, "request", world_.rank), round + request);
  std::optional<std::string> answer;
  await(
      wait, [&] { return (answer = get(mailbox, round)).has_value(); },
      [&] { return get(key(wait.channel, "absent"), round).value_or("rank 0"); });
  remove(mailbox);
  ++rounds_.at(index_of(wait.channel));
  return answer.value_or("");
}

std::vector<std::string> Messenger::collect(const Wait& wait) {
  std::vector<std::string> requests(world_.size);
  await_others(wait, [&](std::size_t rank) {
    const auto mailbox = key(wait.channel, "request", rank);
    auto request = get(mailbox, tag(wait.channel));
    if (!request) return false;
    requests[rank] = std::move(*request);
    remove(mailbox);
    return true;
  });
  require_nobody_left(wait.channel);  // A rank that has given up has told its caller so.
  return requests;
}

void Messenger::answer(Channel channel, const std::function<std::string(std::size_t)>& answer_for) {
  for (int rank = 1; rank < world_.size; ++rank) {
    set(key(channel, "answer", rank), tag(channel) + answer_for(rank));
  }
  ++rounds_.at(index_of(channel));
}

void Messenger::announce_wait(Step step) { set(key("awaited"), cat(id_, ' ', step, ' ')); }

bool Messenger::is_awaited(Step step) {
  return get(key("awaited"), cat(id_, ' ', step, ' ')).has_value();
}

void Messenger::call_vote() { set(key("vote"), tag(Channel::vote)); }

bool Messenger::is_vote_called() { return get(key("vote"), tag(Channel::vote)).has_value(); }

}  // namespace stepkeep
