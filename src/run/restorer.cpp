#include "run/restorer.hpp"

#include "format/keywords.hpp"
#include "policy/keep_live.hpp"
#include "ranks/host_share.hpp"
#include "ranks/same_folder.hpp"
#include "run/choose.hpp"
#include "weights/exported_names.hpp"

namespace stepkeep {

boost::json::object Restorer::terms(const Scope& scope) const {
  if (run_.ranks.is_alone()) return {};
  boost::json::object items;
  const auto contracts = run_.items.contracts(scope);
  for (const auto& [name, sharing] : run_.items.sharing(scope)) {
    items[name] = {{"sharing", to_string(sharing)}, {"contract", contracts.at(name)}};
  }
  return {
      {"settings", shared_settings(run_.settings)}, {"contract", run_.contract}, {"items", items}};
}

void Restorer::note_starting_weights() {
  if (!run_.state.is(Lifecycle::created) || run_.state.is_half_restored()) return;
  for (const auto& name : run_.items.names({}))
    run_.items.note_starting_weights(name, run_.threads());
}

std::vector<std::string> Restorer::dropped_items(const Entry& entry, const Scope& scope) {
  auto dropped = run_.items.dropped(scope, entry.manifest);
  // What another run holds is in no danger from this one's retention.
  if (!dropped.empty() && entry.tier != Entry::local_tier &&
      !contains(engine_.view_home().catalog().history, entry))
    dropped.clear();
  return dropped;
}

std::optional<Lookup> Restorer::look_for_a_start() {
  const auto& settings = run_.settings;
  const auto view = engine_.repository().lock_and_view();
  const auto keyword = keyword_of(settings.resume);
  const bool is_empty = view.catalog().is_empty();
  const bool may_be_fresh = keyword == Keyword::automatic || keyword == Keyword::best;
  if (keyword != Keyword::never && !(may_be_fresh && is_empty)) return view.find(settings.resume);
  if (is_empty && !settings.init_from.empty())
    return RunView::find_at(run_.environment, settings.init_from);
  run_.state.require_untrained();
  run_.items.require_valid(run_.scope());
  engine_.history().start_afresh();
  return std::nullopt;
}

Start Restorer::resume() {
  engine_.wait();
  note_starting_weights();  // Also without `trainable_only`, which any later save may ask for.
  run_.ranks.broadcast({"on_train_begin", terms(run_.scope())}, [&] {
    engine_.repository().lock(HomeTier::Purpose::train);
    engine_.history().require_free_names();
    engine_.repository().take_over_mirror();
  });
  require_same_folder(run_.ranks, run_.disk, run_.settings.dir);
  run_.host_share = run_.ranks.scatter({"on_train_begin"}, this_host, shares_of);
  resumed_local_save_.clear();
  if (run_.state.position().is_chosen_start) return last_restore_;
  const Settle settle = [&](const Origin& origin) {
    require_nothing_dropped(dropped_items(origin.entry, run_.scope()));
    engine_.history().continue_from(origin);
  };
  if (auto start = resume_from_nodes(settle)) return std::move(*start);
  std::optional<Lookup> lookup;
  if (run_.ranks.broadcast({"on_train_begin"},
                           [&] { return (lookup = look_for_a_start()).has_value(); })) {
    return load(lookup.value_or(Lookup{}), run_.scope(), settle);
  }
  for (const auto& name : run_.items.names({})) run_.items.note_non_finite(name, run_.threads());
  engine_.start_over();
  run_.state.started_afresh(run_.environment.now());
  return {};
}

Start Restorer::restore(const std::string& which, const RestoreOptions& options) {
  save_before_loading();
  const auto scope = run_.scope(options.skip, options.trainable_only);
  if (scope.trainable_only) note_starting_weights();
  Lookup lookup;
  run_.ranks.broadcast({cat("restore ", quote(which)), terms(scope)},
                       [&] { lookup = engine_.repository().view().find(which); });
  return load(lookup, scope, {}, options.rename);
}

Start Restorer::rollback(const std::string& which) {
  engine_.wait();
  note_starting_weights();
  Lookup lookup;
  run_.ranks.broadcast({cat("rollback ", quote(which)), terms(run_.scope())},
                       [&] { lookup = engine_.repository().lock_and_view().find(which); });
  auto start = load(lookup, run_.scope(), [&](const Origin& origin) {
    engine_.history().roll_back(origin);
    engine_.repository().update_pointer(run_.settings.pointer);
  });
  engine_.update_mirror();
  return start;
}

void Restorer::save_before_loading() {
  const auto& state = run_.state;
  engine_.wait();
  if (!state.is(Lifecycle::training) || state.is_half_restored() || !saver_.has_unsaved_step())
    return;
  if (!run_.settings.save_final || state.is(Phase::updating)) {
    run_.report_skipped(state.step(), cat("other weights are being loaded, and ",
                                          run_.settings.save_final ? "an update is half done"
                                                                   : "save_final=false"));
    return;
  }
  try {
    if (!saver_.secure_step(StepSaver::Occasion::before_loading)) engine_.throw_unresolved();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unhealthy) throw;  // NaN is a reason to load, not to wait.
  }
}

Origin Restorer::read_checkpoint(const Lookup& lookup, const Scope& scope, SavedItems& saved) {
  const auto rank_info = run_.ranks.rank_info();
  const auto needs = run_.items.needs(scope);
  const Contract contract{.pinned = run_.contract, .items = run_.items.contracts(scope)};
  std::set<std::int64_t> positions;
  run_.ranks.gather(
      {"the choice of a checkpoint"}, [&] { return rank_info.position; },
      [&](const auto& all) { positions.insert(all.begin(), all.end()); });
  std::vector<std::string> accepted;
  const auto check_manifest = [&](const Entry& entry) {
    run_.items.require_valid(scope, entry.manifest);
    require_world(entry, rank_info.size, run_.settings.on_world_change);
    accepted = require_contract(entry, contract, run_.settings.accept_changes);
    if (const auto absent = lacking(entry.manifest, needs); !absent.empty()) {
      fail(ErrorCode::state_mismatch, "cannot restore ", entry.path, ": ", absent, ". ",
           way_around_lacking);
    }
    for (const auto& name : needs.items) require_positions(entry, name, positions);
  };
  const auto read = [&](const Entry& entry) {
    auto& reader = reader_.emplace(run_.disk, entry, run_.settings.verify);
    if (lookup.is_local)
      reader.files().fetch_absent_with(
          [this](const std::string& name) { missed_files_.insert(name); });
    reader.files().keep_downloads(snapshot_budget(run_.settings, run_.host_share));
    reader.verify(run_.threads(), run_.interrupt.while_reading(), rank_info);
    saved.clear();
    for (const auto& [name, sharing] : run_.items.sharing(scope)) {
      if (!entry.manifest.items.contains(name)) continue;  // A companion item.
      const auto owner = saved_owner(entry.manifest, name, sharing, rank_info);
      const auto first = entry.manifest.items.at(name).parts.at(0).owner;
      saved.emplace(
          name, SavedItem{reader.item_on_demand(name, owner.value_or(first)), owner.has_value()});
    }
  };
  auto origin = choose(run_, engine_.repository(), lookup, {needs, check_manifest, read});
  const auto& entry = origin.entry;
  if (!accepted.empty()) run_.warn(entry, describe_accepted(accepted));
  if (!entry.is_healthy()) run_.warn(entry, why_unfit(entry, {}));
  return origin;
}

Start Restorer::load(const Lookup& lookup, const Scope& scope, const Settle& settle,
                     const Renames& rename) {
  auto& items = run_.items;
  items.require_some(scope);
  auto kept = kept_options(items.options(), run_.settings.keep_live);
  SavedItems saved;
  const OnExit close_files([&] { reader_.reset(); });
  const auto origin = read_checkpoint(lookup, scope, saved);
  const auto& entry = origin.entry;
  const auto& manifest = entry.manifest;
  Start start{manifest.step,   manifest.epoch, entry.path, manifest.progress, manifest.metadata, {},
              manifest.metrics};

  std::set<std::string> used_rules;
  for (auto& [name, item] : saved)
    rename_item(item.state, manifest.items.at(name), rename, used_rules);
  warn_of_unused(rename, used_rules, [&](std::string text) { run_.warn(entry, std::move(text)); });

  Load checked;
  std::vector<std::string> left_out;
  const auto check = [&] {
    auto unused = check_items(checked, origin, scope, saved, kept);
    left_out = std::move(unused.left_out);
    return std::move(unused.for_other_ranks);
  };
  auto dropped = run_.ranks.gather({"the check of a checkpoint"}, check, [&](const auto& by_rank) {
    require_a_rank_for_each(entry, by_rank);
    if (settle) settle(origin);
    // An item that the setting skips is given up, whatever this one restore skips.
    auto unwanted = scope;
    std::ranges::copy(run_.settings.skip, std::back_inserter(unwanted.skip));
    return dropped_items(entry, unwanted);
  });
  if (settle) engine_.start_over();
  run_.state.settled();
  apply(checked);
  note_options(entry, saved, kept);
  for (const auto& [name, item] : saved) {
    if (entry.is_healthy()) items.note_non_finite(name, run_.threads());
  }
  start.left_behind = checked.left_behind();

  items.give_up_untracked(scope);
  items.give_up_untracked(run_.scope());
  engine_.forget_divergence();
  LoopState::Position position{
      .step = start.step, .epoch = start.epoch, .dropped = std::move(dropped)};
  if (!settle) position.unsettled = origin;
  if (lookup.is_local) position.weights = LiveWeights::trained;  // The home lacks this step.
  for (const auto& [name, item] : manifest.items) {
    if (!items.contains(name)) position.untracked.push_back(name);
    if (!saved.contains(name)) left_out.push_back(name);
  }
  run_.state.restored(std::move(position), run_.environment.now());
  run_.progress = manifest.progress;
  run_.rehearsal.restored(start.step, run_.ranks.is_main());
  run_.reporter.post({Event::Kind::restored, start.step, start.path,
                      left_out.empty() ? "" : cat("left out ", join(left_out))});
  if (!start.left_behind.empty()) {
    run_.warn(entry,
              cat("it was saved by ", count_of(manifest.world_size, "rank"),
                  ", so these items of each rank's own start afresh: ", join(start.left_behind)));
  }
  return last_restore_ = start;
}

Restorer::Unused Restorer::check_items(Load& checked, const Origin& origin, const Scope& scope,
                                       SavedItems& saved, KeptOptions& kept) {
  const auto& entry = origin.entry;
  const auto sharing = run_.items.sharing(scope);
  Unused unused;
  for (const auto& name : run_.items.names(scope)) {
    try {
      if (!entry.manifest.items.contains(name))
        fail(ErrorCode::state_mismatch, "it was saved without ", name);
      auto tensors = check_item(checked, entry, name, std::move(saved.at(name)), kept[name]);
      const bool is_shared_out =
          sharing.at(name) == Sharing::partitioned && !kept[name].contains(changed_parameters);
      std::ranges::move(
          tensors, std::back_inserter(is_shared_out ? unused.for_other_ranks : unused.left_out));
    } catch (const Error& error) {
      // The user has not asked for a companion item, so it is no reason to refuse.
      if (std::ranges::count(origin.needs.items, name) > 0) throw;
      run_.warn(entry, cat(error.what(), ", so this run may differ from an unbroken one"));
    }
  }
  return unused;
}

std::vector<std::string> Restorer::check_item(Load& checked, const Entry& entry,
                                              const std::string& name, SavedItem saved,
                                              const std::set<std::string>& kept) {
  auto& item = run_.items.at(name);
  item.keep_live(kept);
  if (!saved.is_own) {
    checked.add_resharded(name, item, std::move(saved.state),
                          resharding_of(entry, name, run_.ranks.rank_info()));
    return {};
  }
  const auto& record = entry.manifest.items.at(name);
  const bool may_differ = kept.contains(changed_parameters);
  auto allowances = allowances_for({}, record.trainable_only);
  if (may_differ) allowances.may_be_missing = [](const Tensor&) { return true; };
  const bool is_partitioned = run_.items.sharing({}).at(name) == Sharing::partitioned;
  allowances.may_be_surplus = may_differ || is_partitioned;
  const auto report = checked.add(name, item, std::move(saved.state), allowances, entry.path);
  if (may_differ && !record.trainable_only && !report.missing.empty()) {
    run_.warn(entry,
              cat(item_label(name), " keeps the program's values for ", join(report.missing)));
  }
  const auto accepted = require_accepted(
      entry, compare_frozen_weights(record, name, report.missing), run_.settings.accept_changes);
  if (!accepted.empty()) run_.warn(entry, describe_accepted(accepted));
  auto unused = report.unused;
  for (auto& tensor : unused) tensor = cat(name, '.', tensor);
  return unused;
}

void Restorer::note_options(const Entry& entry, const SavedItems& saved, const KeptOptions& kept) {
  std::vector<std::string> overridden;
  for (const auto& [name, live] : run_.items.options()) {
    if (!saved.contains(name) || !saved.at(name).is_own) continue;
    auto resumed =
        resume_options(name, entry.manifest.items.at(name).options, live.values, kept.at(name));
    run_.items.note_restored_options(name, std::move(resumed.values));
    std::ranges::move(resumed.overridden, std::back_inserter(overridden));
  }
  if (!overridden.empty() && overridden != overridden_) run_.warn(entry, join(overridden, "; "));
  overridden_ = std::move(overridden);
}

std::vector<Difference> Restorer::compare_frozen_weights(const ItemRecord& record,
                                                         const std::string& item,
                                                         const std::vector<std::string>& left_out) {
  const auto& recorded = record.frozen_weights;
  if (recorded.empty()) return {};
  const bool may_have_changed = !run_.state.is(Lifecycle::created) || run_.state.is_half_restored();
  const auto [layout, digest] = run_.items.fingerprint(item, left_out, run_.ranks.rank_info(),
                                                       may_have_changed, run_.threads());
  if (recorded.contains(layout))
    return differences(Json(recorded.at(layout)), Json(digest), item + ".frozen_weights");
  if (!digest.empty()) {
    run_.reporter.post({.message = cat("the frozen weights of ", quote(item),
                                       " cannot be checked, as they were divided ",
                                       "differently among the ranks")});
  }
  return {};
}

void Restorer::apply(Load& checked) {
  run_.state.loading([&] {
    run_.ranks.on_all({"a restore"}, [&] { checked.apply(run_.threads(), engine_.buffer()); });
  });
}

Weights Restorer::read_weights_from(const std::string& source, const std::string& item) {
  Weights weights;
  const auto read = [&](const Entry& entry) {
    weights = read_weights(run_.disk, entry, item, run_.threads(), run_.settings.verify,
                           run_.ranks.rank_info());
  };
  Lookup lookup;
  const bool is_path = run_.ranks.broadcast({"load_weights"}, [&] {
    const bool is_address = is_typed_address(source);
    if (!is_address && !engine_.view_home().knows(source) && run_.disk.exists(source)) return true;
    lookup = engine_.repository().view().find(source).exact();
    return false;
  });
  if (is_path) {  // Each rank may name a file of its own.
    run_.ranks.on_all({"load_weights"}, [&] {
      if (auto found =
              read_weight_files(run_.disk, source, item, run_.threads(), run_.settings.verify)) {
        weights = std::move(*found);
      } else {
        read(engine_.view_home().find(source).entry());
      }
    });
  } else {
    run_.ranks.on_all({cat("load_weights ", quote(source))}, [] {});
    choose(run_, engine_.repository(), lookup, {{}, [](const Entry&) {}, read});
  }
  return weights;
}

LoadReport Restorer::load_weights(const std::string& source, const LoadOptions& options) {
  auto& item = run_.items.at(options.item);
  save_before_loading();
  auto weights =
      read_weights_from(source, options.from_item.empty() ? options.item : options.from_item);
  const auto warn = [&](std::string message) {
    run_.reporter.post({.path = weights.source, .message = std::move(message)});
  };
  Load checked;
  LoadReport report;
  run_.ranks.on_all({"load_weights"}, [&] {
    const auto& record = weights.record;
    use_model_names(run_.disk, weights,
                    options.from_item.empty() ? options.item : options.from_item,
                    [&] { return item.capture().tensors; });
    auto allowances = allowances_for(options, record.trainable_only);
    allowances.may_be_missing = [&, is_allowed = allowances.may_be_missing](const Tensor& live) {
      return is_allowed(live) || weights.does_without(live);
    };
    allowances.may_be_surplus = run_.items.sharing({}).at(options.item) == Sharing::partitioned;
    report = checked.add(options.item, item,
                         {.tensors = adapt(std::move(weights.tensors), item, options, warn)},
                         allowances, weights.source);
    auto found = adapter_differences(record.contract.is_null() ? options.contract : record.contract,
                                     item.contract(), options.item);
    if (record.trainable_only && options.rename.empty() && options.exclude.empty()) {
      note_starting_weights();
      std::ranges::move(compare_frozen_weights(record, options.item, report.missing),
                        std::back_inserter(found));
    }
    const auto accepted =
        require_accepted({.path = weights.source}, found, run_.settings.accept_changes);
    if (!accepted.empty()) warn(describe_accepted(accepted));
  });
  run_.rehearsal.loaded_weights();
  run_.state.weights_loaded();
  apply(checked);
  engine_.forget_divergence();
  run_.items.note_non_finite(options.item, run_.threads());
  if (run_.settings.trainable_only) note_starting_weights();
  return report;
}

}  // namespace stepkeep
