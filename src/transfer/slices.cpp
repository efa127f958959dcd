#include "transfer/slices.hpp"

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_map>

#include "base/fail.hpp"
#include "format/dtype.hpp"

namespace stepkeep {
namespace {

/// A block of elements, in the whole tensor's coordinates.
struct Box {
  Shape begin;
  Shape sizes;

  explicit Box(const Tensor& tensor)
      : begin(tensor.slice ? tensor.slice->offset : Shape(tensor.shape.size())),
        sizes(tensor.shape) {}
  /// All of `frame`.
  explicit Box(const Shape& frame) : begin(frame.size()), sizes(frame) {}

  [[nodiscard]] std::int64_t end(std::size_t axis) const { return begin[axis] + sizes[axis]; }
  [[nodiscard]] bool is_empty() const { return std::ranges::count(sizes, 0) > 0; }

  [[nodiscard]] Box within(Box other) const {
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      const auto last = std::min(end(axis), other.end(axis));
      other.begin[axis] = std::max(begin[axis], other.begin[axis]);
      other.sizes[axis] = std::max<std::int64_t>(last - other.begin[axis], 0);
    }
    return other;
  }

  /// Where the `index`th element of `inner` is in this box. Both count in row-major order.
  [[nodiscard]] std::int64_t place_of(const Box& inner, std::int64_t index) const {
    std::int64_t place = 0;
    std::int64_t stride = 1;
    for (auto axis = sizes.size(); axis-- > 0; stride *= sizes[axis]) {
      place += (inner.begin[axis] - begin[axis] + index % inner.sizes[axis]) * stride;
      index /= inner.sizes[axis];
    }
    return place;
  }

  auto operator<=>(const Box&) const = default;
};

struct Piece {
  Box box;
  Tensor tensor;
};

/// Reads a box from the pieces that cover it.
class JoinedSlices final : public TensorAccess {
 public:
  JoinedSlices(Box box, const std::vector<Piece>& pieces) : box_(std::move(box)) {
    std::ranges::copy_if(pieces, std::back_inserter(pieces_),
                         [&](const Piece& piece) { return !box_.within(piece.box).is_empty(); });
  }

  [[nodiscard]] const std::vector<Piece>& pieces() const { return pieces_; }
  [[nodiscard]] std::size_t axes() const { return box_.sizes.size(); }

  void read(std::size_t offset, std::span<std::byte> out) const override {
    for (const auto& piece : pieces_) read_from(piece, offset, out);
  }
  void write(std::size_t, std::span<const std::byte>) const override {
    fail(ErrorCode::invalid_use, "a checkpoint's tensors can only be read");
  }

 private:
  /// What the box and the piece share falls into equal runs that have no gap in either.
  void read_from(const Piece& piece, std::size_t offset, std::span<std::byte> out) const {
    const auto shared = box_.within(piece.box);
    std::int64_t run = 1;
    std::int64_t runs = 1;
    bool is_unbroken = true;
    for (auto axis = shared.sizes.size(); axis-- > 0;) {
      const auto size = shared.sizes[axis];
      (is_unbroken ? run : runs) *= size;
      is_unbroken &= size == box_.sizes[axis] && size == piece.box.sizes[axis];
    }
    const auto element = static_cast<std::int64_t>(element_size(piece.tensor.dtype));
    const auto first = static_cast<std::int64_t>(offset) / element;
    const auto last = first + std::ssize(out) / element;
    const auto start_of = [&](std::int64_t index) { return box_.place_of(shared, index * run); };
    const auto indices = std::views::iota(std::int64_t{0}, runs);
    auto index = std::ranges::partition_point(
        indices, [&](std::int64_t each) { return start_of(each) + run <= first; });
    for (; index != indices.end() && start_of(*index) < last; ++index) {
      const auto start = start_of(*index);
      const auto from = std::max(start, first);
      const auto count = std::min(start + run, last) - from;
      piece.tensor.read((piece.box.place_of(shared, *index * run) + from - start) * element,
                        out.subspan((from - first) * element, count * element));
    }
  }

  Box box_;
  std::vector<Piece> pieces_;
};

/// `pieces` are sorted, so they are in order along the first axis on which they differ.
bool any_overlap(const std::vector<Piece>& pieces) {
  if (pieces.size() < 2) return false;
  const auto& lowest = pieces.front().box.begin;
  const auto axis = static_cast<std::size_t>(
      std::ranges::mismatch(lowest, pieces.back().box.begin).in1 - lowest.begin());
  if (axis == lowest.size()) return true;
  for (auto piece = pieces.begin(); piece != pieces.end(); ++piece) {
    const auto end = piece->box.end(axis);
    for (auto next = piece + 1; next != pieces.end() && next->box.begin[axis] < end; ++next) {
      if (!piece->box.within(next->box).is_empty()) return true;
    }
  }
  return false;
}

/// The pieces without empty and repeated ones.
std::vector<Piece> tiling(const Tensor& whole, std::vector<Piece> pieces, std::string_view source) {
  const auto refuse = [&](const auto&... cause) {
    fail(ErrorCode::malformed, source, ": the slices of ", quote(whole.name), ' ', cause...);
  };
  for (const auto& piece : pieces) {
    if (piece.tensor.dtype == whole.dtype && whole_shape(piece.tensor) == whole.shape) continue;
    refuse("belong to both ", describe_type(whole), " and ", describe_type(piece.tensor));
  }
  std::erase_if(pieces, [](const Piece& piece) { return piece.box.is_empty(); });
  const auto is_flat = [](const Piece& piece) { return is_flat_slice(piece.tensor); };
  if (std::ranges::any_of(pieces, is_flat) && !std::ranges::all_of(pieces, is_flat)) {
    refuse("are both blocks and runs of elements");
  }
  std::ranges::stable_sort(pieces, {}, &Piece::box);
  pieces.erase(std::ranges::unique(pieces, {}, &Piece::box).begin(), pieces.end());
  if (any_overlap(pieces)) refuse("overlap");
  std::size_t bytes = 0;
  for (const auto& piece : pieces) bytes += piece.tensor.bytes();
  const auto element = element_size(whole.dtype);
  if (bytes != whole.bytes()) {
    refuse("cover ", bytes / element, " of its ", whole.bytes() / element, " elements");
  }
  return pieces;
}

}  // namespace

std::vector<Tensor> join_slices(std::vector<Tensor> tensors, std::string_view source) {
  std::vector<Tensor> wholes;
  std::unordered_map<std::string, std::vector<Piece>> pieces_of;
  for (auto& tensor : tensors) {
    auto& pieces = pieces_of[tensor.name];
    if (pieces.empty()) {
      wholes.push_back({.name = tensor.name, .dtype = tensor.dtype, .shape = whole_shape(tensor)});
    }
    pieces.push_back({Box(tensor), std::move(tensor)});
  }
  // Names whose pieces are all tied share one JoinedSlices, and so stay tied.
  std::map<std::vector<std::pair<const void*, Box>>, std::shared_ptr<const TensorAccess>> joined;
  for (auto& whole : wholes) {
    const auto pieces = tiling(whole, std::move(pieces_of.at(whole.name)), source);
    std::vector<std::pair<const void*, Box>> identity;
    identity.reserve(pieces.size());
    for (const auto& piece : pieces) identity.emplace_back(piece.tensor.access.get(), piece.box);
    auto& access = joined[std::move(identity)];
    const Box all(pieces.empty() ? whole.shape : frame_of(pieces[0].tensor));
    if (!access) access = std::make_shared<JoinedSlices>(all, pieces);
    whole.access = access;
  }
  return wholes;
}

void merge_values(Json& merged, Json value) {
  if (merged.is_null()) {
    merged = std::move(value);
  } else if (merged.is_object() && value.is_object()) {
    for (auto& member : value.get_object())
      merge_values(merged.get_object()[member.key()], std::move(member.value()));
  } else if (merged.is_array() && value.is_array() && merged != value) {
    std::ranges::move(value.get_array(), std::back_inserter(merged.get_array()));
  }
}

Tensor window(const Tensor& whole, const Tensor& target) {
  const auto* joined = dynamic_cast<const JoinedSlices*>(whole.access.get());
  // Between blocks and runs of elements, the way is through the whole.
  const bool is_alike = joined != nullptr && joined->axes() == target.shape.size();
  const auto pieces =
      is_alike ? joined->pieces() : std::vector{Piece{Box(frame_of(target)), whole}};
  return {.name = whole.name,
          .dtype = whole.dtype,
          .shape = target.shape,
          .access = std::make_shared<JoinedSlices>(Box(target), pieces)};
}

}  // namespace stepkeep
