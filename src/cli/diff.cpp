#include "cli/comparison.hpp"
#include "cli/target.hpp"
#include "format/json.hpp"
#include "format/names.hpp"
#include "io/host_limits.hpp"
#include "tensor/convert.hpp"
#include "weights/exported_names.hpp"
#include "weights/model_files.hpp"

namespace stepkeep::cli {
namespace {

using boost::json::array;
using boost::json::object;

Side read_one_item(const Entry& entry, const std::string& item) {
  CheckpointReader reader(Environment().disk, entry);
  const auto adapter = names::tensor_file(adapter_item);
  if (adapter_stands_in_for(item) && !entry.manifest.items.contains(item) &&
      entry.manifest.files.contains(adapter)) {
    return {.source = entry.path / adapter,
            .items = {{item, {.tensors = reader.verified_tensors(adapter, thread_count())}}}};
  }
  require_item(entry, item);
  Side side{.source = entry.path, .items = read_parts(reader, item)};
  side.verify_rest = verify_ahead(reader, reader.files().take_used());
  return side;
}

/// An export whose tensors were rearranged is compared with a checkpoint under the model's names.
void match_names(Side& side, const Side& other, const std::string& item) {
  if (!side.items.contains(item) || !other.items.contains(item)) return;
  Weights weights{.source = side.source, .tensors = side.items.at(item).tensors};
  use_model_names(Environment().disk, weights, item, [&] { return other.items.at(item).tensors; });
  side.items.at(item).tensors = std::move(weights.tensors);
}

/// Where a side is a file of weights, only one item's tensors can be compared.
std::vector<Side> read_sides(const Arguments& arguments) {
  const std::vector words{arguments.left, arguments.right};
  const bool in_run = !arguments.path.empty();
  const auto item = arguments.item.empty() ? LoadOptions().item : arguments.item;
  std::vector<std::optional<Weights>> files(words.size());
  for (std::size_t i = 0; i < files.size() && !in_run; ++i) {
    const auto read = [&](const std::string& name) {
      return read_weight_files(Environment().disk, resolve(words[i]), name, thread_count());
    };
    files[i] = read(item);
    if (!files[i] && adapter_stands_in_for(item)) files[i] = read(adapter_item);
  }
  const bool only_tensors = files.front() || files.back();

  std::vector<Side> sides;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (const auto& file = files[i]) {
      sides.push_back({.source = file->source, .items = {{item, {.tensors = file->tensors}}}});
      continue;
    }
    const auto entry = in_run ? find(arguments.path, words[i]) : find(words[i], "");
    const bool whole = !only_tensors && arguments.item.empty();
    sides.push_back(whole ? read_checkpoint(entry) : read_one_item(entry, item));
    if (!only_tensors) continue;
    for (auto& [name, state] : sides.back().items) state.value = nullptr;
  }
  const auto left = sides.front();
  match_names(sides.front(), sides.back(), item);
  match_names(sides.back(), left, item);
  return sides;
}

void add_fields(const Comparison& comparison, Report& report) {
  array listed;
  std::vector<Row> rows{{"KIND", "NAME", "LEFT", "RIGHT"}};
  for (const auto& [kind, item, difference] : comparison.fields) {
    const auto& [name, left, right] = difference;
    listed.push_back(object{{"kind", kind}, {"name", name}, {"left", left}, {"right", right}});
    rows.push_back({kind, name, left, right});
  }
  report.fine &= listed.empty();
  report.json.get_object()["fields"] = std::move(listed);
  report.page.table("<<<<", std::move(rows));
}

/// Names the first field that differs, and counts the others. There must be one.
std::string summary_of(const std::vector<Comparison::Field>& fields) {
  // A changed setting tells more than the counters and the files that follow from it.
  const auto is_telling = [](const Comparison::Field& field) { return field.item != "progress"; };
  const auto found = std::ranges::find_if(fields, is_telling);
  const auto& [kind, item, difference] = found != fields.end() ? *found : fields.front();
  const auto& [name, left, right] = difference;
  const auto others = fields.size() - 1;
  return cat(kind == "value" ? "" : kind + ' ', name, name.empty() ? "" : " ", "is ", left,
             " on the left and ", right, " on the right",
             others > 0 ? cat(", with ", count_of(others, "more difference"), " above") : "");
}

void add_tensors(const Comparison& comparison, Report& report) {
  array listed;
  std::vector<Row> rows{{"TENSOR", "CHANGED", "NAN ON ONE SIDE", "LARGEST DIFFERENCE"}};
  std::optional<double> largest;
  std::string summary;
  for (const auto& pair : comparison.tensors) {
    const auto& change = pair.change;
    if (change.changed == 0) continue;
    const auto distance = change.largest ? format_number(*change.largest, 5) : "";
    listed.push_back(object{{"name", pair.name},
                            {"elements", change.elements},
                            {"changed", change.changed},
                            {"nan", change.nan},
                            {"largest_difference", or_null(change.largest)}});
    rows.push_back({pair.name, cat(change.changed, " of ", change.elements),
                    change.nan > 0 ? cat(change.nan) : "", distance});
    // Integers, such as a generator's bytes, would drown out the weights.
    if (is_convertible(pair.left.dtype) && change.largest > largest) {
      largest = change.largest;
      summary = cat("; the largest difference is ", distance, ", in ", pair.name);
    }
  }
  report.fine &= listed.empty();
  report.page.table("<>>>", std::move(rows));
  report.page.paragraph();
  const auto tensors = count_of(comparison.tensors.size(), "tensor");
  if (listed.empty() && !report.fine) {
    if (!comparison.tensors.empty())
      report.page.line("no element has changed in the ", tensors, " compared");
  } else {
    report.page.line(report.fine ? "equal: " : "different: ", listed.size(), " of ", tensors,
                     " changed", summary);
  }
  if (!comparison.fields.empty()) report.page.line("different: ", summary_of(comparison.fields));
  auto& json = report.json.get_object();
  json["tensors"] = std::move(listed);
  json["tensors_compared"] = comparison.tensors.size();
  json["largest_difference"] = or_null(largest);
}

}  // namespace

Report diff(const Arguments& arguments) {
  const auto sides = read_sides(arguments);
  const auto left = printable(sides.front().source.native());
  const auto right = printable(sides.back().source.native());
  Report report{.json = object{{"left", left}, {"right", right}}};
  report.page.facts({{"left", left}, {"right", right}});
  const auto comparison = compare(sides.front(), sides.back());
  add_fields(comparison, report);
  add_tensors(comparison, report);
  report.json.get_object()["equal"] = report.fine;
  return report;
}

}  // namespace stepkeep::cli
