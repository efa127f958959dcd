#include "transfer/pipeline.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <thread>

#include "fail.hpp"
#include "format/checksums.hpp"
#include "transfer/health.hpp"
#include "transfer/parallel.hpp"

namespace stepkeep {
namespace {

/// Chunks start on these boundaries, in memory and in files, as direct I/O demands.
constexpr std::size_t page = 4096;
constexpr std::size_t largest_chunk = std::size_t{8} << 20U;

std::uint64_t whole_pages(std::uint64_t bytes) { return (bytes + page - 1) / page * page; }

}  // namespace

std::size_t Pipeline::lanes_for(std::size_t threads) {
  // Twice the threads, so that while one lane waits for the disk another has the core.
  return std::min<std::size_t>(2 * threads, std::max<std::size_t>(threads, 16));
}

std::size_t Pipeline::full_budget(const std::vector<FilePlan>& files) {
  std::size_t bytes = 0;
  for (const auto& file : files) bytes += whole_pages(file.bytes());
  return bytes;
}

Pipeline::Pipeline(std::vector<FilePlan> files, StagingBuffer& buffer, Options options)
    : options_(options) {
  const auto everything = full_budget(files);
  for (auto& plan : files) {
    std::vector<std::uint64_t> starts{plan.head.size()};
    for (const auto& tensor : plan.tensors) starts.push_back(starts.back() + tensor.bytes());
    outputs_.push_back({.plan = std::move(plan), .starts = std::move(starts), .chunks = {}});
  }
  if (outputs_.empty()) return;
  assign_lanes(std::min(outputs_.size(), lanes_for(options.threads)));

  const bool fits = everything <= options.budget;
  const auto ring_bytes = fits ? everything : options.budget / page * page;
  const auto share = ring_bytes / (2 * lanes_.size()) / page * page;
  cut_chunks(fits ? largest_chunk : std::clamp(share, page, largest_chunk), ring_bytes);
  ring_ = buffer.reserve(ring_bytes);
  hashing_deferred_ = fits;
}

/// The largest file goes to the lane with the least to do, and so on.
void Pipeline::assign_lanes(std::size_t count) {
  std::vector<std::size_t> files(outputs_.size());
  std::iota(files.begin(), files.end(), 0);
  const auto bytes_of = [&](std::size_t file) { return outputs_[file].starts.back(); };
  std::ranges::stable_sort(files, std::greater{}, bytes_of);
  lanes_.resize(count);
  std::vector<std::uint64_t> loads(count);
  for (const auto file : files) {
    const auto lane = static_cast<std::size_t>(std::ranges::min_element(loads) - loads.begin());
    lanes_[lane].push_back(file);
    loads[lane] += bytes_of(file);
  }
}

/// Lanes take turns, so the oldest chunk in the ring is always one that its lane can write next.
void Pipeline::cut_chunks(std::size_t chunk_bytes, std::size_t ring_bytes) {
  std::vector<std::pair<std::size_t, Chunk>> turns;
  for (const auto& lane : lanes_) {
    std::size_t turn = 0;
    for (const auto file : lane) {
      const auto end = outputs_[file].starts.back();
      for (std::uint64_t begin = 0; begin < end; begin += chunk_bytes) {
        const auto size = std::min<std::uint64_t>(chunk_bytes, end - begin);
        turns.emplace_back(turn++, Chunk{.file = file, .begin = begin, .size = size});
      }
    }
  }
  std::ranges::stable_sort(turns, {}, &std::pair<std::size_t, Chunk>::first);
  std::uint64_t place = 0;
  for (auto& [turn, chunk] : turns) {
    const auto left_in_lap = ring_bytes - place % ring_bytes;
    chunk.place = chunk.size <= left_in_lap ? place : place + left_in_lap;
    place = chunk.place + whole_pages(chunk.size);
    outputs_[chunk.file].chunks.push_back(chunks_.size());
    chunks_.push_back(chunk);
  }
}

std::span<std::byte> Pipeline::memory_of(const Chunk& chunk) const {
  return ring_.subspan(chunk.place % ring_.size(), chunk.size);
}

/// Calls `visit(tensor, offset in the tensor, memory)` for each tensor that the chunk touches.
template <class Visit>
void Pipeline::for_each_piece(const Chunk& chunk, const Visit& visit) const {
  const auto& [plan, starts, chunks] = outputs_[chunk.file];
  const auto end = chunk.begin + chunk.size;
  const auto after = std::ranges::upper_bound(starts, chunk.begin) - starts.begin();
  for (auto i = static_cast<std::size_t>(std::max<std::ptrdiff_t>(after - 1, 0));
       i < plan.tensors.size() && starts[i] < end; ++i) {
    const auto from = std::max(starts[i], chunk.begin);
    const auto size = std::min(starts[i + 1], end) - from;
    visit(plan.tensors[i], from - starts[i], memory_of(chunk).subspan(from - chunk.begin, size));
  }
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
  chunk_filled_.notify_all();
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

void Pipeline::snapshot() noexcept {
  aborting_on_failure([&] {
    parallel_for(chunks_.size(), options_.threads,
                 [&](std::size_t index) { aborting_on_failure([&] { fill(chunks_[index]); }); });
  });
  hashing_deferred_ = false;
  // A framework may need its tensors to be let go on the thread that lent them.
  for (auto& output : outputs_) {
    for (auto& tensor : output.plan.tensors) {
      tensor.owner.reset();
      tensor.access.reset();
    }
  }
}

void Pipeline::fill(Chunk& chunk) {
  wait_until(room_made_, [&] {
    return chunk.place + chunk.size - chunks_[oldest_held_].place <= ring_.size();
  });
  const std::string_view head = outputs_[chunk.file].plan.head;
  if (chunk.begin < head.size()) {
    const auto part = head.substr(chunk.begin, chunk.size);
    std::memcpy(memory_of(chunk).data(), part.data(), part.size());
  }
  for_each_piece(chunk, [](const Tensor& tensor, std::size_t offset, std::span<std::byte> memory) {
    with_context(tensor.name, ErrorCode::callback_failed, [&] { tensor.read(offset, memory); });
  });
  const std::scoped_lock guard(mutex_);
  chunk.filled = true;
  chunk_filled_.notify_all();
}

std::vector<Pipeline::Written> Pipeline::write(Disk disk, const Path& folder) {
  std::vector<Written> written(outputs_.size());
  {
    // Every lane needs a thread of its own: one that waited its turn would block the ring.
    std::vector<std::jthread> threads;
    aborting_on_failure([&] {
      for (const auto& lane : lanes_) {
        threads.emplace_back([&] {
          aborting_on_failure([&] {
            for (const auto file : lane) written[file] = write_file(outputs_[file], disk, folder);
          });
        });
      }
    });
  }
  const std::scoped_lock guard(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  return written;
}

Pipeline::Written Pipeline::write_file(const Output& output, Disk disk, const Path& folder) {
  Written result{
      .name = output.plan.name, .bytes = output.starts.back(), .sha256 = {}, .unhealthy = {}};
  auto file = disk.create(folder / result.name, result.bytes);
  Sha256 hash;
  std::size_t hashed = 0;
  const auto hash_up_to = [&](std::size_t count) {
    for (; hashed < count; ++hashed) {
      auto& chunk = chunks_[output.chunks[hashed]];
      hash.update(memory_of(chunk));
      if (options_.check_health && result.unhealthy.empty())
        result.unhealthy = find_unhealthy(chunk);
      release(chunk);
    }
  };
  for (std::size_t i = 0; i < output.chunks.size(); ++i) {
    const auto& chunk = chunks_[output.chunks[i]];
    wait_until(chunk_filled_, [&] { return chunk.filled; });
    file.write(memory_of(chunk));
    // Catching up two chunks at a time keeps the disk busy meanwhile.
    if (!hashing_deferred_) hash_up_to(std::min(i + 1, hashed + 2));
  }
  hash_up_to(output.chunks.size());
  result.sha256 = hash.finish();
  file.finish();
  return result;
}

std::string Pipeline::find_unhealthy(const Chunk& chunk) const {
  std::string found;
  for_each_piece(chunk, [&](const Tensor& tensor, std::size_t, std::span<std::byte> memory) {
    if (!found.empty() || !is_unhealthy(tensor.dtype, tensor.role, memory)) return;
    const bool has_nan = is_unhealthy(tensor.dtype, Role::buffer, memory);
    found = cat(has_nan ? "NaN" : "infinity", " in ", quote(tensor.name), " of ",
                outputs_[chunk.file].plan.name);
  });
  return found;
}

void Pipeline::release(Chunk& chunk) {
  const std::scoped_lock guard(mutex_);
  chunk.released = true;
  while (oldest_held_ + 1 < chunks_.size() && chunks_[oldest_held_].released) ++oldest_held_;
  room_made_.notify_all();
}

}  // namespace stepkeep
