#include "base/parallel.hpp"
#include "cli/compare_values.hpp"
#include "cli/progress_bar.hpp"
#include "cli/target.hpp"
#include "format/dtype.hpp"
#include "format/json.hpp"
#include "policy/contract.hpp"
#include "run/warm_start.hpp"
#include "transfer/convert.hpp"

namespace stepkeep::cli {
namespace {

using boost::json::array;
using boost::json::object;

/// Verified state to compare. A file of weights has tensors and nothing else.
struct Side {
  Path source;
  std::map<std::string, State> items{};
  Contract contract{};
  Json progress{};
  std::map<std::string, std::string> other_files{};  ///< From path to digest.
};

Side read_checkpoint(const Entry& entry) {
  auto reader = open_verified(entry);
  const auto& manifest = entry.manifest;
  Side side{.source = entry.path, .contract = contract_of(manifest), .progress = manifest.progress};
  for (const auto& [name, record] : manifest.items) side.items.merge(read_parts(reader, name));
  for (const auto& file : other_files(manifest)) side.other_files[file] = entry.checksums.at(file);
  return side;
}

Side read_one_item(const Entry& entry, const std::string& item) {
  require_item(entry, item);
  CheckpointReader reader(Disk(), entry);
  Side side{.source = entry.path, .items = read_parts(reader, item)};
  reader.verify_used(thread_count());
  return side;
}

/// Where a side is a file of weights, only one item's tensors can be compared.
std::vector<Side> read_sides(const Arguments& arguments) {
  const std::vector words{arguments.left, arguments.right};
  const bool in_run = !arguments.path.empty();
  const auto item = arguments.item.empty() ? LoadOptions().item : arguments.item;
  std::vector<std::optional<Weights>> files(words.size());
  for (std::size_t i = 0; i < files.size() && !in_run; ++i) {
    files[i] = read_weight_files(Disk(), resolve(words[i]), item, thread_count());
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
  return sides;
}

/// Calls `visit` with each key of either map and its two values, of which one may be null.
template <class Value, class Visit>
void for_each_key(const std::map<std::string, Value>& left,
                  const std::map<std::string, Value>& right, const Visit& visit) {
  for (const auto& [key, value] : left) {
    visit(key, &value, right.contains(key) ? &right.at(key) : nullptr);
  }
  for (const auto& [key, value] : right) {
    if (!left.contains(key)) visit(key, static_cast<const Value*>(nullptr), &value);
  }
}

std::map<std::string, Tensor> by_name(const std::string& item, const State& state) {
  std::map<std::string, Tensor> tensors;
  for (const auto& tensor : state.tensors) tensors.emplace(cat(item, '.', tensor.name), tensor);
  return tensors;
}

class Comparison {
 public:
  Comparison(const Side& left, const Side& right) {
    note("contract", differences(left.contract, right.contract));
    note("value", differences(left.progress, right.progress, "progress"));
    for_each_key(left.items, right.items, [&](const auto& name, const auto* a, const auto* b) {
      note_if_different("item", name, a, b, [](const State&) { return "present"; });
      if (a != nullptr && b != nullptr) compare_items(name, *a, *b);
    });
    for_each_key(left.other_files, right.other_files,
                 [&](const auto& name, const auto* a, const auto* b) {
                   note_if_different("file", name, a, b, std::identity());
                 });
    parallel_for(pairs_.size(), thread_count(), [&](std::size_t i) {
      pairs_[i].change = compare_values(pairs_[i].left, pairs_[i].right);
    });
  }

  void add_to(Report& report) const {
    add_fields(report);
    add_tensors(report);
    report.json.get_object()["equal"] = report.fine;
  }

 private:
  struct Field {
    std::string kind;
    Difference difference;
  };
  struct Pair {
    std::string name;
    Tensor left;
    Tensor right;
    ValueChange change{};
  };

  void note(const std::string& kind, const std::vector<Difference>& found) {
    for (const auto& difference : found) fields_.push_back({kind, difference});
  }

  template <class Value, class Describe>
  void note_if_different(const std::string& kind, const std::string& name, const Value* left,
                         const Value* right, const Describe& describe) {
    const auto text = [&](const Value* value) {
      return value == nullptr ? std::string("absent") : std::string(describe(*value));
    };
    if (text(left) != text(right)) fields_.push_back({kind, {name, text(left), text(right)}});
  }

  void compare_items(const std::string& item, const State& left, const State& right) {
    note("value", differences(left.value, right.value, item));
    for_each_key(by_name(item, left), by_name(item, right),
                 [&](const auto& name, const Tensor* a, const Tensor* b) {
                   note_if_different("tensor", name, a, b, describe_type);
                   if (a != nullptr && b != nullptr && are_comparable(*a, *b)) {
                     pairs_.push_back({.name = name, .left = *a, .right = *b});
                   }
                 });
  }

  void add_fields(Report& report) const {
    array listed;
    std::vector<Row> rows{{"KIND", "NAME", "LEFT", "RIGHT"}};
    for (const auto& [kind, difference] : fields_) {
      const auto& [name, left, right] = difference;
      listed.push_back(object{{"kind", kind}, {"name", name}, {"left", left}, {"right", right}});
      rows.push_back({kind, name, left, right});
    }
    report.fine &= listed.empty();
    report.json.get_object()["fields"] = std::move(listed);
    report.page.table("<<<<", std::move(rows));
  }

  void add_tensors(Report& report) const {
    array listed;
    std::vector<Row> rows{{"TENSOR", "CHANGED", "NAN ON ONE SIDE", "LARGEST DIFFERENCE"}};
    std::optional<double> largest;
    std::string summary;
    for (const auto& pair : pairs_) {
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
    report.page.line(report.fine ? "equal: " : "different: ", listed.size(), " of ",
                     count_of(pairs_.size(), "tensor"), " changed", summary);
    auto& json = report.json.get_object();
    json["tensors"] = std::move(listed);
    json["tensors_compared"] = pairs_.size();
    json["largest_difference"] = or_null(largest);
  }

  std::vector<Field> fields_;
  std::vector<Pair> pairs_;
};

}  // namespace

Report diff(const Arguments& arguments) {
  const auto sides = read_sides(arguments);
  const auto left = printable(sides.front().source.native());
  const auto right = printable(sides.back().source.native());
  Report report{.json = object{{"left", left}, {"right", right}}};
  report.page.facts({{"left", left}, {"right", right}});
  Comparison(sides.front(), sides.back()).add_to(report);
  return report;
}

}  // namespace stepkeep::cli
