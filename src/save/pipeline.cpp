#include "save/pipeline.hpp"

#include <algorithm>
#include <cstring>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "format/chunk_digests.hpp"
#include "format/dtype.hpp"
#include "format/names.hpp"
#include "tensor/health.hpp"
#include "tensor/samples.hpp"
#include "tensor/stream_copy.hpp"
#include "tensor/tensor_bytes.hpp"

namespace stepkeep {
namespace {

/// Only the optimizer changes these, and their owner keeps them alive beyond the hook.
bool can_be_deferred(const Tensor& tensor) {
  return (is_parameter(tensor.role) || tensor.role == Role::optimizer_state) && tensor.owner;
}

std::vector<const Tensor*> deferred_tensors(const ChunkMap& map) {
  std::vector<const Tensor*> deferred;
  for (const auto& file : map.files) {
    for (const auto& tensor : file.plan.tensors) {
      if (can_be_deferred(tensor)) deferred.push_back(&tensor);
    }
  }
  return deferred;
}

}  // namespace

Pipeline::Pipeline(std::vector<FilePlan> files, StagingBuffer& buffer, Options options)
    : options_(options),
      map_(std::move(files), options.threads, options.budget),
      ring_(buffer.reserve(map_.ring_bytes)),
      progress_(map_.chunks.size()) {
  for (const auto& file : map_.files) {
    for (const auto& tensor : file.plan.tensors) devices_.follow(tensor);
  }
  if (!devices_.is_empty()) buffer.pin(devices_.any_device());
}

std::span<std::byte> Pipeline::memory_of(const ChunkMap::Chunk& chunk) const {
  return ring_.subspan(chunk.place % ring_.size(), chunk.size);
}

template <class Ready>
void Pipeline::wait_until(std::condition_variable& changed, const Ready& ready) {
  std::unique_lock lock(mutex_);
  changed.wait(lock, [&] { return failure_ || ready(); });
  if (failure_) std::rethrow_exception(failure_);
}

void Pipeline::abort(std::exception_ptr failure) noexcept {
  const std::scoped_lock guard(mutex_);
  if (!failure_) failure_ = std::move(failure);
  filled_.notify_all();
  copied_.notify_all();
  room_made_.notify_all();
}

template <class Work>
void Pipeline::aborting_on_failure(const Work& work) noexcept {
  try {
    work();
  } catch (...) {
    abort(std::current_exception());
  }
}

// The snapshot.

void Pipeline::snapshot() noexcept {
  fill_all(Pieces::all);
  end_copying();
  aborting_on_failure([&] { DeviceCopies::wait(devices_.mark()); });
  end_snapshot();
}

void Pipeline::begin_overlap() noexcept {
  std::vector<const Tensor*> deferred;
  aborting_on_failure([&] { deferred = deferred_tensors(map_); });
  // An urgent piece cannot wait for room behind a deferred one.
  if (!map_.holds_everything || deferred.empty()) {
    snapshot();
    return;
  }
  is_overlapping_ = true;
  fill_all(Pieces::urgent);
  aborting_on_failure([&] {
    // Each sample from a device costs a call of its driver.
    const std::size_t most = devices_.is_empty() ? 4096 : 32;
    for (std::size_t index = 0; index < deferred.size(); index += deferred.size() / most + 1)
      sampled_.push_back(deferred[index]);
    samples_ = sample_tensors(sampled_, devices_);  // The urgent pieces have arrived by then.
    overlapping_copy_ = std::jthread([this] { copy_beside_training(); });
  });
}

void Pipeline::end_overlap() noexcept {
  if (snapshot_ended_) return;
  fill_the_rest(devices_.is_empty() ? 1 : options_.threads);
  // The thread waits, as the update may run on any stream. The passes that it has queued run on.
  aborting_on_failure([&] { DeviceCopies::wait(devices_.mark()); });
  check_overlap();
  end_snapshot();
}

void Pipeline::call_off_overlap() noexcept {
  const std::scoped_lock guard(check_mutex_);
  if (is_checked_ || !is_overlapping_) return;
  is_called_off_ = true;
  is_checked_ = true;
}

void Pipeline::check_overlap() noexcept {
  const std::scoped_lock guard(check_mutex_);
  if (is_checked_ || !is_overlapping_) return;
  aborting_on_failure([&] {
    require_unchanged();
    is_called_off_ = sample_tensors(sampled_, devices_) != samples_;
  });
  is_checked_ = true;
}

bool Pipeline::await_check(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  const bool is_over =
      filled_.wait_for(lock, patience, [&] { return failure_ || snapshot_ended_ || is_checked_; });
  if (failure_) std::rethrow_exception(failure_);
  return is_over;
}

void Pipeline::fill_all(Pieces pieces) noexcept {
  // An urgent pass is mostly a walk over tensors that it leaves alone.
  const auto threads = pieces == Pieces::urgent ? 1 : options_.threads;
  aborting_on_failure([&] {
    parallel_for(map_.chunks.size(), threads,
                 [&](std::size_t index) { aborting_on_failure([&] { fill(index, pieces); }); });
  });
}

void Pipeline::copy_beside_training() noexcept {
  // A device's copy engine serves in order. With no more than two chunks in its queue, the
  // trainer's own transfers get their turn.
  aborting_on_failure([&] {
    if (devices_.is_empty()) return;
    DeviceCopies::Marks before;
    while (const auto index = fill_next())
      DeviceCopies::wait(std::exchange(before, progress_[*index].arrival));
  });
  fill_the_rest(options_.threads);
  aborting_on_failure([&] { DeviceCopies::wait(devices_.mark()); });
  end_copying();
}

std::optional<std::size_t> Pipeline::fill_next() {
  const std::shared_lock guard(filling_);
  const auto index = next_to_fill_++;
  if (index >= map_.chunks.size()) return std::nullopt;
  fill(index, Pieces::deferred);
  return index;
}

void Pipeline::fill_the_rest(std::size_t threads) noexcept {
  const auto left = map_.chunks.size() - std::min<std::size_t>(next_to_fill_, map_.chunks.size());
  aborting_on_failure([&] {
    parallel_for(left, threads, [&](std::size_t) { aborting_on_failure([&] { fill_next(); }); });
  });
  const std::scoped_lock others_have_ended(filling_);
}

void Pipeline::end_copying() noexcept {
  const std::scoped_lock guard(mutex_);
  copying_ = false;
  copied_.notify_all();
}

void Pipeline::fill(std::size_t index, Pieces pieces) {
  const auto& chunk = map_.chunks[index];
  wait_until(room_made_, [&] {
    return chunk.place + chunk.size - map_.chunks[oldest_held_].place <= ring_.size();
  });
  const auto memory = memory_of(chunk);
  map_.for_each_piece(chunk, [&](const Tensor& tensor, auto offset, auto place, auto bytes) {
    if (pieces != Pieces::all && can_be_deferred(tensor) != (pieces == Pieces::deferred)) return;
    with_context(tensor.name, ErrorCode::callback_failed, [&] {
      copy_piece(tensor, offset, memory.subspan(place, bytes), progress_[index]);
    });
  });
  if (pieces == Pieces::urgent) return;

  const std::string_view head = map_.files[chunk.file].plan.head;
  if (chunk.begin < head.size()) {
    const auto part = head.substr(chunk.begin, chunk.size);
    std::memcpy(memory.data(), part.data(), part.size());
  }
  auto arrival = devices_.mark();
  const std::scoped_lock guard(mutex_);
  progress_[index].arrival = std::move(arrival);
  progress_[index].filled = true;
  filled_.notify_all();
}

void Pipeline::copy_piece(const Tensor& tensor, std::size_t offset, std::span<std::byte> to,
                          Progress& chunk) const {
  if (is_on_accelerator(tensor)) {
    std::ranges::move(devices_.copy_out(tensor, offset, to), std::back_inserter(chunk.blocks));
  } else if (map_.holds_everything && !tensor.access && is_packed(tensor)) {
    stream_copy(static_cast<const std::byte*>(tensor.data) + offset, to);
  } else {
    tensor.read(offset, to);
  }
}

void Pipeline::require_unchanged() const {
  for (const auto& file : map_.files) {
    for (const auto& tensor : file.plan.tensors) {
      if (!can_be_deferred(tensor) || !tensor.has_changed || !tensor.has_changed()) continue;
      fail(ErrorCode::invalid_use, quote(tensor.name), " of ", file.plan.name, " changed before ",
           "on_before_optimizer_step, while mode=overlap was copying it; use mode=async");
    }
  }
}

void Pipeline::end_snapshot() noexcept {
  // A framework may need its tensors to be let go on the thread that lent them.
  for (auto& file : map_.files) {
    for (auto& tensor : file.plan.tensors) {
      tensor.owner.reset();
      tensor.access.reset();
      tensor.has_changed = nullptr;
    }
  }
  const std::scoped_lock guard(mutex_);
  snapshot_ended_ = true;
  filled_.notify_all();
}

// The writing.

std::vector<Pipeline::Written> Pipeline::write(const Create& create) {
  std::vector<std::vector<Written>> by_file(map_.files.size());
  {
    // Every lane needs threads of its own: one that waited its turn would block the ring. There are
    // two, so that neither a write nor a sync ever waits for a hash.
    std::vector<std::jthread> threads;
    const auto start = [&](const std::vector<std::size_t>& lane, auto work) {
      threads.emplace_back(
          [this, &lane, work] { aborting_on_failure([&] { std::ranges::for_each(lane, work); }); });
    };
    aborting_on_failure([&] {
      for (const auto& lane : map_.lanes) {
        start(lane, [&](std::size_t file) { write_file(map_.files[file], create); });
        start(lane, [&](std::size_t file) { by_file[file] = inspect(map_.files[file], create); });
      }
    });
  }
  wait_until(filled_, [] { return true; });  // Throws any failure.
  std::vector<Written> written;
  for (auto& each : by_file) std::ranges::move(each, std::back_inserter(written));
  return written;
}

template <class Use>
void Pipeline::consume(const ChunkMap::File& file, const Use& use) {
  for (const auto index : file.chunks) {
    auto& progress = progress_[index];
    wait_until(filled_, [&] { return progress.filled; });
    DeviceCopies::wait(progress.arrival);
    {
      const std::scoped_lock guard(progress.reordering);
      for (const auto& block : std::exchange(progress.blocks, {})) block.to_row_major();
    }
    use(map_.chunks[index]);
    release(index);
  }
}

void Pipeline::write_file(const ChunkMap::File& output, const Create& create) {
  auto file = create(output.plan, output.starts.back());
  consume(output, [&](const auto& chunk) { file.write(memory_of(chunk)); });
  file.finish();
}

std::vector<Pipeline::Written> Pipeline::inspect(const ChunkMap::File& file, const Create& create) {
  // Hashing leaves the cores to a copy that waits for nothing.
  if (map_.holds_everything) wait_until(copied_, [&] { return !copying_; });
  constexpr auto block_bytes = ChunkDigests::chunk_bytes;
  const bool digests_chunks =
      options_.digest_chunks && !file.plan.tensors.empty() && file.starts.back() > block_bytes;
  FileRecorder recorder(options_.with_sha256);
  ChunkHasher chunk_hasher;
  HealthCheck health(file.plan);
  consume(file, [&](const ChunkMap::Chunk& chunk) {
    // Each block comes from memory once, and from the core's cache after that.
    for (std::size_t done = 0; done < chunk.size; done += block_bytes) {
      const ChunkMap::Chunk block{chunk.file, chunk.begin + done,
                                  std::min(block_bytes, chunk.size - done), chunk.place + done};
      recorder.update(memory_of(block));
      if (digests_chunks) chunk_hasher.update(memory_of(block));
      if (!options_.check_health) continue;
      map_.for_each_piece(block, [&](const Tensor& tensor, auto, auto place, auto bytes) {
        health.add(tensor, memory_of(block).subspan(place, bytes));
      });
    }
  });
  const Written result{file.plan.name, recorder.finish(), health.unhealthy()};
  if (!digests_chunks) return {result};
  const FilePlan digests{.name = names::digests_file(result.name),
                         .head = chunk_hasher.finish(result.record.xxh128),
                         .is_unchanged = file.plan.is_unchanged};
  auto output = create(digests, digests.head.size());
  output.write(digests.head);
  output.finish();
  return {result, {digests.name, record_text(digests.head, options_.with_sha256)}};
}

void Pipeline::release(std::size_t index) {
  const std::scoped_lock guard(mutex_);
  --progress_[index].users;
  while (oldest_held_ + 1 < progress_.size() && progress_[oldest_held_].users == 0) ++oldest_held_;
  room_made_.notify_all();
}

}  // namespace stepkeep
