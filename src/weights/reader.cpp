#include "stepkeep/reader.hpp"

#include <boost/unordered/unordered_flat_map.hpp>
#include <cmath>
#include <thread>

#include "io/host_limits.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"
#include "tensor/copy.hpp"
#include "weights/backlog.hpp"

namespace stepkeep {
namespace {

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

/// Also keeps the tier alive for as long as the tensor.
class InterruptibleAccess final : public TensorAccess {
 public:
  InterruptibleAccess(std::shared_ptr<const TensorAccess> saved, std::shared_ptr<RunReader> run,
                      Interrupt interrupt)
      : run_(std::move(run)), saved_(std::move(saved)), interrupt_(std::move(interrupt)) {}

  void read(std::size_t offset, std::span<std::byte> out) const override {
    run_->interruptibly(interrupt_, [&] { saved_->read(offset, out); });
  }
  void write(std::size_t offset, std::span<const std::byte> in) const override {
    saved_->write(offset, in);
  }

 private:
  std::shared_ptr<RunReader> run_;
  std::shared_ptr<const TensorAccess> saved_;
  Interrupt interrupt_;
};

}  // namespace

struct Checkpoint::Files {
  /// What reads by name have found of one item, so that later ones need not parse its files.
  struct Named {
    Json value;
    boost::unordered_flat_map<std::string, Tensor> tensors;
  };

  /// Null if the checkpoint has been pruned or shed since `entry` was read.
  static std::shared_ptr<Files> open(const std::shared_ptr<RunReader>& run, const Entry& entry,
                                     CheckpointInfo info) try {
    auto files =
        std::make_shared<Files>(Files{run, {run->disk(), entry}, std::move(info), run->interrupt});
    files->reader.files().hold_all();
    return is_still_there(run->disk(), entry) ? files : nullptr;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_found) throw;
    return nullptr;
  }

  /// Null if the backlog is empty. A damaged checkpoint throws, and so uses up its turn.
  static std::shared_ptr<Files> open_next(const std::shared_ptr<RunReader>& run, Backlog& backlog) {
    while (auto turn = backlog.next()) {
      const auto& [entry, info] = *turn;
      if (entry.problem) {
        backlog.mark_done(entry);
        throw Error(*entry.problem);
      }
      if (auto files = open(run, entry, info)) {
        backlog.mark_done(entry);
        return files;
      }
      backlog.drop_last_look();  // If it has only been shed, it keeps its turn.
    }
    return nullptr;
  }

  /// With `names`, tensors that are in other files than those may be left out.
  State read(const std::string& item, const ReadOptions& options) {
    const auto& record = reader.entry().manifest.items.at(item);
    const auto owner = owner_to_read(record, item, options);
    State state;
    run->interruptibly(interrupt, [&] {
      auto& files = reader.files();
      files.take_used();
      state = reader.item(item, owner, options.names.value_or(std::vector<std::string>()));
      if (options.rank && record.sharing == Sharing::replicated)
        reader.apply_variant(state, item, owner, *options.rank);
      files.verify(files.unchecked(files.take_used()), thread_count());
    });
    boost::unordered_flat_map<const TensorAccess*, std::shared_ptr<const TensorAccess>> wrapped;
    for (auto& tensor : state.tensors) {
      auto& access = wrapped[tensor.access.get()];
      if (!access) access = std::make_shared<InterruptibleAccess>(tensor.access, run, interrupt);
      tensor.access = access;
    }
    return state;
  }

  State read_named(const std::string& item, const std::vector<std::string>& names,
                   const ReadOptions& options) {
    auto& known = named[{item, options.rank}];
    const auto is_known = [&](const std::string& name) { return known.tensors.contains(name); };
    if (names.empty() || !std::ranges::all_of(names, is_known)) {
      auto state = read(item, options);
      known.value = std::move(state.value);
      // Those that are known are replaced too, so that tied tensors keep one access.
      for (const auto& tensor : state.tensors) known.tensors.insert_or_assign(tensor.name, tensor);
      if (const auto absent = std::ranges::find_if_not(names, is_known); absent != names.end()) {
        std::vector<std::string> held;
        std::ranges::transform(state.tensors, std::back_inserter(held), &Tensor::name);
        fail(ErrorCode::not_found, item_label(item), " has no tensor ", quote(*absent),
             "; it holds ", join(held));
      }
    }
    State state;
    if (options.with_value) state.value = known.value;
    for (const auto& name : names) state.tensors.push_back(known.tensors.at(name));
    return state;
  }

  std::shared_ptr<RunReader> run;
  CheckpointReader reader;
  CheckpointInfo info;
  Interrupt interrupt;
  /// By item and rank.
  std::map<std::pair<std::string, std::optional<std::int64_t>>, Named> named{};
};

const CheckpointInfo& Checkpoint::info() const { return files_->info; }

State Checkpoint::read(const std::string& item, const ReadOptions& options) {
  require_item(files_->reader.entry(), item);
  if (options.names) return files_->read_named(item, *options.names, options);
  auto state = files_->read(item, options);
  if (!options.with_value) state.value = nullptr;
  return state;
}

void Checkpoint::read_into(std::span<const Tensor> tensors, std::span<void* const> places) {
  if (tensors.size() != places.size()) {
    fail(ErrorCode::invalid_use, "there are ", count_of(places.size(), "place"), " for ",
         count_of(tensors.size(), "tensor"));
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (places[i] == nullptr && tensors[i].bytes() > 0)
      fail(ErrorCode::invalid_use, "the place for ", quote(tensors[i].name), " is null");
  }
  if (!files_->run->is_remote()) {
    copy_to_new_memory(tensors, places, thread_count(), files_->interrupt.while_reading());
    return;
  }
  // A bucket's files join reads into large requests only if those come in order.
  for (std::size_t i = 0; i < tensors.size(); ++i)
    tensors[i].read(0, {static_cast<std::byte*>(places[i]), tensors[i].bytes()});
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
    const auto entry = view.find(which.text).entry();
    if (auto files = Checkpoint::Files::open(run_, entry, view.describe(entry)))
      return Checkpoint(std::move(files));
  }
}

Reader::Follower Reader::follow(const FollowOptions& options) const {
  return [run = run_, options,
          backlog = Backlog(run_, options.after)]() mutable -> std::optional<Checkpoint> {
    const auto began = steady_seconds();
    const auto end = began + options.timeout_seconds.value_or(INFINITY);
    while (true) {
      const auto looked = steady_seconds();
      try {
        if (auto files = Checkpoint::Files::open_next(run, backlog))
          return Checkpoint(std::move(files));
        if (backlog.is_over()) return std::nullopt;
      } catch (const Error& error) {
        if (!is_transient(error) || steady_seconds() >= end) throw;
      }
      if (steady_seconds() >= end) return std::nullopt;
      wait_for_next_look(run->interrupt, began, looked, end);
    }
  };
}

}  // namespace stepkeep
