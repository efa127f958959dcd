#include "run/pending_save.hpp"

#include <boost/describe/enum.hpp>

#include "ranks/same_folder.hpp"

namespace stepkeep {

BOOST_DESCRIBE_STRUCT(SaveOrders, (),
                      (is_unfinished, is_skipped, is_saved, staged, lanes, has_writers, assignments,
                       host_share))
BOOST_DESCRIBE_STRUCT(SaveRequest, (), (is_unfinished, holdings, host, samples))
BOOST_DESCRIBE_ENUM(Sharing, replicated, per_rank, per_position, partitioned)
BOOST_DESCRIBE_STRUCT(ItemPart, (), (owner, tensors, value))
BOOST_DESCRIBE_STRUCT(ItemRecord, (),
                      (parts, sharing, sliced, weights, trainable_only, frozen_weights, contract,
                       options))
BOOST_DESCRIBE_STRUCT(Contribution, (), (items, files, checksums, unhealthy))

const SaveOrders& PendingSave::begin(const std::function<SaveJob()>& prepare) {
  Round round{"a save"};
  const auto report = [&] {
    job_ = prepare();
    const auto& manifest = job_.manifest;
    if (!run_.ranks.is_alone()) {
      round.terms = {{"step", manifest.step},         {"folder", manifest.folder},
                     {"partial", manifest.partial},   {"settings", shared_settings(run_.settings)},
                     {"contract", manifest.contract}, {"items", item_terms(job_.items)}};
    }
    const auto rank_info = run_.ranks.rank_info();
    SaveRequest request{job_.is_unfinished, holdings_of(job_.items, rank_info)};
    if (run_.ranks.is_alone()) return request;
    request.host = this_host();
    if (!run_.replicas_agree) request.samples = sample_parameters(job_.items);
    return request;
  };
  orders_ =
      run_.ranks.scatter(round, report, [&](auto all) { return give_orders(std::move(all)); });
  if (orders_.staged.empty()) return orders_;
  run_.host_share = orders_.host_share;
  run_.replicas_agree = step() > 0;  // Before training, parts of a model may be equal by chance.
  return orders_;
}

std::vector<SaveOrders> PendingSave::give_orders(std::vector<SaveRequest> requests) {
  std::vector<Holdings> holdings;
  std::vector<Host> hosts;
  std::vector<Samples> samples;
  for (auto& request : requests) {
    if (request.is_unfinished) return {{.is_unfinished = true}};
    holdings.push_back(std::move(request.holdings));
    hosts.push_back(std::move(request.host));
    samples.push_back(std::move(request.samples));
  }
  require_equal_replicas(samples);
  began_ = run_.environment.now();
  const auto& [entry, mode, folder] = staged_.emplace(history_.stage(job_.manifest));
  if (mode == PublishMode::skip) {
    return {{.is_skipped = true, .is_saved = entry.step() == step() && !entry.manifest.partial}};
  }
  const auto shares = shares_of(hosts);
  std::vector<SaveOrders> orders;
  for (auto& assignments : assign(holdings)) {
    orders.push_back({.staged = folder.filename(),
                      .lanes = lanes_of(run_.settings, shares[0]),
                      .has_writers = !job_.writers.empty(),
                      .assignments = std::move(assignments),
                      .host_share = shares[orders.size()]});
  }
  return orders;
}

void PendingSave::plan(StagingBuffer& buffer) try {
  // What the caller has lent goes back on the caller's thread, also if this fails.
  auto items = std::exchange(job_.items, {});
  const auto writers = std::exchange(job_.writers, {});
  const auto folder = run_.settings.dir / orders_.staged;
  if (!run_.ranks.is_main()) {
    began_ = run_.environment.now();
    require_visible(run_.disk, folder);
  }
  for (const auto& [write, sharing] : writers) {
    const bool is_first = sharing == Sharing::replicated ? run_.ranks.is_main()
                                                         : orders_.assignments.is_first_of_position;
    if (is_first || sharing == Sharing::per_rank) write(folder);
  }
  for (auto& item : items) {
    if (!item.is_common()) item.assignment = orders_.assignments.items.at(item.name);
  }
  writer_ = std::make_unique<CheckpointWriter>(
      plan_for(std::move(items), run_.settings, orders_.lanes, run_.ranks.rank_info()),
      run_.settings, buffer, run_.host_share);
} catch (...) {
  if (run_.ranks.is_alone()) throw;
  // This rank keeps in step, and all fail at the commit.
  failure_ = std::current_exception();
}

/// This rank's trainer may be stuck in a collective call until another rank's `wait` returns. The
/// overlap must then be checked without it.
void PendingSave::await_trainer() {
  const auto before = seconds();
  while (!pipeline()->await_check(Interrupt::interval)) {
    if (!run_.ranks.is_alone() && run_.ranks.messenger().is_awaited(step()))
      pipeline()->check_overlap();
  }
  if (job_.overlap) idle_seconds_ = seconds() - before;
}

Event PendingSave::commit() try {
  // One rank's writer could otherwise change another's files after they were hashed.
  if (orders_.has_writers)
    run_.ranks.on_all({cat("the writers of step ", step()), {}, Channel::background}, [] {});
  const auto write = [&] {
    if (failure_) std::rethrow_exception(failure_);
    const auto folder = run_.settings.dir / orders_.staged;
    auto written = writer_->write(run_.disk, folder);
    await_trainer();
    // Where hosts cache a shared folder, each must flush its own entries.
    if (!run_.ranks.is_main()) run_.disk.sync_folder(folder);
    return written;
  };
  const auto publish = [&](std::vector<Contribution> written) {
    const auto manifest = history_.publish(staged_.value(), std::move(written));
    is_published_ = true;
    run_.reporter.attempt(step(), run_.settings.dir,
                          [&] { repository_.update_pointer(run_.settings.pointer); });
    return std::pair(manifest.bytes(), manifest.unhealthy);
  };
  const auto [bytes, unhealthy] = run_.ranks.gather(
      {cat("the commit of step ", step()), {}, Channel::background}, write, publish);
  if (!unhealthy.empty()) {
    run_.reporter.post({Event::Kind::warning, step(), destination(),
                        cat("marked unhealthy: there is ", unhealthy)});
  }
  return {Event::Kind::committed, step(), destination(), "", bytes, seconds()};
} catch (...) {
  if (writer_) pipeline()->abort(std::current_exception());  // The snapshot may wait for room.
  abandon();
  throw;
}

void PendingSave::clean_up() {
  if (staged_) history_.clean_up_after(*staged_);
}

void PendingSave::abandon() noexcept {
  if (staged_ && !is_published_) repository_.folder().abandon(staged_->folder);
}

}  // namespace stepkeep
