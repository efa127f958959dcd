#include "stepkeep/reader.hpp"

#include <cmath>
#include <thread>

#include "base/parallel.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"
#include "weights/run_reader.hpp"

namespace stepkeep {
namespace {

/// All of them, without a `last` step.
std::set<std::string> ids_up_to(const History& history, std::optional<Step> last) {
  std::set<std::string> ids;
  for (const auto& entry : history) {
    if (!last || entry.step() <= *last) ids.insert(entry.manifest.id);
  }
  return ids;
}

bool is_new(const Entry& entry, const std::set<std::string>& seen) {
  return !entry.problem && !seen.contains(entry.manifest.id);
}

/// Looks take a small share of the time, and grow rarer as the wait goes on.
void wait_for_next_look(const Interrupt& interrupt, double began, double looked, double end) {
  const auto now = steady_seconds();
  const auto pause = std::min(std::max((now - began) / 10, 10 * (now - looked)), 5.0);
  do {
    std::this_thread::sleep_for(Interrupt::interval);
    interrupt.check();
  } while (steady_seconds() < std::min(now + pause, end));
}

std::int64_t owner_to_read(const ItemRecord& record, const std::string& item,
                           const ReadOptions& options) {
  const auto owners = record.owners();
  if (record.sharing != Sharing::replicated && options.rank) return *options.rank;
  if (owners.size() == 1 || (record.sharing == Sharing::per_rank && !record.weights))
    return *owners.begin();
  fail(ErrorCode::invalid_use, item_label(item), " is saved ", to_string(record.sharing), ", in ",
       owners.size(), " parts; say with `rank` which one to read");
}

std::vector<Tensor> select(const std::vector<Tensor>& tensors,
                           const std::vector<std::string>& names, const std::string& item) {
  std::map<std::string_view, const Tensor*> by_name;
  for (const auto& tensor : tensors) by_name.emplace(tensor.name, &tensor);
  std::vector<Tensor> chosen;
  for (const auto& name : names) {
    if (!by_name.contains(name)) {
      std::vector<std::string> known;
      std::ranges::transform(tensors, std::back_inserter(known), &Tensor::name);
      fail(ErrorCode::not_found, item_label(item), " has no tensor ", quote(name), "; it holds ",
           join(known));
    }
    chosen.push_back(*by_name.at(name));
  }
  return chosen;
}

/// Also keeps the tier alive for as long as the tensor.
class InterruptibleAccess final : public TensorAccess {
 public:
  InterruptibleAccess(Tensor saved, std::shared_ptr<RunReader> run, Interrupt interrupt)
      : run_(std::move(run)), saved_(std::move(saved)), interrupt_(std::move(interrupt)) {}

  void read(std::size_t offset, std::span<std::byte> out) const override {
    run_->tier().interruptibly(interrupt_, [&] { saved_.read(offset, out); });
  }
  void write(std::size_t offset, std::span<const std::byte> in) const override {
    saved_.write(offset, in);
  }

 private:
  std::shared_ptr<RunReader> run_;
  Tensor saved_;
  Interrupt interrupt_;
};

}  // namespace

struct Checkpoint::Files {
  /// Null if the checkpoint has been pruned since `view` was made.
  static std::shared_ptr<Files> open(const std::shared_ptr<RunReader>& run, const RunView& view,
                                     const Entry& entry) try {
    auto files = std::make_shared<Files>(
        Files{run, {run->disk(), entry}, view.describe(entry), run->interrupt});
    files->reader.files().hold_all();
    return is_still_there(run->disk(), entry) ? files : nullptr;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_found) throw;
    return nullptr;
  }

  std::shared_ptr<RunReader> run;
  CheckpointReader reader;
  CheckpointInfo info;
  Interrupt interrupt;
};

const CheckpointInfo& Checkpoint::info() const { return files_->info; }

State Checkpoint::read(const std::string& item, const ReadOptions& options) {
  auto& reader = files_->reader;
  require_item(reader.entry(), item);
  const auto owner = owner_to_read(reader.entry().manifest.items.at(item), item, options);
  State state;
  files_->run->tier().interruptibly(files_->interrupt, [&] {
    auto& files = reader.files();
    files.take_used();
    state = reader.item(item, owner, options.names.value_or(std::vector<std::string>()));
    auto used = files.take_used();
    std::erase_if(used, [&](const std::string& name) { return files.verifies_reads_of(name); });
    files.verify(std::move(used), thread_count());
  });
  if (options.names) state.tensors = select(state.tensors, *options.names, item);
  std::map<const TensorAccess*, std::shared_ptr<const TensorAccess>> wrapped;
  for (auto& tensor : state.tensors) {
    auto& access = wrapped[tensor.access.get()];
    if (!access)
      access = std::make_shared<InterruptibleAccess>(tensor, files_->run, files_->interrupt);
    tensor.access = access;
  }
  return state;
}

Reader::Reader(const std::filesystem::path& path) : run_(std::make_shared<RunReader>(path)) {}

void Reader::set_interrupt(std::function<void()> check) {
  if (!check) fail(ErrorCode::invalid_use, "the interrupt's check is null");
  run_->interrupt.check = std::move(check);
}

std::vector<CheckpointInfo> Reader::list() const { return run_->view().describe(); }

Checkpoint Reader::open(const Which& which) const {
  while (true) {
    const auto view = run_->view();
    if (auto files = Checkpoint::Files::open(run_, view, view.find(which.text).entry()))
      return Checkpoint(std::move(files));
  }
}

Reader::Follower Reader::follow(const FollowOptions& options) const {
  auto seen = ids_up_to(run_->view().catalog().history, options.after);
  // Empty if there is no new one. `is_over` then says whether the run has finished.
  const auto look = [run = run_](std::set<std::string>& given,
                                 bool& is_over) -> std::optional<Checkpoint> {
    const auto view = run->view();
    const auto& history = view.catalog().history;
    for (const auto& entry : history) {
      if (!is_new(entry, given)) continue;
      auto files = Checkpoint::Files::open(run, view, entry);
      given.insert(entry.manifest.id);
      if (files) return Checkpoint(std::move(files));
    }
    is_over = run->tier().final_id() == last_id(history);
    return std::nullopt;
  };
  return [run = run_, options, seen, look]() mutable -> std::optional<Checkpoint> {
    const auto began = steady_seconds();
    const auto end = began + options.timeout_seconds.value_or(INFINITY);
    while (true) {
      const auto looked = steady_seconds();
      try {
        bool is_over = false;
        if (auto found = look(seen, is_over); found || is_over) return found;
      } catch (const Error& error) {
        if (!is_transient(error) || steady_seconds() >= end) throw;
      }
      if (steady_seconds() >= end) return std::nullopt;
      wait_for_next_look(run->interrupt, began, looked, end);
    }
  };
}

}  // namespace stepkeep
