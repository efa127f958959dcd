#include "ranks/messenger.hpp"

#include <algorithm>
#include <map>
#include <thread>

#include "base/clock.hpp"
#include "base/fail.hpp"
#include "base/interrupt.hpp"
#include "format/checksums.hpp"
#include "format/json.hpp"
#include "format/names.hpp"
#include "ranks/tree.hpp"

namespace stepkeep {
namespace {

constexpr std::size_t id_length = 16;
/// In place of its request, from a rank that has come and waits for its children.
constexpr std::string_view waiting_mark = "waiting";

std::size_t index_of(Channel channel) { return static_cast<std::size_t>(channel); }
std::string hello_key(std::size_t rank) { return cat("stepkeep/hello/", rank); }
std::string welcome_key(std::size_t rank) { return cat("stepkeep/welcome/", rank); }

void sleep_for(double seconds) { std::this_thread::sleep_for(Seconds(seconds)); }

std::string list_ranks(std::vector<std::size_t> ranks) {
  std::ranges::sort(ranks);
  std::vector<std::string> numbers(ranks.size());
  std::ranges::transform(ranks, numbers.begin(), [](auto rank) { return cat(rank); });
  return cat(ranks.size() == 1 ? "rank " : "ranks ", join(numbers));
}

// Messages travel in bundles, with a line for each: a rank, a space and the message. A line without
// a rank is for all.

std::string line_for(std::optional<std::size_t> rank, std::string_view message) {
  return cat(rank ? cat(*rank) : "", ' ', message, '\n');
}

template <class Visit>
void for_each_line(std::string_view bundle, const Visit& visit) {
  while (!bundle.empty()) {
    const auto line = bundle.substr(0, bundle.find('\n'));
    const auto space = line.find(' ');
    visit(std::optional<std::size_t>(parse_digits(line.substr(0, space))), line.substr(space + 1));
    bundle.remove_prefix(std::min(line.size() + 1, bundle.size()));
  }
}

std::string decide_bundle(std::string_view bundle, std::size_t size,
                          const std::function<Messenger::Messages(Messenger::Messages)>& decide) {
  Messenger::Messages requests(size);
  for_each_line(bundle, [&](auto rank, auto request) {
    if (rank < size) requests[rank.value_or(0)] = request;
  });
  const auto answers = decide(std::move(requests));
  if (answers.size() == 1) return line_for({}, answers[0]);
  std::string all;
  for (std::size_t rank = 0; rank < answers.size(); ++rank) all += line_for(rank, answers[rank]);
  return all;
}

}  // namespace

Messenger::Messenger(const World& world, std::string_view run, double timeout_seconds)
    : rank_(world.rank),
      size_(world.size),
      store_(world.store),
      timeout_seconds_(timeout_seconds),
      id_(names::random_id()),
      space_(short_digest(run)) {}

std::string Messenger::key(std::string_view name) const {
  return cat("stepkeep/", space_, '/', name);
}

std::string Messenger::key(Channel channel, std::string_view name, std::size_t rank) const {
  return key(cat(index_of(channel), '/', name, '/', rank));
}

std::string Messenger::tag(Channel channel) const {
  return cat(id_, ' ', rounds_.at(index_of(channel)).load(), ' ');
}

// Waiting.

double Messenger::tick_seconds() const { return std::max(0.05, 1e-4 * static_cast<double>(size_)); }

void Messenger::await(const Wait& wait, const std::function<bool()>& is_done,
                      const std::function<std::string()>& absent) {
  // The more ranks share the store, and the longer the wait, the rarer are the looks.
  const auto shortest_pause = std::max(1e-4, 2e-5 * static_cast<double>(size_));
  const auto longest_pause =
      std::max(tick_seconds(), std::min(1e-3 * static_cast<double>(size_), 1.0));
  const auto began = steady_seconds();
  for (auto next_check = tick_seconds(); !is_done();) {
    const auto waited = steady_seconds() - began;
    const auto pause = std::clamp(waited / 4, shortest_pause, longest_pause);
    if (waited >= next_check) {
      next_check = waited + 4 * pause;
      require_nobody_left(wait.channel);
    }
    if (waited >= timeout_seconds_ && wait.channel != Channel::mirror) {
      fail(ErrorCode::rank_failed, absent(), " did not answer within ",
           format_number(timeout_seconds_, 6), " s (timeout_seconds), in ", wait.call,
           ". Check that every rank is running and makes this call, or raise timeout_seconds");
    }
    if (Seconds(waited) >= Interrupt::interval) wait.interrupt();
    sleep_for(pause);
  }
}

/// Tells the others that this rank is not the one who is late, because their time may run out
/// first.
void Messenger::await_children(const Wait& wait, const std::function<bool()>& have_come) {
  const auto tell_from = steady_seconds() + tick_seconds();
  bool has_told = rank_ == 0;
  const auto is_done = [&] {
    if (have_come()) return true;
    if (steady_seconds() >= tell_from && !std::exchange(has_told, true))
      store_.set(key(wait.channel, "request", rank_), cat(tag(wait.channel), waiting_mark));
    return false;
  };
  await(wait, is_done, [&] { return find_absent(wait.channel); });
}

std::string Messenger::find_absent(Channel channel) {
  for (auto above = rank_; above > 0;) {
    above = tree::parent_of(above);
    if (store_.get(key(channel, "answer", above), tag(channel))) return list_ranks({above});
  }
  std::vector<std::size_t> absent;
  add_absent_below(channel, 0, absent);
  return list_ranks(absent);
}

/// A rank that has all it needs from its children is itself the one.
void Messenger::add_absent_below(Channel channel, std::size_t rank,
                                 std::vector<std::size_t>& absent) {
  const auto before = absent.size();
  for (const auto child : tree::children_of(rank, size_)) {
    const auto request = store_.get(key(channel, "request", child), tag(channel));
    if (!request) absent.push_back(child);
    if (request == waiting_mark) add_absent_below(channel, child, absent);
  }
  if (absent.size() == before) absent.push_back(rank);
}

void Messenger::require_nobody_left(Channel channel) {
  if (const auto text = store_.get(key("left"), id_)) {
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
    if (store_.get(key("left"), id_)) return;  // The first to leave knows the cause.
    boost::json::array rounds;
    for (const auto& count : rounds_) rounds.push_back(count.load());
    store_.set(key("left"), id_ + dump_json({{"rounds", rounds}, {"reason", reason}}));
  });
}

void Messenger::linger() noexcept {
  best_effort([&] {
    constexpr double patience = 5;
    const auto end = steady_seconds() + std::min(patience, timeout_seconds_);
    for (std::size_t rank = 1; rank < size_; ++rank) {
      for (const auto channel :
           {Channel::caller, Channel::background, Channel::mirror, Channel::local}) {
        while (store_.get(key(channel, "answer", rank), id_) && steady_seconds() < end)
          sleep_for(0.002);
      }
    }
    store_.remove(key("awaited"));
    if (!store_.get(key("vote"), id_)) return;
    // The end of training may have cut a vote short.
    for (std::size_t rank = 0; rank < size_; ++rank) {
      for (const auto* name : {"request", "answer"}) store_.remove(key(Channel::vote, name, rank));
    }
    store_.remove(key("vote"));
  });
}

// Finding each other. A rank's hello is a new random word, and its parent's welcome repeats it
// before the attempt's id. The rank then makes that id its hello, which no earlier attempt can have
// done.

void Messenger::open(const Wait& wait) {
  if (rank_ > 0) greet_parent(wait);
  welcome_children(wait);
}

void Messenger::greet_parent(const Wait& wait) {
  store_.set(hello_key(rank_), id_);
  std::string above = "rank 0";
  for (auto rank = tree::parent_of(rank_); rank > 0; rank = tree::parent_of(rank))
    above += cat(" or ", rank);
  std::optional<std::string> welcome;
  await(
      wait, [&] { return (welcome = store_.get(welcome_key(rank_), id_)).has_value(); },
      [&] { return above; });
  id_ = welcome.value_or("").substr(0, id_length);
  space_ = welcome.value_or("").substr(id_length);
  store_.set(hello_key(rank_), id_);
}

void Messenger::welcome_children(const Wait& wait) {
  std::map<std::size_t, std::string> answered;  // The last hello of each that has yet to confirm.
  for (const auto child : tree::children_of(rank_, size_)) answered[child];
  const auto has_confirmed = [&](std::size_t child, std::string& last) {
    const auto hello = store_.get(hello_key(child)).value_or("");
    if (hello == id_) {
      store_.remove(hello_key(child));
      store_.remove(welcome_key(child));
    } else if (std::exchange(last, hello) != hello) {
      store_.set(welcome_key(child), hello + id_ + space_);
    }
    return hello == id_;
  };
  await_children(wait, [&] {
    for (auto each = answered.begin(); each != answered.end();)
      each = has_confirmed(each->first, each->second) ? answered.erase(each) : std::next(each);
    return answered.empty();
  });
}

// Rounds.

std::string Messenger::exchange(const Wait& wait, const std::string& request,
                                const std::function<Messages(Messages)>& decide) {
  const auto channel = wait.channel;
  const auto round = tag(channel);
  const auto children = tree::children_of(rank_, size_);
  auto requests = line_for(rank_, request);
  await_children(wait, [&, next = children.begin()]() mutable {
    for (; next != children.end(); ++next) {
      const auto bundle = store_.receive(key(channel, "request", *next), round);
      if (!bundle) return false;
      requests += *bundle;
    }
    return true;
  });
  require_nobody_left(channel);  // A rank that has given up has told its caller so.
  if (rank_ == 0) return pass_down(channel, decide_bundle(requests, size_, decide));

  store_.send(key(channel, "request", rank_), round, requests);
  std::optional<std::string> answers;
  await(
      wait,
      [&] { return (answers = store_.receive(key(channel, "answer", rank_), round)).has_value(); },
      [&] { return find_absent(channel); });
  auto own = pass_down(channel, answers.value_or(""));
  // The answer goes last, as `linger` waits for that.
  for (const auto* name : {"request", "answer"}) store_.remove(key(channel, name, rank_));
  return own;
}

std::string Messenger::pass_down(Channel channel, std::string_view answers) {
  std::string own;
  std::string for_all;
  std::map<std::size_t, std::string> by_child;
  for_each_line(answers, [&](auto rank, auto answer) {
    if (!rank) for_all = line_for(rank, answer);
    if (rank.value_or(rank_) == rank_) {
      own = answer;
    } else {
      by_child[tree::child_towards(rank_, rank.value_or(0))] += line_for(rank, answer);
    }
  });
  for (const auto child : tree::children_of(rank_, size_))
    store_.send(key(channel, "answer", child), tag(channel), for_all + by_child[child]);
  ++rounds_.at(index_of(channel));
  return own;
}

void Messenger::await_rank(std::size_t rank, const std::function<bool()>& is_done) {
  await({Channel::caller, "the fetching of a file", [] {}}, is_done,
        [&] { return list_ranks({rank}); });
}

void Messenger::send(std::size_t to, const std::string& text) {
  const auto mailbox = key(cat("bytes/", rank_, '/', to));
  store_.send(mailbox + "/text", id_, text);
  store_.set(mailbox, id_);
  await_rank(to, [&] { return !store_.get(mailbox); });
}

std::string Messenger::receive(std::size_t from) {
  const auto mailbox = key(cat("bytes/", from, '/', rank_));
  await_rank(from, [&] { return store_.get(mailbox, id_).has_value(); });
  auto text = store_.receive(mailbox + "/text", id_).value_or("");
  store_.remove(mailbox + "/text");
  store_.remove(mailbox);
  return text;
}

void Messenger::announce_wait(Step step) { store_.set(key("awaited"), cat(id_, ' ', step, ' ')); }

bool Messenger::is_awaited(Step step) {
  return store_.get(key("awaited"), cat(id_, ' ', step, ' ')).has_value();
}

void Messenger::call_vote() { store_.set(key("vote"), tag(Channel::vote)); }

bool Messenger::is_vote_called() { return store_.get(key("vote"), tag(Channel::vote)).has_value(); }

}  // namespace stepkeep
