#include "save/stages.hpp"

#include <boost/describe/enum.hpp>
#include <future>

#include "base/interrupt.hpp"
#include "ranks/item_part.hpp"
#include "settings/validate.hpp"

namespace stepkeep {

BOOST_DESCRIBE_STRUCT(SaveTarget::Place, (), (staged, destination, is_skipped, is_saved))
BOOST_DESCRIBE_STRUCT(Originals, (), (folders, kept_apart))
BOOST_DESCRIBE_STRUCT(SaveOrders, (),
                      (is_unfinished, must_retry, place, lanes, has_writers, wants_outlines,
                       assignments, host_share, firsts, originals))
BOOST_DESCRIBE_STRUCT(SaveRequest, (),
                      (is_unfinished, holdings, host, samples, presumed, own,
                       has_unchanged_tensors))
BOOST_DESCRIBE_ENUM(Sharing, replicated, per_rank, per_position, partitioned)
BOOST_DESCRIBE_STRUCT(ItemRecord, (),
                      (parts, sharing, sliced, weights, optimizer, trainable_only, frozen_weights,
                       contract, identity, options, slice_index, nan_at_start, is_optional,
                       variants))
BOOST_DESCRIBE_STRUCT(FileRecord, (), (bytes, xxh128, sha256))
BOOST_DESCRIBE_STRUCT(Contribution, (),
                      (items, files, unhealthy, outlines, variants, unshared, why_called_off))

namespace {

constexpr std::string_view overlap_called_off =
    "training went on without on_before_optimizer_step, while mode=overlap was copying this step";
constexpr std::string_view frozen_weights_changed =
    "frozen weights that trainable_only has left out of it may have changed";

}  // namespace

SavePlan SaveStages::plan(SaveJob& job, SaveTarget& target, std::optional<SavePlan> last) {
  SavePlan plan;
  auto failure = job.failure;
  try {
    if (!failure) plan = request_for(job);
  } catch (...) {
    failure = std::current_exception();
  }
  plan.destination = target.root() / job.manifest.folder;
  if (last) {
    plan.layout = std::move(last->layout);
    plan.slice_indexes = std::move(last->slice_indexes);
  }
  if (job.is_periodic && last && !ranks_.is_alone() && settings_.mode != Mode::sync &&
      settings_.on_existing != OnExisting::skip) {
    // Other ranks may presume their orders, and then take this round in the background.
    auto terms = std::move(plan.round.terms);
    plan.round = target.round(plan.round.name);
    plan.round.terms = std::move(terms);
    // Writers need the folder, which only the orders name. Nor is it known before them which of its
    // own state a rank must write, so it goes ahead only with a copy of all that.
    if (!failure && !job.is_unfinished && job.writers.empty() && job.own.is_copy() &&
        plan.request.holdings == last->request.holdings) {
      plan.request.presumed = last->orders.assignments;
      plan.orders = std::move(last->orders);
      return plan;
    }
  }
  plan.round.is_on_callers_thread = true;
  plan = exchange_save_plan(std::move(plan), target, failure);
  const auto& place = plan.orders.place;
  if (!place.destination.empty()) plan.destination = target.root() / place.destination;
  if (!place.staged.empty()) ranks_.set_host_share(plan.orders.host_share);
  return plan;
}

SavePlan SaveStages::request_for(SaveJob& job) const {
  const auto& manifest = job.manifest;
  SavePlan plan{.manifest = manifest,
                .has_writers = !job.writers.empty(),
                .began = environment_.now(),
                .request = {job.is_unfinished, holdings_of(job.items, ranks_.rank_info())}};
  plan.request.has_unchanged_tensors = std::ranges::any_of(
      job.items, [](const auto& item) { return !item.unchanged.tensors.empty(); });
  if (ranks_.is_alone()) return plan;
  plan.round.terms = {{"step", manifest.step},         {"folder", manifest.folder},
                      {"partial", manifest.partial},   {"settings", shared_settings(settings_)},
                      {"contract", manifest.contract}, {"items", item_terms(job.items)}};
  plan.request.host = this_host();
  job.own = OwnState(job.items, plan.request.holdings, ranks_.rank_info(), ranks_.threads());
  plan.request.own = job.own.report();
  if (!replicas_agree_) plan.request.samples = sample_parameters(job.items);
  return plan;
}

SavePlan SaveStages::exchange_save_plan(SavePlan plan, SaveTarget& target,
                                        const std::exception_ptr& failure) {
  const auto report = [&] {
    if (failure) std::rethrow_exception(failure);
    return plan.request;
  };
  plan.orders = ranks_.scatter(plan.round, report,
                               [&](auto all) { return give_orders(std::move(all), plan, target); });
  // Before training, parts of a model may be equal by chance.
  if (!plan.orders.place.staged.empty()) replicas_agree_ = plan.step() > 0;
  return plan;
}

std::vector<SaveOrders> SaveStages::give_orders(std::vector<SaveRequest> requests, SavePlan& plan,
                                                SaveTarget& target) const {
  std::vector<Holdings> holdings;
  std::vector<Host> hosts;
  std::vector<Samples> samples;
  std::vector<OwnDigestsByItem> own_digests;
  for (auto& request : requests) {
    holdings.push_back(std::move(request.holdings));
    hosts.push_back(std::move(request.host));
    samples.push_back(std::move(request.samples));
    own_digests.push_back(std::move(request.own));
  }
  const bool is_unfinished = std::ranges::any_of(requests, &SaveRequest::is_unfinished);
  auto assignments = assign(holdings);
  for (std::size_t rank = 0; rank < requests.size(); ++rank) {
    const auto& presumed = requests[rank].presumed;
    if (presumed && (is_unfinished || presumed != assignments[rank])) return {{.must_retry = true}};
  }
  if (is_unfinished) return {{.is_unfinished = true}};
  require_equal_replicas(samples);
  const auto place = target.stage(plan.manifest);
  if (place.is_skipped) return {{.place = place}};
  const auto last_layout = std::exchange(plan.layout, layout_digest(holdings));
  const bool has_same_layout = last_layout == plan.layout;
  if (!has_same_layout) plan.slice_indexes.clear();
  const auto shares = shares_of(hosts);
  auto firsts = find_differing_firsts(own_digests);
  const auto originals = std::ranges::any_of(requests, &SaveRequest::has_unchanged_tensors)
                             ? target.originals()
                             : Originals();
  std::vector<SaveOrders> orders;
  orders.reserve(assignments.size());
  for (auto& own : assignments) {
    orders.push_back({.place = place,
                      .lanes = lanes_of(settings_, shares[0]),
                      .has_writers = plan.has_writers && target.is_shared_folder(),
                      .wants_outlines = !has_same_layout,
                      .assignments = std::move(own),
                      .host_share = shares[orders.size()],
                      .firsts = std::move(firsts[orders.size()]),
                      .originals = originals});
  }
  return orders;
}

std::shared_ptr<Snapshot> SaveStages::prepare_snapshot(SaveJob job, const SavePlan& plan,
                                                       SaveTarget& target, StagingBuffer& memory,
                                                       bool streams) const {
  const auto& orders = plan.orders;
  auto snapshot = std::make_shared<Snapshot>();
  snapshot->step = plan.step();
  snapshot->overlaps = job.overlaps;
  snapshot->frozen = std::move(job.frozen);
  try {
    auto folder = target.root() / orders.place.staged;
    if (plan.has_writers && target.is_shared_folder()) {
      target.enter(folder);
    } else if (plan.has_writers) {
      folder =
          snapshot->written_files.emplace(environment_.disk, std::filesystem::temp_directory_path())
              .folder();
    }
    for (const auto& [write, sharing] : job.writers) {
      const bool is_first = sharing == Sharing::replicated
                                ? ranks_.is_main()
                                : orders.assignments.is_first_of_position;
      if (is_first || sharing == Sharing::per_rank) write(folder);
    }
    for (auto& item : job.items) {
      if (!item.is_common()) item.assignment = orders.assignments.items.at(item.name);
      item.is_alike_everywhere = !orders.assignments.unlike.contains(item.name);
    }
    const auto layout = layout_for(settings_, orders.lanes, ranks_.rank_info());
    auto files = plan_files(std::move(job.items), layout);
    if (plan.request.presumed) {
      snapshot->own = std::move(job.own);
    } else {
      plan_variants(std::move(job.own).variants(orders.firsts), layout, files);
    }
    auto settings = settings_;
    if (streams) settings.mode = Mode::sync;
    snapshot->writer =
        std::make_unique<CheckpointWriter>(std::move(files), settings, memory, ranks_.host_share());
  } catch (...) {
    snapshot->failure = std::current_exception();
  }
  return snapshot;
}

SavePlan SaveStages::confirm_presumed_orders(SavePlan plan, SaveTarget& target) {
  if (!plan.request.presumed) return plan;
  return exchange_save_plan(std::move(plan), target, nullptr);
}

std::optional<Published> SaveStages::write_and_publish(SavePlan& plan, Snapshot& snapshot,
                                                       SaveTarget& target) {
  // All ranks have joined this save, so it will end, and is worth waiting for.
  const auto delaying = signal_delay_.hold();
  // One rank's writer could otherwise change another's files after they were hashed.
  if (plan.orders.has_writers)
    ranks_.on_all(target.round(cat("the writers of step ", plan.step())), [] {});
  double idle_seconds = 0;
  const auto write = [&] {
    if (snapshot.failure) std::rethrow_exception(snapshot.failure);
    const auto folder = target.root() / plan.orders.place.staged;
    target.enter(folder);
    auto written = snapshot.writer->write(environment_.disk, folder, plan.orders.originals);
    write_late_variants(plan, snapshot, folder, written);
    if (snapshot.frozen &&
        snapshot.frozen->have_changed(thread_count(settings_.threads, plan.orders.host_share)))
      written.why_called_off = frozen_weights_changed;
    idle_seconds = await_trainer(snapshot);
    if (snapshot.writer->pipeline().is_called_off() && written.why_called_off.empty())
      written.why_called_off = overlap_called_off;
    if (snapshot.written_files)
      snapshot.written_files->copy_into(folder, settings_.verify == Verify::sha256, written);
    snapshot.written_files.reset();
    target.leave(folder);
    if (!plan.orders.wants_outlines) written.outlines.clear();
    return written;
  };
  using Outcome = std::tuple<std::string, std::uint64_t, std::string>;
  const auto publish = [&](std::vector<Contribution> written) {
    for (const auto& each : written) {
      if (!each.why_called_off.empty()) return Outcome{each.why_called_off, 0, ""};
    }
    const auto manifest = target.publish(std::move(written), plan.slice_indexes);
    return Outcome{"", manifest.bytes(), manifest.unhealthy};
  };
  auto [why_called_off, bytes, unhealthy] =
      ranks_.gather(target.round(cat("the commit of step ", plan.step())), write, publish);
  if (why_called_off == frozen_weights_changed) has_met_changed_weights_ = true;
  plan.why_called_off = std::move(why_called_off);
  if (!plan.why_called_off.empty()) return std::nullopt;
  return Published{target.root() / plan.orders.place.destination, bytes, std::move(unhealthy),
                   environment_.now() - plan.began, idle_seconds};
}

void SaveStages::write_late_variants(const SavePlan& plan, Snapshot& snapshot, const Path& folder,
                                     Contribution& written) const {
  CheckpointPlan files;
  plan_variants(std::move(snapshot.own).variants(plan.orders.firsts),
                layout_for(settings_, plan.orders.lanes, ranks_.rank_info()), files);
  if (files.variants.empty()) return;
  StagingBuffer memory;
  CheckpointWriter writer(std::move(files), settings_, memory, plan.orders.host_share);
  [[maybe_unused]] const auto copying =
      std::async(std::launch::async, [&] { writer.pipeline().snapshot(); });
  auto late = writer.write(environment_.disk, folder);
  written.variants = std::move(late.variants);
  written.files.merge(late.files);
  if (written.unhealthy.empty()) written.unhealthy = std::move(late.unhealthy);
}

/// This rank's trainer may be stuck in a collective call until another rank's `wait` returns, or
/// until a signal ends it. The overlap must then be checked without it.
double SaveStages::await_trainer(const Snapshot& snapshot) const {
  auto& pipeline = snapshot.writer->pipeline();
  const auto began = environment_.now();
  while (!pipeline.await_check(Interrupt::interval)) {
    if (signal_delay_.is_pending() ||
        (!ranks_.is_alone() && ranks_.messenger().is_awaited(snapshot.step)))
      pipeline.check_overlap();
  }
  return snapshot.overlaps ? environment_.now() - began : 0;
}

}  // namespace stepkeep
