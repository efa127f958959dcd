#include "tensor/watch_reads.hpp"

#include "format/ties.hpp"

namespace stepkeep {
namespace {

class Watched final : public TensorAccess {
 public:
  Watched(Tensor source, Progress progress)
      : source_(std::move(source)), progress_(std::move(progress)) {}

  void read(std::size_t offset, std::span<std::byte> out) const override {
    source_.read(offset, out);
    progress_(out.size());
  }
  void write(std::size_t offset, std::span<const std::byte> in) const override {
    source_.write(offset, in);
  }

 private:
  Tensor source_;
  Progress progress_;
};

}  // namespace

std::uint64_t distinct_bytes(std::span<const Tensor> tensors) {
  const auto first = first_of_ties(tensors);
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) bytes += first[i] == i ? tensors[i].bytes() : 0;
  return bytes;
}

void watch_reads(std::span<Tensor> tensors, const Progress& progress) {
  const auto first = first_of_ties(tensors);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    auto& tensor = tensors[i];
    tensor.access =
        first[i] == i ? std::make_shared<Watched>(tensor, progress) : tensors[first[i]].access;
  }
}

}  // namespace stepkeep
