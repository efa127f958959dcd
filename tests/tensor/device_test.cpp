#include "tensor/lazy_accelerator.hpp"

namespace stepkeep::test {
namespace {

/// A model whose parameter is on one device and whose buffer is on another.
struct OnDevices : Toy {
  const Device first{.kind = Device::Kind::cuda, .index = 0};
  const Device second{.kind = Device::Kind::cuda, .index = 1, .stream = this};

  OnDevices() {
    add("weight", {1'500'000});
    add("mean", {3}, Role::buffer);
  }
  State capture() override {
    auto state = Toy::capture();
    state.tensors[0].device = first;
    state.tensors[1].device = second;
    return state;
  }
};

class Devices : public InScratchFolder {
 protected:
  LazyAccelerator cuda;
  OnDevices model;

  Checkpointer open(Settings settings) {
    settings.dir = dir;
    settings.quiet = true;
    Checkpointer checkpoints(std::move(settings));
    checkpoints.track("model", model);
    return checkpoints;
  }
  void queue_fill(const std::string& name, float value) {
    cuda.launch(name == "weight" ? model.first : model.second,
                [&values = model[name], value] { std::ranges::fill(values, value); });
  }
  void queue_update(float value) {
    queue_fill("weight", value);
    queue_fill("mean", value);
  }
  void synchronize() {
    cuda.synchronize(model.first);
    cuda.synchronize(model.second);
  }
  bool holds_only(float value) {
    synchronize();
    return std::ranges::all_of(model.parts, [&](const auto& part) {
      return std::ranges::count(*part.values, value) == std::ssize(*part.values);
    });
  }
};

TEST_F(Devices, CopiesComeAfterQueuedWorkAndBeforeLaterWork) {
  Step step = 0;
  for (const std::int64_t budget : {1'000'000, 100'000'000}) {
    auto checkpoints = open({.max_staging_bytes = budget});
    cuda.unpinned_copies = 0;  // Those of the look for NaN at the start.
    queue_update(1);
    checkpoints.save(++step);
    queue_update(2);
    synchronize();
    queue_update(3);  // Still queued when the restore begins, and must not land on top of it.
    EXPECT_EQ(cuda.unpinned_copies, 0);
    checkpoints.restore(step);
    EXPECT_TRUE(holds_only(1));
  }
}

TEST_F(Devices, OneBufferIsPinnedForEverySaveAndRestore) {
  auto checkpoints = open({});
  for (const Step step : {1, 2, 3}) checkpoints.save(step);
  checkpoints.restore();
  EXPECT_EQ(cuda.pins, 1);
}

TEST_F(Devices, OverlapMakesTheStreamWaitAndNotTheHost) {
  auto checkpoints = open({.at_steps = {1}, .save_final = false, .mode = Mode::overlap});
  checkpoints.on_train_begin();
  cuda.host_waits.clear();
  checkpoints.on_before_optimizer_step();
  queue_update(1);
  cuda.workers_stalled = true;
  checkpoints.on_step_end(1);
  queue_fill("mean", 2);  // The forward pass.
  checkpoints.on_before_optimizer_step();
  queue_fill("weight", 2);
  EXPECT_EQ(cuda.host_waits[std::this_thread::get_id()], 0);
  synchronize();
  cuda.workers_stalled = false;
  cuda.workers_stalled.notify_all();
  checkpoints.on_step_end(2);
  checkpoints.restore(1);
  EXPECT_TRUE(holds_only(1));
}

TEST_F(Devices, OverlapQueuesFewCopiesAndHoldsNoKernelBackBeforeTheUpdate) {
  constexpr std::size_t copy_bytes = 8 << 20;
  model["weight"].resize(model.part("weight").shape[0] = 5 * copy_bytes / sizeof(float));
  auto checkpoints = open({.at_steps = {1}, .save_final = false, .mode = Mode::overlap});
  checkpoints.on_train_begin();
  cuda.bytes_asked_for = 0;
  checkpoints.on_before_optimizer_step();
  queue_update(1);
  cuda.workers_stalled = true;
  checkpoints.on_step_end(1);
  while (cuda.bytes_asked_for <= copy_bytes) std::this_thread::yield();
  for (int poll = 0; poll < 20; ++poll) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    checkpoints.poll();
  }
  EXPECT_LT(cuda.bytes_asked_for, 3 * copy_bytes);
  checkpoints.on_before_optimizer_step();
  EXPECT_GT(cuda.bytes_asked_for, 5 * copy_bytes);
  queue_update(2);
  synchronize();
  cuda.workers_stalled = false;
  cuda.workers_stalled.notify_all();
  checkpoints.on_step_end(2);
  checkpoints.restore(1);
  EXPECT_TRUE(holds_only(1));
}

TEST_F(Devices, ExportReadsFromTheDevice) {
  auto checkpoints = open({});
  queue_update(1.5);
  const auto folder = checkpoints.export_weights({.dtype = ExportType::bf16});
  queue_update(2);
  checkpoints.load_weights(folder, {.convert = true});
  EXPECT_TRUE(holds_only(1.5));
}

TEST_F(Devices, TensorWithGapsIsRefusedByName) {
  struct Transposed : OnDevices {
    State capture() override {
      auto state = OnDevices::capture();
      state.tensors[0].shape = {2, 3};
      state.tensors[0].strides = {1, 2};
      return state;
    }
  } transposed;
  EXPECT_ERROR(open({}).track("other", transposed), unsupported, "'weight'", "gaps");
}

}  // namespace
}  // namespace stepkeep::test
