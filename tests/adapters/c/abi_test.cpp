// The C interface, called from a process that has its own Boost, libstdc++ and stepkeep core.

#include <stepkeep.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <thread>

#include "adapters/c/runtime.hpp"
#include "support/toy.hpp"

namespace stepkeep::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class CInterface : public InScratchFolder {
 protected:
  Runtime runtime;
  Handle handle = open();
  stepkeep_checkpointer* checkpoints = handle.get();

  Handle open(const std::string& more_settings = "") {
    runtime.arrays["weight"] = {1, 2, 3, 4, 5, 6};
    return runtime.open(dir, more_settings);
  }

  /// Tracks an item that describes `tensor`, which must outlive it.
  stepkeep_error* track_tensor(const char* name, stepkeep_tensor& tensor) {
    const stepkeep_item item = item_of(&tensor, [](void* user, stepkeep_state* state) {
      return stepkeep_state_add(state, static_cast<stepkeep_tensor*>(user));
    });
    return stepkeep_track(checkpoints, name, &item);
  }
};

TEST_F(CInterface, HooksSaveKeepTheBestAndResume) {
  handle = open(R"("every_steps": 2, "keep_last": 1, "keep_best": 1, "best_metric": "loss")");
  checkpoints = handle.get();
  std::vector<std::int64_t> committed;
  ok(stepkeep_add_listener(
      checkpoints,
      [](void* user, const stepkeep_event* event) -> stepkeep_error* {
        if (event->kind != STEPKEEP_EVENT_COMMITTED) return nullptr;
        EXPECT_THAT(event->line, HasSubstr(event->path));
        static_cast<std::vector<std::int64_t>*>(user)->push_back(event->step);
        return nullptr;
      },
      &committed));
  ok(stepkeep_set_progress(checkpoints, R"({"shard": 3})"));
  ok(stepkeep_set_metadata(checkpoints, R"("note")"));
  auto start = sized<stepkeep_start>();
  ok(stepkeep_on_train_begin(checkpoints, &start));
  EXPECT_STREQ(start.path, "");
  bool stop = true;
  const char* name = "loss";
  const double loss = 0.5;
  for (std::int64_t step = 1; step <= 6; ++step) {
    ok(stepkeep_on_before_optimizer_step(checkpoints));
    if (step == 5) std::jthread([&] { ok(stepkeep_request_save(checkpoints)); }).join();
    ok(stepkeep_on_step_end(checkpoints, step, &stop));
    if (step == 1) ok(stepkeep_on_evaluation(checkpoints, step, &name, &loss, 1, &stop));
    if (step == 3) ok(stepkeep_on_epoch_end(checkpoints, nullptr));
  }
  EXPECT_FALSE(stop);
  ok(stepkeep_on_train_end(checkpoints));
  EXPECT_THAT(committed, ElementsAre(1, 2, 4, 5, 6));

  const char* listing = nullptr;
  ok(stepkeep_list(checkpoints, &listing));
  const auto infos = parse_json(listing, "listing").as_array();
  ASSERT_EQ(infos.size(), 2);
  EXPECT_EQ(infos[0].at("step"), 1);
  EXPECT_EQ(infos[0].at("best"), true);

  handle = open();
  ok(stepkeep_on_train_begin(handle.get(), &start));
  EXPECT_EQ(std::pair(start.step, start.epoch), std::pair(6L, 1L));
  EXPECT_STREQ(start.progress, R"({"shard":3})");
  EXPECT_STREQ(start.metadata, R"("note")");
  ok(stepkeep_rollback(handle.get(), "best", &start));
  EXPECT_EQ(start.path, dir / "step-00000001");
}

TEST_F(CInterface, SignalAnswersStop) {
  handle = open(R"("signals": "SIGUSR2")");
  ok(stepkeep_on_train_begin(handle.get(), nullptr));
  ok(stepkeep_on_step_end(handle.get(), 1, nullptr));
  std::raise(SIGUSR2);
  bool stop = false;
  ok(stepkeep_poll(handle.get(), &stop));
  EXPECT_TRUE(stop);
  ok(stepkeep_verify(handle.get(), "1"));
  ok(stepkeep_on_failure(handle.get()));
}

TEST_F(CInterface, BufferIsRestoredInPlaceAndItsShapeIsCopied) {
  std::array<float, 4> matrix{1, 2, 3, 4};
  std::uint64_t scalar = 7;
  Shape shape{2, 2};
  ok(stepkeep_track_buffer(checkpoints, "matrix", matrix.data(), {kDLFloat, 32, 1}, 2, shape.data(),
                           STEPKEEP_ROLE_PARAMETER));
  ok(stepkeep_track_buffer(checkpoints, "scalar", &scalar, {kDLUInt, 64, 1}, 0, nullptr,
                           STEPKEEP_ROLE_OTHER));
  shape[0] = 1;
  ok(stepkeep_save(checkpoints, 1, nullptr, nullptr));
  ok(stepkeep_wait(checkpoints));

  matrix = {};
  scalar = 0;
  ok(stepkeep_restore(checkpoints, "latest", nullptr, nullptr));
  EXPECT_THAT(matrix, ElementsAre(1, 2, 3, 4));
  EXPECT_EQ(scalar, 7);
}

/// An array as a C program holds it.
struct Allocation {
  float* data = nullptr;
  std::size_t count = 0;

  Allocation() = default;
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { std::free(data); }

  void assign(const std::vector<float>& values, std::size_t capacity = 0) {
    std::free(data);
    data = static_cast<float*>(std::calloc(std::max(capacity, values.size()), sizeof(float)));
    count = values.size();
    std::ranges::copy(values, data);
  }
  [[nodiscard]] std::vector<float> values() const { return {data, data + count}; }
  stepkeep_error* track(stepkeep_checkpointer* run, const char* name, int role) {
    return stepkeep_track_dynamic_buffer(run, name, static_cast<void*>(&data), &count,
                                         STEPKEEP_FLOAT32, role);
  }
};

TEST_F(CInterface, DynamicBufferIsAllocatedResizedAndFreed) {
  Allocation history;
  ok(history.track(checkpoints, "history", STEPKEEP_ROLE_OTHER));
  ok(stepkeep_save(checkpoints, 1, nullptr, nullptr));
  history.assign(std::vector<float>(100, 7));
  ok(stepkeep_save(checkpoints, 2, nullptr, nullptr));

  ok(stepkeep_restore(checkpoints, "1", nullptr, nullptr));
  EXPECT_EQ(std::pair(history.data, history.count), (std::pair<float*, std::size_t>()));
  ok(stepkeep_restore(checkpoints, "2", nullptr, nullptr));
  EXPECT_EQ(history.values(), std::vector<float>(100, 7));
  history.assign({1});
  ok(stepkeep_restore(checkpoints, "2", nullptr, nullptr));
  EXPECT_EQ(history.values(), std::vector<float>(100, 7));

  history.assign({1}, /*capacity=*/1000);
  const auto* roomy = history.data;
  ok(stepkeep_restore(checkpoints, "2", nullptr, nullptr));
  EXPECT_EQ(history.data, roomy);
  EXPECT_EQ(history.values(), std::vector<float>(100, 7));
}

TEST_F(CInterface, DynamicBufferWithARoleKeepsItsCountEvenBeforeItIsAllocated) {
  Allocation saved;
  saved.assign({1, 2});
  ok(saved.track(checkpoints, "moments", STEPKEEP_ROLE_OPTIMIZER_STATE));
  ok(stepkeep_save(checkpoints, 1, nullptr, nullptr));
  handle = open();
  checkpoints = handle.get();

  Allocation lazy;
  lazy.count = 3;
  ok(lazy.track(checkpoints, "moments", STEPKEEP_ROLE_OPTIMIZER_STATE));
  EXPECT_C_ERROR(stepkeep_restore(checkpoints, "1", nullptr, nullptr), STATE_MISMATCH, "F32 [2]",
                 "F32 [3]");
  EXPECT_EQ(lazy.data, nullptr);
  lazy.count = 2;
  ok(stepkeep_restore(checkpoints, "1", nullptr, nullptr));
  EXPECT_THAT(lazy.values(), ElementsAre(1, 2));
}

TEST_F(CInterface, NumberComesBackWithAllItsBits) {
  std::uint64_t seed = UINT64_MAX - 1;
  float best = INFINITY;
  ok(stepkeep_track_number(checkpoints, "seed", &seed, STEPKEEP_UINT64));
  ok(stepkeep_track_number(checkpoints, "best", &best, STEPKEEP_FLOAT32));
  EXPECT_C_ERROR(stepkeep_track_number(checkpoints, "half", &best, STEPKEEP_BFLOAT16), INVALID_USE,
                 "track a buffer");
  ok(stepkeep_save(checkpoints, 1, nullptr, nullptr));
  seed = 0;
  best = 0;
  ok(stepkeep_restore(checkpoints, "1", nullptr, nullptr));
  EXPECT_EQ(seed, UINT64_MAX - 1);
  EXPECT_EQ(best, INFINITY);
}

TEST_F(CInterface, BufferThatIsDescribedWronglyIsRefused) {
  float data = 0;
  const auto track = [&](const char* name, void* at, DLDataType dtype, int ndim, int role) {
    return stepkeep_track_buffer(checkpoints, name, at, dtype, ndim, nullptr, role);
  };
  const DLDataType f32{kDLFloat, 32, 1};
  EXPECT_C_ERROR(track(nullptr, &data, f32, 0, 0), INVALID_USE, "name");
  EXPECT_C_ERROR(track("bias", nullptr, f32, 0, 0), INVALID_USE, "bias", "no data");
  EXPECT_C_ERROR(track("bias", &data, {kDLFloat, 24, 1}, 0, 0), UNSUPPORTED, "24 bits");
  EXPECT_C_ERROR(track("bias", &data, f32, 1, 0), INVALID_USE, "shape is null");
  EXPECT_C_ERROR(track("bias", &data, f32, 0, 9), INVALID_USE, "role");
}

TEST_F(CInterface, RuntimeWithImmutableAndLazyArraysLearnsWhatToAllocate) {
  runtime.arrays["lazy"] = {7, 8};
  runtime.value = R"({"lr":0.1})";
  ok(stepkeep_save(checkpoints, 1, nullptr, nullptr));
  ok(stepkeep_wait(checkpoints));

  Runtime fresh;
  ok(stepkeep_restore(fresh.open(dir).get(), "latest", nullptr, nullptr));
  EXPECT_EQ(fresh.arrays, runtime.arrays);
  EXPECT_EQ(fresh.value, runtime.value);
  EXPECT_THAT(fresh.first_values_seen_in_check, ElementsAre(7, 1));
  EXPECT_EQ(std::pair(runtime.borrowed, fresh.borrowed), std::pair(0, 0));
}

TEST_F(CInterface, StridedViewWithAByteOffsetIsStoredRowMajor) {
  std::array<float, 7> storage{-1, 0, 3, 1, 4, 2, 5};
  std::array<std::int64_t, 2> shape{2, 3};
  std::array<std::int64_t, 2> strides{1, 2};
  auto tensor = float_tensor("weight", storage.data(), shape);
  tensor.view.strides = strides.data();
  tensor.view.byte_offset = sizeof(float);
  ok(track_tensor("optimizer", tensor));
  ok(stepkeep_save(checkpoints, 1, nullptr, nullptr));
  storage.fill(9);
  ok(stepkeep_restore(checkpoints, "1", nullptr, nullptr));
  EXPECT_THAT(storage, ElementsAre(9, 0, 3, 1, 4, 2, 5));

  Job job({.dir = dir});
  job.checkpoints.load_weights(1, {.from_item = "optimizer"});
  EXPECT_THAT(job.model["weight"], ElementsAre(0, 1, 2, 3, 4, 5));
}

TEST_F(CInterface, DeviceMemoryIsReachedThroughCallbacks) {
  std::array<float, 2> device{1, 2};
  std::array<std::int64_t, 1> shape{2};
  auto tensor = float_tensor("remote", nullptr, shape);
  tensor.view.device.device_type = kDLOpenCL;
  tensor.view.data = &tensor;  // An opaque handle.
  EXPECT_C_ERROR(track_tensor("device", tensor), UNSUPPORTED, "'remote'", "host memory");
  tensor.owner = device.data();
  tensor.read = [](void* owner, size_t offset, void* out, size_t bytes) -> stepkeep_error* {
    std::memcpy(out, static_cast<char*>(owner) + offset, bytes);
    return nullptr;
  };
  EXPECT_C_ERROR(track_tensor("device", tensor), INVALID_USE, "both read and write");
  tensor.write = [](void* owner, size_t offset, const void* in, size_t bytes) -> stepkeep_error* {
    std::memcpy(static_cast<char*>(owner) + offset, in, bytes);
    return nullptr;
  };
  ok(track_tensor("device", tensor));
  ok(stepkeep_save(checkpoints, 1, nullptr, nullptr));
  device.fill(0);
  ok(stepkeep_restore(checkpoints, "latest", nullptr, nullptr));
  EXPECT_THAT(device, ElementsAre(1, 2));
}

TEST_F(CInterface, AChangeThatTheRuntimeSeesFailsAnOverlappingSave) {
  handle = open(R"("mode": "overlap", "every_steps": 1)");
  checkpoints = handle.get();
  float value = 1;
  auto tensor = float_tensor("w", &value, {});
  tensor.owner = &value;
  tensor.release = [](void*) {};
  tensor.has_changed = [](void* owner) { return *static_cast<float*>(owner) == 1; };
  ok(track_tensor("more", tensor));
  ok(stepkeep_on_train_begin(checkpoints, nullptr));
  ok(stepkeep_on_before_optimizer_step(checkpoints));
  ok(stepkeep_on_step_end(checkpoints, 1, nullptr));
  EXPECT_C_ERROR(stepkeep_wait(checkpoints), INVALID_USE, "'w'", "changed before");
}

TEST_F(CInterface, OptionsFilesExportsAndWarmStarts) {
  write_file(root / "vocab.txt", "words");
  ok(stepkeep_track_files(checkpoints, "tokenizer", (root / "vocab.txt").c_str()));
  ok(stepkeep_track_writer(
      checkpoints, "engine",
      [](void*, const char* folder) -> stepkeep_error* {
        write_file(fs::path(folder) / "engine.bin", "state");
        return nullptr;
      },
      nullptr, STEPKEEP_SHARING_REPLICATED));
  const char* text = nullptr;
  ok(stepkeep_save(checkpoints, 1, R"({"tag": "first", "skip": ["tokenizer"]})", &text));
  ok(stepkeep_wait(checkpoints));
  EXPECT_THAT(names_in(text),
              ElementsAre("XXH128SUMS", "engine.bin", "manifest.json", "model.safetensors"));
  ok(stepkeep_export_weights(checkpoints, R"({"dtype": "bf16"})", &text));
  EXPECT_EQ(text, dir / "exports/step-00000001-bf16");
  EXPECT_C_ERROR(stepkeep_save(checkpoints, 2, R"({"tags": "a"})", nullptr), INVALID_USE, "'tags'",
                 "tag, folder");
  EXPECT_C_ERROR(stepkeep_save(checkpoints, 2, R"({"skip": 3})", nullptr), INVALID_USE, "'skip'");

  ok(stepkeep_load_weights(checkpoints, "first", R"({"rename": {"": "net."}})", &text));
  EXPECT_THAT(runtime.arrays["net.weight"], ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_STREQ(text, R"({"missing":[],"unused":[]})");
}

TEST_F(CInterface, ALoadThatIsNotStrictReportsTheNamesThatDiffer) {
  runtime.arrays["pooler"] = {7};
  ok(stepkeep_save(checkpoints, 1, nullptr, nullptr));
  std::array<float, 1> value{};
  std::array<std::int64_t, 1> shape{1};
  auto tensor = float_tensor("pooler", value.data(), shape);
  ok(track_tensor("part", tensor));
  const char* report = nullptr;
  ok(stepkeep_load_weights(checkpoints, "1",
                           R"({"item": "part", "from_item": "model", "strict": false})", &report));
  EXPECT_STREQ(report, R"({"missing":[],"unused":["weight"]})");
  EXPECT_EQ(value[0], 7);
}

TEST_F(CInterface, MatchesAnOptimizersGroups) {
  const char* saved = R"([["a"], ["b"]])";
  const char* live = R"([["b", "a"], ["new"]])";
  const char* matches = nullptr;
  ok(stepkeep_match_groups(saved, live, STEPKEEP_GROUPS_MOST_IN_COMMON, &matches));
  EXPECT_STREQ(matches, "[0,null]");
  EXPECT_C_ERROR(stepkeep_match_groups(saved, live, STEPKEEP_GROUPS_SAME_PARAMETERS, &matches),
                 STATE_MISMATCH, "only the live group has [b]");
  EXPECT_C_ERROR(stepkeep_match_groups(saved, "[[1]]", 0, &matches), INVALID_USE, "live groups");
  EXPECT_C_ERROR(stepkeep_match_groups(saved, live, 3, &matches), INVALID_USE, "rule");
}

TEST_F(CInterface, ErrorsCarryTheCoresCodes) {
  ok(stepkeep_pin_contract(checkpoints, R"({"batch": 32})"));
  ok(stepkeep_save(checkpoints, 1, nullptr, nullptr));
  EXPECT_C_ERROR(stepkeep_save(checkpoints, 1, nullptr, nullptr), ALREADY_EXISTS, "step-00000001");
  EXPECT_C_ERROR(stepkeep_on_train_begin(open().get(), nullptr), LOCKED, "process");
  EXPECT_C_ERROR(stepkeep_verify(checkpoints, "7"), NOT_FOUND, "'7'");
  flip_a_bit(dir / "step-00000001/model.safetensors");
  EXPECT_C_ERROR(stepkeep_verify(checkpoints, "1"), CHECKSUM_MISMATCH, "model.safetensors");
  ok(stepkeep_pin_contract(checkpoints, R"({"batch": 64})"));
  EXPECT_C_ERROR(stepkeep_verify(checkpoints, "1"), CONTRACT_MISMATCH, "batch was 32");

  auto* error = stepkeep_on_train_begin(runtime.open(dir / "current.json/run").get(), nullptr);
  EXPECT_EQ(stepkeep_error_errno(error), EEXIST);
  EXPECT_C_ERROR(error, IO, "current.json");
}

TEST_F(CInterface, SettingsComeFromAFileAndFromJson) {
  write_file(root / "settings.json", R"({"dir": "elsewhere", "name": "c{step}", /* c */ })");
  stepkeep_checkpointer* made = nullptr;
  ok(stepkeep_create((root / "settings.json").c_str(),
                     dump_json(boost::json::object{{"dir", dir.string()}}).c_str(), &made));
  handle.reset(checkpoints = made);
  runtime.track_in(made);
  const char* path = nullptr;
  ok(stepkeep_save(made, 5, nullptr, &path));
  EXPECT_EQ(path, dir / "c5");
  EXPECT_C_ERROR(stepkeep_create(nullptr, R"({"dirr": 1})", &made), INVALID_SETTING, "'dir'");
  EXPECT_EQ(made, nullptr);
  EXPECT_C_ERROR(stepkeep_create(nullptr, "{", &made), INVALID_SETTING, "settings", "JSON");
  EXPECT_C_ERROR(stepkeep_create(nullptr, nullptr, &made), INVALID_SETTING, "dir is required");
}

TEST_F(CInterface, ErrorInACallbackFailsThatOperationCleanly) {
  ok(stepkeep_save(checkpoints, 1, nullptr, nullptr));
  runtime.failing = "capture";
  EXPECT_C_ERROR(stepkeep_save(checkpoints, 2, nullptr, nullptr), CALLBACK_FAILED, "'model'",
                 "capture");
  runtime.failing = "check";
  runtime.arrays["weight"][0] = 9;
  EXPECT_C_ERROR(stepkeep_restore(checkpoints, "1", nullptr, nullptr), CALLBACK_FAILED, "check");
  EXPECT_EQ(runtime.arrays["weight"][0], 9);
  runtime.failing = "apply";
  EXPECT_C_ERROR(stepkeep_restore(checkpoints, "1", nullptr, nullptr), CALLBACK_FAILED, "apply");
  EXPECT_C_ERROR(stepkeep_save(checkpoints, 2, nullptr, nullptr), INVALID_USE, "half-way");
  EXPECT_EQ(runtime.borrowed, 0);
  runtime.failing = "";
  ok(stepkeep_restore(checkpoints, "1", nullptr, nullptr));
  ok(stepkeep_save(checkpoints, 2, nullptr, nullptr));
}

TEST_F(CInterface, CallbackThatDropsAnErrorOrCallsBackInStillFails) {
  auto item = item_of(nullptr, [](void*, stepkeep_state* state) -> stepkeep_error* {
    stepkeep_error_destroy(stepkeep_state_set_value(state, "{"));
    return nullptr;
  });
  EXPECT_C_ERROR(stepkeep_track(checkpoints, "careless", &item), INVALID_USE, "'careless'", "JSON");
  item = item_of(checkpoints, [](void* user, stepkeep_state*) {
    return stepkeep_wait(static_cast<stepkeep_checkpointer*>(user));
  });
  EXPECT_C_ERROR(stepkeep_track(checkpoints, "nested", &item), INVALID_USE, "in use");
}

TEST_F(CInterface, InvalidTensorsAreRefusedByName) {
  float value = 0;
  std::array<std::int64_t, 1> shape{1};
  const auto refused = [&](int code, const char* cause, const auto& spoil) {
    auto tensor = float_tensor("spoilt", &value, shape);
    spoil(tensor);
    EXPECT_TRUE(failed_with(track_tensor("item", tensor), code, {"'spoilt'", cause}));
  };
  refused(STEPKEEP_UNSUPPORTED, "128 bits",
          [](auto& tensor) { tensor.view.dtype = {kDLComplex, 128, 1}; });
  refused(STEPKEEP_UNSUPPORTED, "4 lanes", [](auto& tensor) { tensor.view.dtype.lanes = 4; });
  refused(STEPKEEP_INVALID_USE, "ndim", [](auto& tensor) { tensor.view.ndim = -1; });
  refused(STEPKEEP_INVALID_USE, "shape", [](auto& tensor) { tensor.view.shape = nullptr; });
  refused(STEPKEEP_INVALID_USE, "no data", [](auto& tensor) { tensor.view.data = nullptr; });
  refused(STEPKEEP_INVALID_USE, "role", [](auto& tensor) { tensor.role = 99; });
  refused(STEPKEEP_UNSUPPORTED, "negative", [](auto& tensor) { tensor.view.shape[0] = -1; });
}

TEST_F(CInterface, NullArgumentsAreErrors) {
  auto item = item_of(nullptr, nullptr);
  for (auto* error : {stepkeep_create(nullptr, "{}", nullptr),
                      stepkeep_track(nullptr, "a", &item),
                      stepkeep_track(checkpoints, "a", nullptr),
                      stepkeep_track(checkpoints, "a", &item),
                      stepkeep_track_files(checkpoints, nullptr, "a"),
                      stepkeep_track_files(checkpoints, "a", nullptr),
                      stepkeep_track_writer(checkpoints, "a", nullptr, nullptr, 0),
                      stepkeep_join(checkpoints, nullptr),
                      stepkeep_pin_contract(checkpoints, nullptr),
                      stepkeep_set_metadata(checkpoints, nullptr),
                      stepkeep_set_progress(checkpoints, nullptr),
                      stepkeep_add_listener(checkpoints, nullptr, nullptr),
                      stepkeep_on_train_begin(nullptr, nullptr),
                      stepkeep_on_step_end(nullptr, 1, nullptr),
                      stepkeep_on_evaluation(checkpoints, 1, nullptr, nullptr, 1, nullptr),
                      stepkeep_request_save(nullptr),
                      stepkeep_restore(checkpoints, nullptr, nullptr, nullptr),
                      stepkeep_rollback(checkpoints, nullptr, nullptr),
                      stepkeep_load_weights(checkpoints, nullptr, nullptr, nullptr),
                      stepkeep_verify(checkpoints, nullptr),
                      stepkeep_list(nullptr, nullptr),
                      stepkeep_state_add(nullptr, nullptr),
                      stepkeep_state_set_value(nullptr, "1"),
                      stepkeep_state_ignore(nullptr, "a"),
                      stepkeep_saved_describe(nullptr, 0, nullptr),
                      stepkeep_saved_read(nullptr, 0, 0, nullptr, 0)}) {
    EXPECT_C_ERROR(error, INVALID_USE, "null");
  }
  stepkeep_destroy(nullptr);
  EXPECT_STREQ(stepkeep_error_message(nullptr), "");
}

TEST_F(CInterface, StructsSayTheirSize) {
  EXPECT_EQ(stepkeep_abi_version(), STEPKEEP_ABI_VERSION);
  stepkeep_start unsized{};
  EXPECT_C_ERROR(stepkeep_on_train_begin(checkpoints, &unsized), INVALID_USE, "struct_size");
  struct {
    stepkeep_start start{};
    std::int64_t later_field = 7;
  } larger;
  larger.start.struct_size = sizeof larger;
  ok(stepkeep_on_train_begin(checkpoints, &larger.start));
  EXPECT_EQ(larger.later_field, 7);
  stepkeep_start shorter{};
  shorter.struct_size = offsetof(stepkeep_start, progress);
  ok(stepkeep_on_train_end(checkpoints));
  ok(stepkeep_on_train_begin(checkpoints, &shorter));
  EXPECT_NE(shorter.path, nullptr);
  EXPECT_EQ(shorter.progress, nullptr);
}

TEST_F(CInterface, AValueWithoutApplyIsWarnedOfAndNeverLost) {
  std::string value = "1";
  const auto item = item_of(&value, [](void* user, stepkeep_state* state) {
    return stepkeep_state_set_value(state, static_cast<std::string*>(user)->c_str());
  });
  std::string log;
  const auto listen = [](void* user, const stepkeep_event* event) -> stepkeep_error* {
    *static_cast<std::string*>(user) += event->line;
    return nullptr;
  };
  ok(stepkeep_add_listener(checkpoints, listen, &log));
  ok(stepkeep_track(checkpoints, "counter", &item));
  ok(stepkeep_on_train_begin(checkpoints, nullptr));
  EXPECT_THAT(log, HasSubstr("no `apply`"));
  ok(stepkeep_save(checkpoints, 1, nullptr, nullptr));
  ok(stepkeep_restore(checkpoints, "latest", nullptr, nullptr));
  value = "2";
  runtime.arrays["weight"][0] = 9;
  EXPECT_C_ERROR(stepkeep_restore(checkpoints, "latest", nullptr, nullptr), STATE_MISMATCH,
                 "'counter'", "apply");
  EXPECT_EQ(runtime.arrays["weight"][0], 9);
}

/// A callback that counts steps, and stops when the loss is negative.
struct Counting {
  std::int64_t count = 0;
  std::int64_t fail_at = -1;
  std::string heard;

  void add_to(stepkeep_checkpointer* checkpoints) {
    auto state = item_of(this, [](void* user, stepkeep_state* out) {
      return stepkeep_state_set_value(out, std::to_string(self(user).count).c_str());
    });
    state.apply = [](void* user, const stepkeep_saved* saved) -> stepkeep_error* {
      self(user).count = std::stoll(stepkeep_saved_value(saved));
      return nullptr;
    };
    auto callback = sized<stepkeep_callback>();
    callback.user = this;
    callback.name = "counting";
    callback.state = &state;
    callback.on_step_end = [](void* user, int64_t step, bool*) -> stepkeep_error* {
      if (step == self(user).fail_at) return stepkeep_error_create(0, "cannot count");
      ++self(user).count;
      return nullptr;
    };
    callback.on_evaluation = [](void*, int64_t, const char* const* names, const double* values,
                                size_t size, bool* stop) -> stepkeep_error* {
      *stop = size == 1 && names[0] == std::string("loss") && values[0] < 0;
      return nullptr;
    };
    callback.on_restore = [](void* user, const stepkeep_start* start) {
      return self(user).hear("restored ", start->step);
    };
    callback.on_commit = [](void* user, const stepkeep_event* commit) {
      return self(user).hear("committed ", commit->step);
    };
    ok(stepkeep_add_callback(checkpoints, &callback));
  }

  static Counting& self(void* user) { return *static_cast<Counting*>(user); }
  stepkeep_error* hear(const char* what, std::int64_t step) {
    heard += what + std::to_string(step) + ". ";
    return nullptr;
  }
};

TEST_F(CInterface, ACallbackIsSavedRestoredAndObeyed) {
  for (const bool is_first : {true, false}) {
    Counting counting{.fail_at = is_first ? 4 : -1, .heard = ""};
    const auto run = open(R"("every_steps": 2, "export": "bf16")");
    counting.add_to(run.get());
    auto start = sized<stepkeep_start>();
    ok(stepkeep_on_train_begin(run.get(), &start));
    for (auto step = start.step + 1; step < 4; ++step)
      ok(stepkeep_on_step_end(run.get(), step, nullptr));
    if (is_first) {
      EXPECT_C_ERROR(stepkeep_on_step_end(run.get(), 4, nullptr), CALLBACK_FAILED, "cannot count");
      ok(stepkeep_on_failure(run.get()));
      continue;
    }
    const char* name = "loss";
    const double loss = -1;
    bool stop = false;
    ok(stepkeep_on_evaluation(run.get(), 3, &name, &loss, 1, &stop));
    ok(stepkeep_on_train_end(run.get()));
    EXPECT_TRUE(stop);
    EXPECT_EQ(counting.count, 3);
    EXPECT_EQ(counting.heard, "restored 2. committed 3. ");
  }
  EXPECT_FALSE(fs::exists(dir / "exports"));
}

TEST_F(CInterface, DispatchOrdersABindingsCallsAndReportsTheFirstError) {
  const std::array<std::int32_t, 3> members{STEPKEEP_MEMBER_HAS_STATE,
                                            STEPKEEP_MEMBER_IS_CHECKPOINTER, 0};
  std::string calls;
  const auto make_call = [](void* user, stepkeep_call* call) -> stepkeep_error* {
    const std::array actions{"hook ", "hold ", call->failed ? "skip " : "release "};
    const auto name = actions.at(call->action) + std::to_string(call->member);
    *static_cast<std::string*>(user) += name + ". ";
    return call->member == 1 ? nullptr : stepkeep_error_create(0, name.c_str());
  };
  const auto dispatch = [&](std::int32_t phase) {
    calls.clear();
    return stepkeep_dispatch(phase, members.data(), members.size(), make_call, &calls, nullptr,
                             nullptr);
  };
  EXPECT_C_ERROR(dispatch(STEPKEEP_PHASE_BEGIN), CALLBACK_FAILED, "hook 0");
  EXPECT_EQ(calls, "hook 0. ");
  EXPECT_C_ERROR(dispatch(STEPKEEP_PHASE_TRAINING), CALLBACK_FAILED, "hook 0");
  EXPECT_EQ(calls, "hold 1. hook 1. hook 0. hook 2. skip 1. ");
  EXPECT_C_ERROR(dispatch(STEPKEEP_PHASE_END), CALLBACK_FAILED, "hook 2");
  EXPECT_EQ(calls, "hook 1. hook 2. hook 0. ");
  EXPECT_C_ERROR(dispatch(3), INVALID_USE, "phase");
}

TEST_F(CInterface, AReaderListsOpensReadsAndFollows) {
  stepkeep_reader* reader = nullptr;
  stepkeep_checkpoint* checkpoint = nullptr;
  ok(stepkeep_reader_create(dir.c_str(), &reader));
  EXPECT_C_ERROR(stepkeep_reader_next(reader, &checkpoint), INVALID_USE, "follow");
  EXPECT_C_ERROR(stepkeep_reader_open(reader, "latest", &checkpoint), NOT_FOUND);
  ok(stepkeep_reader_follow(reader, nullptr));
  ok(stepkeep_on_train_begin(checkpoints, nullptr));
  ok(stepkeep_on_step_end(checkpoints, 7, nullptr));
  ok(stepkeep_on_train_end(checkpoints));

  const char* listing = nullptr;
  stepkeep_checkpoint* after_the_end = nullptr;
  ok(stepkeep_reader_next(reader, &checkpoint));
  ok(stepkeep_reader_next(reader, &after_the_end));
  ok(stepkeep_reader_list(reader, &listing));
  EXPECT_EQ(after_the_end, nullptr);
  EXPECT_EQ(parse_json(listing, "list").at(0),
            parse_json(stepkeep_checkpoint_info(checkpoint), "info"));
  stepkeep_reader_destroy(reader);

  const stepkeep_saved* saved = nullptr;
  EXPECT_C_ERROR(stepkeep_checkpoint_read(checkpoint, "model", R"({"name": []})", &saved),
                 INVALID_USE, "names");
  ok(stepkeep_checkpoint_read(checkpoint, "model", R"({"names": ["weight"]})", &saved));
  std::array<float, 2> last{};
  ok(stepkeep_saved_read(saved, 0, 4 * sizeof(float), last.data(), sizeof last));
  EXPECT_THAT(last, ElementsAre(5, 6));
  std::array<float, 6> whole{};
  const std::array<void*, 1> places{whole.data()};
  std::size_t index = 0;
  ok(stepkeep_checkpoint_read_into(checkpoint, 1, &index, places.data()));
  EXPECT_EQ(whole.back(), 6);
  ++index;
  EXPECT_C_ERROR(stepkeep_checkpoint_read_into(checkpoint, 1, &index, places.data()), INVALID_USE,
                 "index");
  stepkeep_checkpoint_close(checkpoint);
}

}  // namespace
}  // namespace stepkeep::test
