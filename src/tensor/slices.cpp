#include "tensor/slices.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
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

  [[nodiscard]] std::int64_t elements() const {
    return std::reduce(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies{});
  }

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

/// Whether the pieces and `target` are both blocks, or both runs of elements.
bool is_alike(const std::vector<Piece>& pieces, const Tensor& target) {
  return pieces.empty() || pieces[0].box.sizes.size() == target.shape.size();
}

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

/// The pieces without empty and repeated ones. They must cover `wanted`, a slice or the whole. If
/// it is cut in another way than they are, they must cover the whole.
std::vector<Piece> tiling(const Tensor& whole, std::vector<Piece> pieces, const Tensor& wanted,
                          std::string_view source) {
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
  const auto box = is_alike(pieces, wanted) ? Box(wanted) : Box(frame_of(pieces[0].tensor));
  std::int64_t covered = 0;
  for (const auto& piece : pieces) covered += box.within(piece.box).elements();
  const auto elements = box.is_empty() ? 0 : box.elements();
  if (covered != elements) refuse("cover ", covered, " of its ", elements, " elements");
  return pieces;
}

/// `pieces` are a tiling of all of it.
std::shared_ptr<const TensorAccess> join(const Tensor& whole, const std::vector<Piece>& pieces) {
  const Box all(pieces.empty() ? whole.shape : frame_of(pieces[0].tensor));
  return std::make_shared<JoinedSlices>(all, pieces);
}

class JoinedOnDemand final : public TensorAccess {
 public:
  JoinedOnDemand(Tensor whole, FindSlices find, FindParts find_parts, std::string source)
      : whole_(std::move(whole)),
        find_(std::move(find)),
        find_parts_(std::move(find_parts)),
        source_(std::move(source)) {}

  [[nodiscard]] std::vector<std::size_t> parts_for(const Tensor& target) const {
    return target.bytes() == 0 ? std::vector<std::size_t>() : find_parts_(target);
  }
  [[nodiscard]] std::vector<Piece> pieces_for(const Tensor& target) const {
    std::vector<Piece> pieces;
    if (target.bytes() == 0) return pieces;
    for (auto& slice : find_(target)) pieces.push_back({Box(slice), std::move(slice)});
    return tiling(whole_, std::move(pieces), target, source_);
  }

  void read(std::size_t offset, std::span<std::byte> out) const override {
    joined().read(offset, out);
  }
  void write(std::size_t offset, std::span<const std::byte> in) const override {
    joined().write(offset, in);
  }

 private:
  const TensorAccess& joined() const {
    const std::scoped_lock guard(mutex_);
    if (!joined_) joined_ = join(whole_, pieces_for(whole_));
    return *joined_;
  }

  Tensor whole_;
  FindSlices find_;
  FindParts find_parts_;
  std::string source_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const TensorAccess> joined_;
};

/// Tensors that are no join of slices are their own only piece.
std::vector<Piece> pieces_for(const Tensor& whole, const Tensor& target) {
  if (const auto* later = dynamic_cast<const JoinedOnDemand*>(whole.access.get()))
    return later->pieces_for(target);
  if (const auto* joined = dynamic_cast<const JoinedSlices*>(whole.access.get()))
    return joined->pieces();
  return {Piece{Box(whole), whole}};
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
    const auto pieces = tiling(whole, std::move(pieces_of.at(whole.name)), whole, source);
    std::vector<std::pair<const void*, Box>> identity;
    identity.reserve(pieces.size());
    for (const auto& piece : pieces) identity.emplace_back(piece.tensor.access.get(), piece.box);
    auto& access = joined[std::move(identity)];
    if (!access) access = join(whole, pieces);
    whole.access = access;
  }
  return wholes;
}

std::vector<Tensor> slices_of(const Tensor& whole) {
  std::vector<Tensor> slices;
  for (auto& piece : pieces_for(whole, whole)) slices.push_back(std::move(piece.tensor));
  return slices;
}

std::shared_ptr<const TensorAccess> join_on_demand(Tensor whole, FindSlices find,
                                                   FindParts find_parts, std::string source) {
  return std::make_shared<JoinedOnDemand>(std::move(whole), std::move(find), std::move(find_parts),
                                          std::move(source));
}

bool is_joined_on_demand(const Tensor& tensor) {
  return dynamic_cast<const JoinedOnDemand*>(tensor.access.get()) != nullptr;
}

std::vector<std::size_t> parts_for_window(const Tensor& whole, const Tensor& target) {
  const auto* later = dynamic_cast<const JoinedOnDemand*>(whole.access.get());
  return later != nullptr ? later->parts_for(target) : std::vector<std::size_t>();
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
  auto pieces = pieces_for(whole, target);
  // Between blocks and runs of elements, the way is through the whole.
  if (!is_alike(pieces, target)) pieces = {Piece{Box(frame_of(target)), whole}};
  return {.name = whole.name,
          .dtype = whole.dtype,
          .shape = target.shape,
          .access = std::make_shared<JoinedSlices>(Box(target), pieces)};
}

}  // namespace stepkeep
