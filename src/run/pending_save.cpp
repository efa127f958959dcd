#include "run/pending_save.hpp"

#include <boost/describe/enum.hpp>

namespace stepkeep {

BOOST_DESCRIBE_STRUCT(SaveTarget::Place, (), (staged, destination, is_skipped, is_saved))
BOOST_DESCRIBE_STRUCT(SaveOrders, (),
                      (is_unfinished, is_put_off, place, lanes, has_writers, wants_outlines,
                       assignments, host_share))
BOOST_DESCRIBE_STRUCT(SaveRequest, (), (is_unfinished, holdings, host, samples, presumed))
BOOST_DESCRIBE_ENUM(Sharing, replicated, per_rank, per_position, partitioned)
BOOST_DESCRIBE_STRUCT(ItemPart, (), (owner, tensors, value, rank))
BOOST_DESCRIBE_STRUCT(ItemRecord, (),
                      (parts, sharing, sliced, weights, trainable_only, frozen_weights, contract,
                       options, slice_index, nan_at_start))
BOOST_DESCRIBE_STRUCT(Contribution, (), (items, files, checksums, unhealthy, outlines))

const SaveOrders& PendingSave::begin(const std::function<SaveJob()>& prepare, bool is_periodic) {
  std::exception_ptr failure;
  try {
    prepare_request(prepare);
  } catch (...) {
    failure = std::current_exception();
  }
  const auto& settings = run_.settings;
  destination_ = job_.manifest.folder;
  if (is_periodic && last_ && !run_.ranks.is_alone() && settings.mode != Mode::sync &&
      settings.on_existing != OnExisting::skip) {
    auto terms = std::move(meeting_.terms);
    meeting_ = target_->round(meeting_.name);
    meeting_.terms = std::move(terms);
    // Writers need the folder, which only the orders name.
    if (!failure && !job_.is_unfinished && job_.writers.empty() &&
        request_.holdings == last_->holdings) {
      request_.presumed = last_->orders.assignments;
      return orders_ = last_->orders;
    }
  }
  meeting_.is_on_callers_thread = true;
  meet(failure);
  if (!orders_.place.destination.empty()) destination_ = orders_.place.destination;
  if (!orders_.place.staged.empty()) run_.host_share = orders_.host_share;
  return orders_;
}

void PendingSave::prepare_request(const std::function<SaveJob()>& prepare) {
  job_ = prepare();
  began_ = run_.environment.now();
  request_ = {job_.is_unfinished, holdings_of(job_.items, run_.ranks.rank_info())};
  if (run_.ranks.is_alone()) return;
  const auto& manifest = job_.manifest;
  meeting_.terms = {{"step", manifest.step},         {"folder", manifest.folder},
                    {"partial", manifest.partial},   {"settings", shared_settings(run_.settings)},
                    {"contract", manifest.contract}, {"items", item_terms(job_.items)}};
  request_.host = this_host();
  if (!run_.replicas_agree) request_.samples = sample_parameters(job_.items);
}

void PendingSave::meet(const std::exception_ptr& failure) {
  const auto report = [&] {
    if (failure) std::rethrow_exception(failure);
    return request_;
  };
  orders_ =
      run_.ranks.scatter(meeting_, report, [&](auto all) { return give_orders(std::move(all)); });
  // Before training, parts of a model may be equal by chance.
  if (!orders_.place.staged.empty()) run_.replicas_agree = step() > 0;
}

std::vector<SaveOrders> PendingSave::give_orders(std::vector<SaveRequest> requests) {
  std::vector<Holdings> holdings;
  std::vector<Host> hosts;
  std::vector<Samples> samples;
  for (auto& request : requests) {
    holdings.push_back(std::move(request.holdings));
    hosts.push_back(std::move(request.host));
    samples.push_back(std::move(request.samples));
  }
  const bool is_unfinished = std::ranges::any_of(requests, &SaveRequest::is_unfinished);
  auto assignments = assign(holdings);
  for (std::size_t rank = 0; rank < requests.size(); ++rank) {
    const auto& presumed = requests[rank].presumed;
    if (!presumed || (!is_unfinished && presumed == assignments[rank])) continue;
    target_->ask_again();
    return {{.is_put_off = true}};
  }
  if (is_unfinished) return {{.is_unfinished = true}};
  require_equal_replicas(samples);
  const auto place = target_->stage(job_.manifest);
  if (place.is_skipped) return {{.place = place}};
  record_.layout = layout_digest(holdings);
  const bool has_same_layout = last_ && last_->layout == record_.layout;
  if (has_same_layout) record_.slice_indexes = std::move(last_->slice_indexes);
  const auto shares = shares_of(hosts);
  std::vector<SaveOrders> orders;
  orders.reserve(assignments.size());
  for (auto& own : assignments) {
    orders.push_back({.place = place,
                      .lanes = lanes_of(run_.settings, shares[0]),
                      .has_writers = !job_.writers.empty() && target_->is_shared_folder(),
                      .wants_outlines = !has_same_layout,
                      .assignments = std::move(own),
                      .host_share = shares[orders.size()]});
  }
  return orders;
}

void PendingSave::plan(StagingBuffer& buffer, bool streams) try {
  // What the caller has lent goes back on the caller's thread, also if this fails.
  auto items = std::exchange(job_.items, {});
  const auto writers = std::exchange(job_.writers, {});
  auto folder = target_->root() / orders_.place.staged;
  if (!writers.empty() && target_->is_shared_folder()) {
    target_->enter(folder);
  } else if (!writers.empty()) {
    folder = written_files_.emplace(run_.disk, std::filesystem::temp_directory_path()).folder();
  }
  for (const auto& [write, sharing] : writers) {
    const bool is_first = sharing == Sharing::replicated ? run_.ranks.is_main()
                                                         : orders_.assignments.is_first_of_position;
    if (is_first || sharing == Sharing::per_rank) write(folder);
  }
  for (auto& item : items) {
    if (!item.is_common()) item.assignment = orders_.assignments.items.at(item.name);
  }
  auto settings = run_.settings;
  if (streams) settings.mode = Mode::sync;
  writer_ = std::make_unique<CheckpointWriter>(
      plan_for(std::move(items), run_.settings, orders_.lanes, run_.ranks.rank_info()), settings,
      buffer, run_.host_share);
} catch (...) {
  if (run_.ranks.is_alone() && target_->success() == Event::Kind::committed) throw;
  // This rank keeps in step, and all fail at the commit. There a local save only warns.
  failure_ = std::current_exception();
}

/// This rank's trainer may be stuck in a collective call until another rank's `wait` returns, or
/// until a signal ends it. The overlap must then be checked without it.
void PendingSave::await_trainer() {
  const auto before = seconds();
  while (!pipeline()->await_check(Interrupt::interval)) {
    if (run_.signal_delay.is_pending() ||
        (!run_.ranks.is_alone() && run_.ranks.messenger().is_awaited(step())))
      pipeline()->check_overlap();
  }
  if (job_.overlap) idle_seconds_ = seconds() - before;
}

Contribution PendingSave::write() {
  if (failure_) std::rethrow_exception(failure_);
  const auto folder = target_->root() / orders_.place.staged;
  target_->enter(folder);
  auto written = writer_->write(run_.disk, folder);
  await_trainer();
  if (written_files_) written_files_->copy_into(folder, written);
  written_files_.reset();
  target_->leave(folder);
  if (!orders_.wants_outlines) written.outlines.clear();
  return written;
}

Event PendingSave::commit() try {
  if (request_.presumed) meet(nullptr);
  if (orders_.is_put_off) {
    if (writer_) pipeline()->abort(std::make_exception_ptr(std::exception()));
    return {Event::Kind::skipped, step(), destination(), std::string(why_put_off)};
  }
  // All ranks have joined this save, so it will end, and is worth waiting for.
  const auto delaying = run_.signal_delay.hold();
  // One rank's writer could otherwise change another's files after they were hashed.
  if (orders_.has_writers)
    run_.ranks.on_all(target_->round(cat("the writers of step ", step())), [] {});
  const auto publish = [&](std::vector<Contribution> written) {
    const auto manifest = target_->publish(std::move(written), record_.slice_indexes);
    return std::pair(manifest.bytes(), manifest.unhealthy);
  };
  const auto [bytes, unhealthy] = run_.ranks.gather(
      target_->round(cat("the commit of step ", step())), [&] { return write(); }, publish);
  record_.holdings = std::move(request_.holdings);
  record_.orders = orders_;
  unhealthy_ = unhealthy;
  const auto path = target_->root() / orders_.place.destination;
  if (!unhealthy.empty()) {
    run_.reporter.post(
        {Event::Kind::warning, step(), path, cat("marked unhealthy: there is ", unhealthy)});
  }
  return {target_->success(), step(), path, "", bytes, seconds()};
} catch (...) {
  if (writer_) pipeline()->abort(std::current_exception());  // The snapshot may wait for room.
  target_->abandon();
  throw;
}

}  // namespace stepkeep
