#include "store/checkpoint/tensor_files.hpp"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <set>

#include "base/fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"
#include "format/safetensors.hpp"

namespace stepkeep {
namespace {

class InFile final : public TensorAccess {
 public:
  InFile(SharedFile file, std::uint64_t start) : file_(std::move(file)), start_(start) {}

  void read(std::size_t offset, std::span<std::byte> out) const override {
    file_->read(start_ + offset, out);
  }
  void write(std::size_t, std::span<const std::byte>) const override {
    fail(ErrorCode::invalid_use, "the tensors of ", file_->path(), " can only be read");
  }

 private:
  SharedFile file_;
  std::uint64_t start_;
};

class Collection {
 public:
  /// Returns the tensors that have bytes in this file, until the next call.
  std::span<const Tensor> add_file(const SharedFile& file) {
    using safetensors::length_bytes;
    const auto& source = file->path().native();
    const auto header_bytes = safetensors::parse_header_length(
        file->read_text(0, std::min<std::uint64_t>(length_bytes, file->size())), file->size(),
        source);
    const auto data_start = length_bytes + header_bytes;
    auto header = safetensors::parse_header(file->read_text(length_bytes, header_bytes),
                                            file->size() - data_start, source);
    const auto before = tensors_.size();
    if (before == 0) {
      tensors_.reserve(header.slots.size() + header.ties.size());
      index_.reserve(tensors_.capacity());
    }
    for (auto& [tensor, offset] : header.slots) {
      tensor.access = std::make_shared<InFile>(file, data_start + offset);
      add(std::move(tensor), source);
    }
    for (const auto& [name, original] : header.ties) {
      auto tied = tensors_[index_.at(original)];
      tied.name = name;
      add(std::move(tied), source);
    }
    return std::span(tensors_).subspan(before, header.slots.size());
  }

  std::vector<Tensor> take() && { return std::move(tensors_); }

 private:
  void add(Tensor tensor, std::string_view source) {
    if (!index_.emplace(tensor.name, tensors_.size()).second) {
      fail(ErrorCode::malformed, source, ": another shard has the tensor ", quote(tensor.name));
    }
    if (tensors_.size() == limits::tensors_per_item) {
      fail(ErrorCode::malformed, source, ": more than ", limits::tensors_per_item, " tensors");
    }
    tensors_.push_back(std::move(tensor));
  }

  std::vector<Tensor> tensors_;
  boost::unordered_flat_map<std::string, std::size_t> index_;
};

std::set<std::string> shards_to_read(const safetensors::WeightMap& listed,
                                     std::span<const std::string> wanted) {
  std::set<std::string> shards;
  if (std::ranges::all_of(wanted, [&](const auto& name) { return listed.contains(name); })) {
    for (const auto& name : wanted) shards.insert(listed.at(name));
  }
  if (shards.empty()) {
    for (const auto& [tensor, shard] : listed) shards.insert(shard);
  }
  return shards;
}

}  // namespace

std::vector<Tensor> read_tensors(const std::string& name,
                                 const std::function<SharedFile(const std::string&)>& open,
                                 std::span<const std::string> wanted) {
  Collection collection;
  const auto file = open(name);
  if (!names::is_index_file(name)) {
    collection.add_file(file);
    return std::move(collection).take();
  }
  auto listed = safetensors::parse_index(file->read_all(limits::text_bytes), file->path().native());
  const auto shards = shards_to_read(listed, wanted);
  std::erase_if(listed, [&](const auto& tensor) { return !shards.contains(tensor.second); });
  safetensors::WeightMap found;
  for (const auto& shard : shards) {
    for (const auto& tensor : collection.add_file(open(shard))) found.emplace(tensor.name, shard);
  }
  const auto [in_index, in_shards] = std::ranges::mismatch(listed, found);
  if (in_index != listed.end() || in_shards != found.end()) {
    const bool index_first =
        in_shards == found.end() || (in_index != listed.end() && *in_index < *in_shards);
    fail(ErrorCode::malformed, file->path(), " and its shards disagree about the tensor ",
         quote(index_first ? in_index->first : in_shards->first));
  }
  return std::move(collection).take();
}

}  // namespace stepkeep
