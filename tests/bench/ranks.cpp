// What coordination costs. The ranks are threads with next to no state, and each has a TCPStore
// client of its own on loopback. docs/ranks.md explains the rows.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <cstdio>
#include <stepkeep/checkpointer.hpp>
#include <stepkeep/libtorch/world.hpp>
#include <thread>

#include "../adapters/libtorch/loopback_store.hpp"

namespace {

namespace fs = std::filesystem;
using namespace stepkeep;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int rounds = 3;
constexpr auto step_time = 100ms;

class CountedStore final : public KeyValueStore {
 public:
  CountedStore(std::shared_ptr<KeyValueStore> store, std::atomic<long>& calls)
      : store_(std::move(store)), calls_(calls) {}

  void set(const std::string& key, const std::string& value) override { use().set(key, value); }
  std::optional<std::string> get(const std::string& key) override { return use().get(key); }
  void remove(const std::string& key) override { use().remove(key); }

 private:
  KeyValueStore& use() {
    ++calls_;
    return *store_;
  }

  std::shared_ptr<KeyValueStore> store_;
  std::atomic<long>& calls_;
};

struct Number final : Stateful {
  float value = 0;

  State capture() override {
    return {.tensors = {{.name = "number", .shape = {1}, .data = &value}}};
  }
};

/// Times what all ranks do, until the last of them is done, and counts their calls of the store.
class Meter {
 public:
  std::atomic<long> main_calls = 0;
  std::atomic<long> other_calls = 0;

  explicit Meter(int ranks) : everyone_(ranks) {}

  void synchronize() { everyone_.arrive_and_wait(); }

  /// Ends a span, which began at the last mark. One without a name is not reported.
  void mark(int rank, const std::string& name = "") {
    synchronize();
    if (rank == 0) {
      const auto now = Clock::now();
      const std::chrono::duration<double, std::milli> time = now - std::exchange(began_, now);
      const Span span{time.count(), main_calls.exchange(0), other_calls.exchange(0)};
      if (!name.empty()) spans_[name].push_back(span);
    }
    synchronize();
  }

  void print() {
    std::printf("| Span | Median, ms | Range | Calls of rank 0 | Of the others |\n");
    std::printf("| --- | --- | --- | --- | --- |\n");
    for (auto& [name, spans] : spans_) {
      std::ranges::sort(spans, {}, &Span::milliseconds);
      const auto& median = spans[spans.size() / 2];
      std::printf("| %s | %.0f | %.0f to %.0f | %ld | %ld |\n", name.c_str(), median.milliseconds,
                  spans.front().milliseconds, spans.back().milliseconds, median.main_calls,
                  median.other_calls);
    }
  }

 private:
  struct Span {
    double milliseconds;
    long main_calls;
    long other_calls;
  };

  std::barrier<> everyone_;
  Clock::time_point began_;
  std::map<std::string, std::vector<Span>> spans_;
};

/// One process's life: a start, some steps, a save, and a requested one.
void live(const World& world, const fs::path& dir, Meter& meter) {
  const auto mark = [&](const std::string& name = "") { meter.mark(world.rank, name); };
  Number model;  // Not sliced: one process cannot hold every file open for every rank.
  Number rng;
  int saves_begun = 0;
  Checkpointer checkpoints({.dir = dir, .save_final = false, .quiet = true});
  checkpoints.join(world);
  checkpoints.track("model", model);
  checkpoints.track("rng", rng, Sharing::per_rank);
  checkpoints.add_listener(
      [&](const Event& e) { saves_begun += e.kind == Event::Kind::started ? 1 : 0; });

  mark();
  auto step = checkpoints.on_train_begin().step;
  const bool has_resumed = step > 0;
  mark(has_resumed ? "Resume" : "Fresh start");
  if (has_resumed) {
    checkpoints.on_train_end();
    return;
  }

  const auto train = [&] {
    std::this_thread::sleep_for(step_time);
    meter.synchronize();
    checkpoints.on_step_end(++step);
  };
  for (auto time = 0ms; time < 1s; time += step_time) train();
  mark("Ten steps without a save");
  checkpoints.save(step);
  mark("Stall of a save");
  checkpoints.wait();
  mark("From there to the commit");
  if (world.rank == world.size - 1) checkpoints.request_save();
  while (saves_begun < 2) train();
  mark("From a request to the end of its stall");
  checkpoints.on_train_end();
}

void print_files(const fs::path& checkpoint) {
  std::printf("\n%td files, a manifest of %ju bytes, and SHA256SUMS of %ju\n",
              std::distance(fs::directory_iterator(checkpoint), {}),
              fs::file_size(checkpoint / "manifest.json"),
              fs::file_size(checkpoint / "SHA256SUMS"));
}

}  // namespace

int main(int argc, char** argv) try {
  const int size = argc == 3 ? std::stoi(argv[2]) : 256;
  if (argc < 2 || argc > 3 || size < 2) {
    std::fputs("usage: bench_ranks FOLDER [RANKS], with at least 2 ranks\n", stderr);
    return 2;
  }
  const auto root = fs::path(argv[1]) / ("bench-ranks-" + std::to_string(getpid()));
  const auto server = test::serve_on_loopback();
  const auto own_keys = server->getNumKeys();
  Meter meter(size);
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    auto world = libtorch::make_world(server, rank, size);
    world.store = std::make_shared<CountedStore>(world.store,
                                                 rank == 0 ? meter.main_calls : meter.other_calls);
    ranks.emplace_back([&, world] {
      for (int life = 0; life < 2 * rounds; ++life)
        live(world, root / std::to_string(life / 2), meter);
    });
  }
  ranks.clear();
  meter.print();
  print_files(Checkpointer({.dir = root / "0"}).list().back().path);
  std::printf("%lld keys left in the store\n",
              static_cast<long long>(server->getNumKeys() - own_keys));
  fs::remove_all(root);
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_ranks: %s\n", error.what());
  return 1;
}
