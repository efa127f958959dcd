#include "cli/comparison.hpp"

#include "cli/progress_bar.hpp"
#include "cli/target.hpp"
#include "format/dtype.hpp"
#include "io/host_limits.hpp"

namespace stepkeep::cli {
namespace {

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

/// Adds what differs in one item, or outside all items.
struct Recorder {
  Comparison& comparison;
  std::string item;

  void note(const std::string& kind, const std::vector<Difference>& found) const {
    for (const auto& difference : found) comparison.fields.push_back({kind, item, difference});
  }

  template <class Value, class Describe>
  void note_if_different(const std::string& kind, const std::string& name, const Value* left,
                         const Value* right, const Describe& describe) const {
    const auto text = [&](const Value* value) {
      return value == nullptr ? std::string("absent") : std::string(describe(*value));
    };
    if (text(left) != text(right)) note(kind, {{name, text(left), text(right)}});
  }

  void compare_states(const State* left, const State* right) const {
    note_if_different("item", item, left, right, [](const State&) { return "present"; });
    if (left == nullptr || right == nullptr) return;
    note("value", differences(left->value, right->value, item));
    for_each_key(by_name(item, *left), by_name(item, *right),
                 [&](const auto& name, const Tensor* a, const Tensor* b) {
                   note_if_different("tensor", name, a, b, describe_type);
                   if (a != nullptr && b != nullptr && are_comparable(*a, *b)) {
                     comparison.tensors.push_back({item, name, *a, *b});
                   }
                 });
  }
};

void compare_tensors(std::vector<Comparison::TensorPair>& tensors) {
  std::vector<TensorPair> pairs;
  std::uint64_t bytes = 0;
  for (const auto& each : tensors) {
    pairs.push_back({&each.left, &each.right});
    bytes += each.left.bytes();
  }
  ProgressBar bar(bytes, "comparing");
  const auto changes = compare_values(pairs, thread_count(), bar.listener());
  for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i].change = changes[i];
}

}  // namespace

std::function<void()> verify_ahead(const CheckpointReader& reader, std::vector<std::string> files) {
  const auto unchecked = reader.files().unchecked(files);
  std::uint64_t bytes = 0;
  for (const auto& name : unchecked) bytes += reader.entry().manifest.files.at(name);
  ProgressBar bar(bytes);
  reader.files().verify(unchecked, thread_count(), bar.listener());
  return [reader, files = std::move(files)] { reader.files().verify(files, thread_count()); };
}

Side read_checkpoint(const Entry& entry) {
  CheckpointReader reader(Environment().disk, entry);
  const auto& manifest = entry.manifest;
  Side side{.source = entry.path, .contract = contract_of(manifest), .progress = manifest.progress};
  side.verify_rest = verify_ahead(reader, files_to_verify(manifest, 1)[0]);
  for (const auto& [name, record] : manifest.items)
    side.items.merge(read_parts_and_variants(reader, name));
  for (const auto& file : other_files(manifest)) {
    auto digest = entry.checksums.at(file);
    // Format 1 records another kind of digest, by which equal files would differ.
    if (hash_of(digest) != Hash::xxh128)
      digest = record_file(*reader.files().use(file), false).xxh128;
    side.other_files[file] = std::move(digest);
  }
  return side;
}

Comparison compare(const Side& left, const Side& right) {
  Comparison comparison;
  const Recorder outside{comparison, ""};
  outside.note("contract", differences(left.contract, right.contract));
  Recorder{comparison, "progress"}.note("value",
                                        differences(left.progress, right.progress, "progress"));
  for_each_key(left.items, right.items, [&](const auto& name, const auto* a, const auto* b) {
    Recorder{comparison, name}.compare_states(a, b);
  });
  for_each_key(left.other_files, right.other_files,
               [&](const auto& name, const auto* a, const auto* b) {
                 outside.note_if_different("file", name, a, b, std::identity());
               });
  compare_tensors(comparison.tensors);
  left.verify_rest();
  right.verify_rest();
  return comparison;
}

}  // namespace stepkeep::cli
