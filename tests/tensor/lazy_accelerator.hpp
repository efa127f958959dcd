#pragma once

#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "io/accelerator.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {

/// Streams whose work runs as late as CUDA's rules allow: only when a thread waits for it, or for
/// work that was ordered after it. A missing wait therefore shows as wrong values.
class LazyAccelerator final : public Accelerator {
 public:
  int pins = 0;
  int unpinned_copies = 0;
  std::map<std::thread::id, int> host_waits;
  std::atomic<std::size_t> bytes_asked_for = 0;  ///< By `copy_out`.
  /// While set, a wait on any other thread does not return, and so runs nothing.
  std::atomic<bool> workers_stalled = false;

  LazyAccelerator() { use_accelerator(this); }
  ~LazyAccelerator() override { use_accelerator(nullptr); }

  /// Queues a kernel.
  void launch(const Device& stream, std::function<void()> work) {
    const std::scoped_lock guard(mutex_);
    streams_[{stream.index, stream.stream}].queued.push_back(std::move(work));
  }
  void synchronize(const Device& stream) { reach(mark(stream)); }

  std::shared_ptr<void> pin(int, std::span<std::byte> memory) override {
    const std::scoped_lock guard(mutex_);
    ++pins;
    pinned_ = memory;
    return {memory.data(), [this](void*) { pinned_ = {}; }};
  }
  Device copy_stream(int device) override { return {Device::Kind::cuda, device, this}; }

  Mark mark(const Device& stream) override {
    const std::scoped_lock guard(mutex_);
    auto& marked = streams_[{stream.index, stream.stream}];
    return std::make_shared<Point>(&marked, marked.done + marked.queued.size());
  }
  void make_wait(const Device& stream, const Mark& mark) override {
    launch(stream, [this, mark] { reach(mark); });
  }
  void copy_out(const Device& stream, const std::byte* from, std::span<std::byte> to) override {
    bytes_asked_for += to.size();
    launch(stream, [=, this] { copy(to.data(), from, to); });
  }
  void copy_in(const Device& stream, std::span<const std::byte> from, std::byte* to) override {
    launch(stream, [=, this] { copy(to, from.data(), from); });
  }
  void wait(const Mark& mark) override {
    if (std::this_thread::get_id() != trainer_) workers_stalled.wait(true);
    const std::scoped_lock guard(mutex_);
    ++host_waits[std::this_thread::get_id()];
    reach(mark);
  }

 private:
  struct Stream {
    std::deque<std::function<void()>> queued;
    std::size_t done = 0;
  };
  using Point = std::pair<Stream*, std::size_t>;

  void reach(const Mark& mark) {
    const std::scoped_lock guard(mutex_);
    const auto [stream, position] = *static_cast<const Point*>(mark.get());
    for (; stream->done < position; ++stream->done) {
      stream->queued.front()();
      stream->queued.pop_front();
    }
  }

  void copy(std::byte* to, const std::byte* from, std::span<const std::byte> host) {
    const bool is_pinned = host.data() >= pinned_.data() &&
                           host.data() + host.size() <= pinned_.data() + pinned_.size();
    unpinned_copies += is_pinned ? 0 : 1;
    std::memcpy(to, from, host.size());
  }

  std::thread::id trainer_ = std::this_thread::get_id();
  std::recursive_mutex mutex_;
  std::map<std::pair<int, void*>, Stream> streams_;
  std::span<std::byte> pinned_;
};

}  // namespace stepkeep::test
