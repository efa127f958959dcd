#include "restore/rank_reader.hpp"

#include "base/fail.hpp"
#include "format/names.hpp"
#include "store/checkpoint/read_entry.hpp"

namespace stepkeep {

RankReader::RankReader(Disk disk, const Entry& entry, Verify method, std::uint64_t download_budget,
                       Coordinator& ranks)
    : disk_(disk),
      place_{.path = entry.path, .name = entry.name, .tier = entry.tier},
      method_(method),
      download_budget_(download_budget),
      ranks_(ranks.rank_info().size),
      is_main_(ranks.is_main()) {
  if (is_main_) own_ = std::make_unique<CheckpointReader>(disk, entry, method);
  if (ranks.is_alone()) {
    share_.to_verify = std::move(files_to_verify(entry.manifest, 1)[0]);
    return;
  }
  const Round round{"the handing out of a manifest"};
  std::vector<int> positions;
  summary_ = ranks.gather(
      round, [&] { return ranks.rank_info().position; },
      [&](std::vector<int> all) {
        positions = std::move(all);
        maker_ = std::make_unique<ExcerptMaker>(own_->entry(), own_->files().sha256_sums());
        return maker_->summary();
      });
  share_ = ranks.scatter(round, [] {}, [&](const auto&) { return maker_->shares(positions); });
}

std::unique_ptr<CheckpointReader> RankReader::open(const Excerpt& excerpt) {
  auto reader =
      std::make_unique<CheckpointReader>(disk_, entry_from(place_, summary_, excerpt), method_);
  Checksums sha256_sums;
  for (const auto* each : {&std::as_const(summary_).common, &excerpt}) {
    for (const auto& [name, file] : each->files) sha256_sums.emplace(name, file.sha256);
    for (const auto& [item, parts] : each->parts) {
      for (const auto& [number, part] : parts) {
        // What this rank has verified, and perhaps downloaded, is not read again for that.
        const bool is_own = own_ && names::is_tensor_file(part.tensors) &&
                            own_->entry().checksums.contains(part.tensors);
        parts_.try_emplace({item, number}, PartFile{(is_own ? own_ : reader).get(), part.tensors});
      }
    }
  }
  reader->files().set_sha256_sums(std::move(sha256_sums));
  reader->files().fetch_absent_with(fetch_);
  return reader;
}

void RankReader::fetch_absent_with(const Fetch& fetch) {
  fetch_ = fetch;
  for (const auto* reader : {own_.get(), added_.get(), whole_.get()}) {
    if (reader != nullptr) reader->files().fetch_absent_with(fetch);
  }
}

void RankReader::verify(std::size_t threads, const Progress& progress) {
  if (!own_) own_ = open(share_.excerpt);
  own_->files().keep_downloads(download_budget_);
  own_->files().verify(share_.to_verify, threads, progress);
}

State RankReader::item(const std::string& name, std::int64_t owner) {
  if (is_main_) return own_->item_on_demand(name, owner);
  const auto read_part = [self = shared_from_this(), name](std::size_t part) {
    const auto file = self->file_of(name, part);
    return file.reader->tensors_in(file.name);
  };
  if (auto state = own_->indexed_item(name, owner, summary_.part_counts.at(name), read_part))
    return std::move(*state);
  return (share_.abridged.contains(name) ? whole() : *own_).item(name, owner);
}

RankReader::PartFile RankReader::file_of(const std::string& item, std::size_t part) {
  if (const auto known = parts_.find({item, part}); known != parts_.end()) return known->second;
  auto& reader = whole();
  return {&reader, reader.entry().manifest.items.at(item).parts.at(part).tensors};
}

CheckpointReader& RankReader::whole() {
  const std::scoped_lock guard(mutex_);
  if (whole_) return *whole_;
  if (fetch_) fetch_(std::string(names::manifest));
  auto found = read_entry(disk_, entry().path);
  if (!found || found->problem || !is_same_save(*found, entry())) {
    const Error absent(ErrorCode::file_list_mismatch,
                       cat(entry().path / names::manifest, " is missing"));
    const auto error = found ? found->problem.value_or(absent) : absent;
    own_->files().rule_out_a_race(error);
    throw Error(error);
  }
  found->tier = entry().tier;
  whole_ = std::make_unique<CheckpointReader>(disk_, std::move(*found), method_);
  whole_->files().fetch_absent_with(fetch_);
  return *whole_;
}

PartNumbers RankReader::to_ask_for(PartNumbers needed) const {
  constexpr std::size_t spare = 64;  // For blocks that are cut along other axes than before.
  PartNumbers asked;
  if (is_main_) return asked;
  for (auto& [item, numbers] : needed) {
    std::erase_if(numbers, [&, &name = item](auto part) { return parts_.contains({name, part}); });
    if (!numbers.empty() && numbers.size() <= spare + 2 * summary_.part_counts.at(item) / ranks_)
      asked[item] = std::move(numbers);
  }
  return asked;
}

Excerpt RankReader::excerpt_of(const PartNumbers& asked) const {
  return asked.empty() ? Excerpt() : maker_->parts(asked);
}

void RankReader::add(const Excerpt& excerpt) {
  if (!excerpt.parts.empty()) added_ = open(excerpt);
}

}  // namespace stepkeep
