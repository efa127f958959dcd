#include "weights/weight_loader.hpp"

#include "settings/validate.hpp"
#include "weights/exported_names.hpp"

namespace stepkeep {

Weights WeightLoader::read(const std::string& source, const std::string& item) {
  const auto disk = repository_.disk();
  const auto read_item = [&](const Entry& entry) {
    return read_weights(disk, entry, item, ranks_.threads(), settings_.verify, ranks_.rank_info());
  };
  Lookup lookup;
  const bool is_path = ranks_.broadcast({"load_weights"}, [&] {
    if (!is_typed_address(source) && !repository_.view_home().knows(source) && disk.exists(source))
      return true;
    lookup = repository_.view().find(source).exact();
    return false;
  });
  if (!is_path) {
    ranks_.on_all({cat("load_weights ", quote(source))}, [] {});
    return chooser_.choose(lookup, {}, [](const Entry&) {}, read_item).second;
  }
  Weights weights;
  ranks_.on_all({"load_weights"}, [&] {  // Each rank may name a file of its own.
    auto found = read_weight_files(disk, source, item, ranks_.threads(), settings_.verify);
    weights = found ? std::move(*found) : read_item(repository_.view_home().find(source).entry());
  });
  return weights;
}

WeightLoader::Checked WeightLoader::check(Weights weights, const LoadOptions& options,
                                          bool has_starting_weights) {
  auto& item = items_.at(options.item);
  const auto warn = [&](std::string message) {
    reporter_.post({.path = weights.source, .message = std::move(message)});
  };
  Checked checked;
  ranks_.on_all({"load_weights"}, [&] {
    const auto& record = weights.record;
    use_model_names(
        repository_.disk(), weights, source_item(options), [&] { return item.capture().tensors; },
        options.rename.empty() ? options.export_plan : Json());
    auto allowances = allowances_for(options, record.trainable_only);
    allowances.may_be_missing = [&, is_allowed = allowances.may_be_missing](const Tensor& live) {
      return is_allowed(live) || weights.does_without(live);
    };
    allowances.may_be_surplus = items_.sharing_of(options.item) == Sharing::partitioned;
    checked.report = checked.load.add(
        options.item, item, {.tensors = adapt(std::move(weights.tensors), item, options, warn)},
        allowances, weights.source);
    auto found = adapter_differences(record.contract.is_null() ? options.contract : record.contract,
                                     item.contract(), options.item);
    if (record.trainable_only && options.rename.empty() && options.exclude.empty()) {
      if (has_starting_weights) items_.note_starting_weights(ranks_.threads());
      std::ranges::move(compare_frozen_weights(record, items_, options.item, checked.report.missing,
                                               has_starting_weights, ranks_, reporter_),
                        std::back_inserter(found));
    }
    const auto accepted =
        require_accepted({.path = weights.source}, found, settings_.accept_changes);
    if (!accepted.empty()) warn(describe_accepted(accepted));
  });
  return checked;
}

}  // namespace stepkeep
