#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>

#include "stepkeep/world.hpp"

namespace stepkeep::test {

/// Between ranks that are threads. A send waits for its receive, so that a wrong order shows.
class Wires {
 public:
  std::shared_ptr<Transport> end_for(int rank) { return std::make_shared<End>(*this, rank); }

  std::atomic<std::size_t> bytes_moved = 0;

 private:
  struct End final : Transport {
    End(Wires& all, int own) : wires(all), rank(own) {}

    void send(int to_rank, std::span<const std::byte> bytes) override {
      std::unique_lock lock(wires.mutex_);
      wires.offered_[{rank, to_rank}] = bytes;
      wires.changed_.notify_all();
      wires.changed_.wait(lock, [&] { return !wires.offered_.contains({rank, to_rank}); });
    }
    void receive(int from_rank, std::span<std::byte> bytes) override {
      std::unique_lock lock(wires.mutex_);
      wires.changed_.wait(lock, [&] { return wires.offered_.contains({from_rank, rank}); });
      const auto offered = wires.offered_.extract({from_rank, rank}).mapped();
      wires.changed_.notify_all();
      if (offered.size() != bytes.size()) throw std::logic_error("the sizes differ");
      std::ranges::copy(offered, bytes.begin());
      wires.bytes_moved += bytes.size();
    }

    Wires& wires;
    int rank;
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<int, int>, std::span<const std::byte>> offered_;
};

}  // namespace stepkeep::test
