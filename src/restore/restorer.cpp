#include "restore/restorer.hpp"

#include "policy/shedding.hpp"
#include "restore/rename.hpp"
#include "tensor/staging_budget.hpp"

namespace stepkeep {

BOOST_DESCRIBE_STRUCT(ResumedOptions, (), (kept, records, changes))

namespace {

/// What a rank tells the main one once its items have been matched with the saved ones.
struct MatchReport {
  std::vector<std::string> for_other_ranks;
  PartNumbers parts;
  std::map<std::string, std::string> layouts;  ///< By item: of its frozen weights.
};
BOOST_DESCRIBE_STRUCT(MatchReport, (), (for_other_ranks, parts, layouts))

struct MatchAnswer {
  Excerpt parts;
  std::map<std::string, std::string> frozen_weights;  ///< By item: the digest for that layout.
};
BOOST_DESCRIBE_STRUCT(MatchAnswer, (), (parts, frozen_weights))

std::vector<MatchAnswer> answer_all(const RankReader& reader, std::vector<MatchReport> reports) {
  std::vector<std::vector<std::string>> unused;
  std::vector<MatchAnswer> answers;
  for (auto& report : reports) {
    unused.push_back(std::move(report.for_other_ranks));
    auto& answer = answers.emplace_back(MatchAnswer{reader.excerpt_of(report.parts), {}});
    for (const auto& [item, layout] : report.layouts) {
      const auto& recorded = reader.entry().manifest.items.at(item).frozen_weights;
      if (recorded.contains(layout)) answer.frozen_weights[item] = recorded.at(layout);
    }
  }
  require_a_rank_for_each(reader.entry(), unused);
  return answers;
}

/// `recorded` holds the digest for the layout of `live` under `key`, if one was saved.
std::vector<Difference> compare_fingerprint(const std::string& item, const Fingerprint& live,
                                            const std::map<std::string, std::string>& recorded,
                                            const std::string& key, Reporter& reporter) {
  if (recorded.contains(key))
    return differences(Json(recorded.at(key)), Json(live.digest), item + ".frozen_weights");
  if (!live.digest.empty()) {
    reporter.post(
        {.message = cat("the frozen weights of ", quote(item),
                        " cannot be checked, as they were divided differently among the ranks")});
  }
  return {};
}

}  // namespace

bool Restorer::is_of_this_run(const Entry& entry) const {
  return entry.tier != 0 || entry.path.parent_path() == settings_.dir;
}

VerifiedCheckpoint Restorer::verify(const Lookup& lookup, const RestoreRequest& request) {
  const auto check_manifest = manifest_check(request);
  std::vector<std::string> accepted;
  VerifiedCheckpoint saved;
  const auto read = [&](Entry& entry) {
    saved = {};  // It may hold a download of the candidate before.
    saved.reader = open(entry);
    ranks_.on_all({"the verification of a checkpoint"}, [&] {
      if (!ranks_.is_main()) require_proposed(disk_, entry);
      saved.items = read_items(*saved.reader, request.scope);
    });
    if (!ranks_.is_main()) entry = saved.reader->entry();
  };
  auto origin = chooser_.first_readable(
      lookup, items_.needs(request.scope),
      [&](const Entry& entry) { accepted = check_manifest(entry); }, read);
  saved.origin = std::move(origin);
  warn_of_flaws(saved.origin.entry, accepted);
  return saved;
}

VerifiedCheckpoint Restorer::verify(const LocalTier& tier, const std::string& name,
                                    const RestoreRequest& request) {
  const auto local = std::make_shared<LocalSaveReader>(tier, name, disk_, ranks_, interrupt_);
  const auto check_manifest = manifest_check(request);
  std::vector<std::string> accepted;
  ranks_.broadcast({"the choice of a checkpoint"},
                   [&] { accepted = check_manifest(local->entry()); });
  const auto reader = open(local->entry());
  VerifiedCheckpoint saved{.origin = {}, .reader = reader, .local = local};
  local->on_all({"the verification of a checkpoint"}, *reader,
                [&] { saved.items = read_items(*reader, request.scope); });
  saved.origin = {reader->entry(), items_.needs(request.scope)};
  warn_of_flaws(reader->entry(), accepted);
  return saved;
}

std::function<std::vector<std::string>(const Entry&)> Restorer::manifest_check(
    const RestoreRequest& request) {
  items_.require_some(request.scope);
  std::set<std::int64_t> positions;
  ranks_.gather(
      {"the choice of a checkpoint"}, [&] { return ranks_.rank_info().position; },
      [&](const auto& all) { positions.insert(all.begin(), all.end()); });
  const auto& scope = request.scope;
  const Contract live{request.contract, items_.contracts(scope), items_.identities(scope)};
  return [this, &request, &scope, live, positions](const Entry& entry) {
    if (request.needs_training_state) require_training_state(entry, "go on from");
    auto contract = live;
    // A branch from another run's checkpoint is meant to be another experiment.
    if (!is_of_this_run(entry)) contract.identities.clear();
    items_.require_valid(scope, entry.manifest);
    require_world(entry, ranks_.rank_info().size, settings_.on_world_change);
    auto accepted = require_contract(entry, contract, settings_.accept_changes);
    const auto needs = items_.needs(scope);
    if (const auto absent = lacking(entry.manifest, needs); !absent.empty())
      fail(ErrorCode::state_mismatch, "cannot restore ", entry.path, ": ", absent, ". ",
           way_around_lacking);
    for (const auto& name : needs.items) require_positions(entry, name, positions);
    return accepted;
  };
}

std::shared_ptr<RankReader> Restorer::open(const Entry& entry) const {
  return std::make_shared<RankReader>(disk_, entry, settings_.verify,
                                      staging_budget(settings_, ranks_.host_share()), ranks_);
}

std::map<std::string, VerifiedCheckpoint::Item> Restorer::read_items(RankReader& reader,
                                                                     const Scope& scope) const {
  reader.verify(ranks_.threads(), interrupt_.while_reading());
  const auto& manifest = reader.entry().manifest;
  std::map<std::string, VerifiedCheckpoint::Item> saved;
  for (const auto& [name, sharing] : items_.sharing(scope)) {
    if (!manifest.items.contains(name)) continue;  // A companion, or an optional item.
    const auto owner = saved_owner(manifest, name, sharing, ranks_.rank_info());
    const auto first = manifest.items.at(name).parts.at(0).owner;
    saved[name] = {reader.item(name, owner.value_or(first)), owner.has_value()};
    if (owner && manifest.world_size == ranks_.rank_info().size)
      reader.apply_variant(saved[name].state, name, *owner, ranks_.rank_info().rank);
  }
  return saved;
}

void Restorer::warn_of_flaws(const Entry& entry, const std::vector<std::string>& accepted) {
  if (!accepted.empty()) warn(entry, describe_accepted(accepted));
  if (!entry.is_healthy()) warn(entry, why_unfit(entry, {}));
  if (entry.is_shed())
    warn(entry,
         cat("it has shed ", join(entry.manifest.shed), ", so training cannot go on from it"));
  if (settings_.verify == Verify::sha256 && entry.manifest.version > 1 && !entry.has_sha256_sums())
    warn(entry, "it was saved without verify=sha256, so it has been verified by XXH128 alone");
}

ResumedOptions Restorer::choose_options(const VerifiedCheckpoint& saved) {
  return ranks_.broadcast({"the check of a checkpoint"}, [&] {
    const auto& entry = saved.origin.entry;
    // An unchanged program may scale its rate by the count of ranks.
    const bool is_resized = std::cmp_not_equal(entry.manifest.world_size, ranks_.rank_info().size);
    SavedOptions options{.entry = entry,
                         .values = {},
                         .is_own_run = is_of_this_run(entry),
                         .may_go_back = has_restored_ || is_resized};
    for (const auto& [name, item] : saved.items) options.values[name] = &item.state.value;
    return resume_options(items_.options(), settings_.keep_live, options);
  });
}

CheckedRestore Restorer::check(VerifiedCheckpoint saved, const RestoreRequest& request) {
  CheckedRestore checked{.origin = saved.origin,
                         .reader = saved.reader,
                         .is_local = saved.local != nullptr,
                         .options = choose_options(saved)};
  const auto& entry = saved.origin.entry;
  std::set<std::string> used_rules;
  for (auto& [name, item] : saved.items) {
    checked.is_own[name] = item.is_own;
    rename_item(item.state, entry.manifest.items.at(name), request.rename, used_rules);
  }
  warn_of_unused(request.rename, used_rules,
                 [&](std::string text) { warn(entry, std::move(text)); });

  const Round round{"the check of a checkpoint"};
  auto& reader = *saved.reader;
  Findings findings;
  const auto check_own = [&] { findings = check_items(saved, request, checked); };
  if (saved.local) saved.local->on_all(round, reader, check_own);
  const auto report = [&] {
    if (!saved.local) check_own();
    MatchReport own{
        std::move(findings.for_other_ranks), reader.to_ask_for(checked.load.needed_parts()), {}};
    for (const auto& [name, live] : findings.frozen_weights) own.layouts[name] = live.layout;
    return own;
  };
  const auto answer = ranks_.scatter(
      round, report, [&](auto reports) { return answer_all(reader, std::move(reports)); });
  const auto finish = [&] {
    reader.add(answer.parts);
    checked.load.open_slices();
    require_same_frozen_weights(entry, findings.frozen_weights, answer.frozen_weights);
  };
  saved.local ? saved.local->on_all(round, reader, finish) : ranks_.on_all(round, finish);

  checked.left_out = std::move(findings.left_out);
  for (const auto& [name, record] : entry.manifest.items) {
    if (!saved.items.contains(name)) checked.left_out.push_back(name);
  }
  return checked;
}

Restorer::Findings Restorer::check_items(VerifiedCheckpoint& saved, const RestoreRequest& request,
                                         CheckedRestore& checked) {
  const auto& [entry, needs, passed_over] = saved.origin;
  const auto sharing = items_.sharing(request.scope);
  Findings findings;
  for (const auto& name : items_.names(request.scope)) {
    const auto& kept = checked.options.kept[name];
    if (!entry.manifest.items.contains(name)) {
      if (!items_.is_optional(name)) continue;  // The checkpoint is from before this companion.
      items_.at(name).keep_live(kept);
      const auto never = [](const Tensor&) { return false; };
      checked.load.match(name, items_.at(name), {}, {never, never}, entry.path);
      continue;
    }
    try {
      auto tensors = check_item(name, std::move(saved.items.at(name)), request, checked, findings);
      const bool is_shared_out =
          sharing.at(name) == Sharing::partitioned && !kept.contains(changed_parameters);
      std::ranges::move(tensors, std::back_inserter(is_shared_out ? findings.for_other_ranks
                                                                  : findings.left_out));
    } catch (const Error& error) {
      const bool is_companion =
          std::ranges::count(needs.items, name) == 0 && !items_.is_optional(name);
      if (!is_companion || error.code() != ErrorCode::state_mismatch) throw;
      fail(error.code(), error.what(), ". That item is tracked by default; to go on without it, ",
           "set skip=", name);
    }
  }
  return findings;
}

std::vector<std::string> Restorer::check_item(const std::string& name,
                                              VerifiedCheckpoint::Item saved,
                                              const RestoreRequest& request,
                                              CheckedRestore& checked, Findings& findings) {
  const auto& entry = checked.origin.entry;
  const auto& kept = checked.options.kept[name];
  auto& item = items_.at(name);
  item.keep_live(kept);
  if (!saved.is_own) {
    checked.load.add_resharded(name, item, std::move(saved.state),
                               resharding_of(entry, name, ranks_.rank_info()));
    return {};
  }
  const auto& record = entry.manifest.items.at(name);
  const bool may_differ = kept.contains(changed_parameters);
  const Allowances allowances{
      .may_be_missing =
          [&](const Tensor& live) {
            return may_differ || (record.trainable_only && live.role == Role::frozen_parameter);
          },
      .leave_unused = [](const Tensor&) { return false; },
      .may_be_surplus = may_differ || items_.sharing_of(name) == Sharing::partitioned};
  auto report = checked.load.match(name, item, std::move(saved.state), allowances, entry.path);
  if (may_differ && !record.trainable_only && !report.missing.empty())
    warn(entry, cat(item_label(name), " keeps the program's values for ", join(report.missing)));
  if (!record.frozen_weights.empty()) {
    findings.frozen_weights[name] = items_.fingerprint(
        name, report.missing, ranks_.rank_info(), !request.has_starting_weights, ranks_.threads());
  }
  for (auto& tensor : report.unused) tensor = cat(name, '.', tensor);
  return std::move(report.unused);
}

void Restorer::require_same_frozen_weights(const Entry& entry,
                                           const std::map<std::string, Fingerprint>& live,
                                           const std::map<std::string, std::string>& recorded) {
  for (const auto& [name, fingerprint] : live) {
    const auto found = compare_fingerprint(name, fingerprint, recorded, name, reporter_);
    const auto accepted = require_accepted(entry, found, settings_.accept_changes);
    if (!accepted.empty()) warn(entry, describe_accepted(accepted));
  }
}

void Restorer::apply(Load& checked, StagingBuffer& buffer) {
  ranks_.on_all({"a restore"}, [&] { checked.apply(ranks_.threads(), buffer); });
}

Start Restorer::note_and_report(const CheckedRestore& checked, const Scope& scope) {
  const auto& entry = checked.origin.entry;
  const auto& manifest = entry.manifest;
  has_restored_ = true;
  for (const auto& [name, record] : checked.options.records)
    items_.note_restored_options(name, record);
  for (const auto& [name, is_own] : checked.is_own) {
    if (entry.is_healthy()) items_.note_non_finite(name, ranks_.threads());
  }
  items_.give_up_untracked(scope);
  items_.give_up_untracked(scope_of(settings_));

  auto remarks = checked.options.changes;
  if (!checked.left_out.empty())
    remarks.insert(remarks.begin(), cat("left out ", join(checked.left_out)));
  reporter_.post({Event::Kind::restored, manifest.step, entry.path, join(remarks, "; ")});
  const auto& left_behind = checked.load.left_behind();
  if (!left_behind.empty()) {
    warn(entry, cat("it was saved by ", count_of(manifest.world_size, "rank"),
                    ", so these items of each rank's own start afresh: ", join(left_behind)));
  }
  return {manifest.step,     manifest.epoch, entry.path,       manifest.progress,
          manifest.metadata, left_behind,    manifest.metrics, checked.options.changes};
}

std::vector<Difference> compare_frozen_weights(const ItemRecord& record, const Items& items,
                                               const std::string& item,
                                               const std::vector<std::string>& left_out,
                                               bool has_starting_weights, const Coordinator& ranks,
                                               Reporter& reporter) {
  const auto& recorded = record.frozen_weights;
  if (recorded.empty()) return {};
  const auto live =
      items.fingerprint(item, left_out, ranks.rank_info(), !has_starting_weights, ranks.threads());
  return compare_fingerprint(item, live, recorded, live.layout, reporter);
}

}  // namespace stepkeep
