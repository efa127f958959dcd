// What coordination costs. The ranks are threads with next to no state, and each has a TCPStore
// client of its own on loopback. docs/explanation/performance.md explains the rows.

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <cstdio>
#include <stepkeep/checkpointer.hpp>
#include <stepkeep/libtorch/world.hpp>
#include <thread>

#include "../adapters/libtorch/loopback_store.hpp"
#include "../support/counted.hpp"

namespace {

namespace fs = std::filesystem;
using namespace stepkeep;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int rounds = 3;
constexpr auto step_time = 100ms;

struct Number final : Stateful {
  float value = 0;
  std::optional<Slice> slice;

  State capture() override {
    return {.tensors = {{.name = "number", .shape = {1}, .data = &value, .slice = slice}}};
  }
};

/// Times what all ranks do, until the last of them is done, and counts what each does meanwhile.
class Meter {
 public:
  // By rank.
  std::vector<std::atomic<long>> calls;
  std::vector<std::atomic<long>> opens;
  // Of all ranks.
  std::atomic<long> bytes_read = 0;
  std::atomic<long> bytes_sent = 0;

  explicit Meter(int ranks) : calls(ranks), opens(ranks), everyone_(ranks) {}

  void synchronize() { everyone_.arrive_and_wait(); }

  /// Ends a span, which began at the last mark. One without a name is not reported.
  void mark(int rank, const std::string& name = "") {
    synchronize();
    if (rank == 0) {
      const auto now = Clock::now();
      Span span{std::chrono::duration<double>(now - std::exchange(began_, now)).count()};
      for (auto& count : calls) {
        const auto own = count.exchange(0);
        span.all_calls += own;
        span.most_calls = std::max(span.most_calls, own);
      }
      for (auto& count : opens) span.most_opens = std::max(span.most_opens, count.exchange(0));
      span.bytes_read = bytes_read.exchange(0);
      span.bytes_sent = bytes_sent.exchange(0);
      if (!name.empty()) spans_[name].push_back(span);
    }
    synchronize();
  }

  void print() {
    std::printf(
        "| Span | Seconds | Most calls by a rank | Calls by all | Most files opened |"
        " Bytes read by all | Bytes through the store |\n");
    std::printf("| --- | --- | --- | --- | --- | --- | --- |\n");
    for (auto& [name, spans] : spans_) {
      std::ranges::sort(spans, {}, &Span::seconds);
      const auto most = [&all = spans](long Span::* count) {
        return std::ranges::max(all, {}, count).*count;
      };
      std::printf("| %s | %.2f (%.2f to %.2f) | %ld | %ld | %ld | %ld | %ld |\n", name.c_str(),
                  spans[spans.size() / 2].seconds, spans.front().seconds, spans.back().seconds,
                  most(&Span::most_calls), most(&Span::all_calls), most(&Span::most_opens),
                  most(&Span::bytes_read), most(&Span::bytes_sent));
    }
  }

 private:
  struct Span {
    double seconds = 0;
    long most_calls = 0;
    long all_calls = 0;
    long most_opens = 0;
    long bytes_read = 0;
    long bytes_sent = 0;
  };

  std::barrier<> everyone_;
  Clock::time_point began_;
  std::map<std::string, std::vector<Span>> spans_;
};

/// One process's life: a start, some steps, three saves, and a requested one.
void live(const World& world, const fs::path& dir, Meter& meter) {
  const auto mark = [&](const std::string& name = "") { meter.mark(world.rank, name); };
  Number model;
  model.slice = {.whole = {world.size}, .offset = {world.rank}};
  Number rng;
  int saves_begun = 0;
  test::CountedFiles files(meter.bytes_read);
  files.before = [&](std::string_view call, const fs::path&) {
    if (call == "open") ++meter.opens[world.rank];
  };
  Checkpointer checkpoints(
      {.dir = dir, .at_steps = {11, 12, 13}, .save_final = false, .quiet = true},
      files.environment());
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
  for (const auto* name : {"A first save, until committed", "A later save, until committed"}) {
    checkpoints.on_step_end(++step);
    checkpoints.wait();
    mark(name);
  }
  checkpoints.on_step_end(++step);
  mark("The stall of a later save");
  checkpoints.wait();
  mark();
  if (world.rank == world.size - 1) checkpoints.request_save();
  while (saves_begun < 4) train();
  mark("From a request to the end of its stall");
  checkpoints.on_train_end();
}

void print_files(const fs::path& checkpoint) {
  std::printf("\n%td files, a manifest of %ju bytes, and XXH128SUMS of %ju\n",
              std::distance(fs::directory_iterator(checkpoint), {}),
              fs::file_size(checkpoint / "manifest.json"),
              fs::file_size(checkpoint / "XXH128SUMS"));
}

}  // namespace

int main(int argc, char** argv) try {
  const int size = argc == 3 ? std::stoi(argv[2]) : 1024;
  if (argc < 2 || argc > 3 || size < 2) {
    std::fputs("usage: bench_ranks FOLDER [RANKS], with at least 2 ranks\n", stderr);
    return 2;
  }
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;  // One process has all ranks' sockets and files.
    setrlimit(RLIMIT_NOFILE, &limit);
  }
  const auto root = fs::path(argv[1]) / ("bench-ranks-" + std::to_string(getpid()));
  const auto server = test::serve_on_loopback();
  const auto own_keys = server->getNumKeys();
  Meter meter(size);
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    auto world = libtorch::make_world(server, rank, size);
    world.store->get("stepkeep/none");  // Connects, which is not what is measured.
    world.store =
        std::make_shared<test::CountedStore>(world.store, meter.calls[rank], meter.bytes_sent);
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
