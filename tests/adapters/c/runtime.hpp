#pragma once

// A runtime that knows stepkeep only through its C interface.

#include <stepkeep.h>

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "support/basics.hpp"

namespace stepkeep::test {

/// Destroys `error`, and says whether it had `code` and all the `words`.
inline ::testing::AssertionResult failed_with(stepkeep_error* error, int code,
                                              const std::vector<std::string>& words) {
  const auto found = static_cast<ErrorCode>(stepkeep_error_code(error));
  const std::string message = stepkeep_error_message(error);
  stepkeep_error_destroy(error);
  return fails(
      [&] {
        if (error != nullptr) throw Error(found, message);
      },
      static_cast<ErrorCode>(code), words);
}

#define EXPECT_C_ERROR(call, code, ...) \
  EXPECT_TRUE(failed_with(call, STEPKEEP_##code, {__VA_ARGS__}))

inline void ok(stepkeep_error* error) {
  EXPECT_EQ(error, nullptr) << stepkeep_error_message(error);
  stepkeep_error_destroy(error);
}

template <class Struct>
Struct sized() {
  Struct result{};  // NOLINT(bugprone-invalid-enum-default-initialization): as C callers do.
  result.struct_size = sizeof result;
  return result;
}

inline stepkeep_item item_of(void* user, stepkeep_error* (*capture)(void*, stepkeep_state*)) {
  auto item = sized<stepkeep_item>();
  item.user = user;
  item.capture = capture;
  return item;
}

inline stepkeep_tensor float_tensor(const char* name, float* data, std::span<std::int64_t> shape) {
  auto tensor = sized<stepkeep_tensor>();
  tensor.name = name;
  tensor.role = STEPKEEP_ROLE_PARAMETER;
  tensor.view.data = data;
  tensor.view.device.device_type = kDLCPU;
  tensor.view.dtype = {kDLFloat, 32, 1};
  tensor.view.ndim = static_cast<int>(shape.size());
  tensor.view.shape = shape.data();
  return tensor;
}

using Handle = std::unique_ptr<stepkeep_checkpointer, void (*)(stepkeep_checkpointer*)>;

/// Its arrays are never written in place: a restore makes new ones, of whatever was saved.
class Runtime {
 public:
  using Arrays = std::map<std::string, std::vector<float>>;

  Arrays arrays;
  std::map<std::string, Shape> shapes;  ///< For the arrays that are not flat.
  std::string value = "null";
  std::string failing;  ///< The callback that returns an error.
  int borrowed = 0;     ///< Tensors that have not been released.
  std::vector<float> first_values_seen_in_check;

  /// A checkpointer that tracks this as "model".
  Handle open(const fs::path& dir, const std::string& more_settings = "") {
    auto settings = parse_json("{" + more_settings + "}", "settings").as_object();
    settings["dir"] = dir.string();
    settings["quiet"] = true;
    stepkeep_checkpointer* checkpoints = nullptr;
    ok(stepkeep_create(nullptr, dump_json(settings).c_str(), &checkpoints));
    track_in(checkpoints);
    return {checkpoints, stepkeep_destroy};
  }

  void track_in(stepkeep_checkpointer* checkpoints) {
    auto item =
        item_of(this, [](void* user, stepkeep_state* state) { return self(user).capture(state); });
    item.check = [](void* user, const stepkeep_saved* saved, stepkeep_state* targets) {
      return self(user).check(saved, targets);
    };
    item.apply = [](void* user, const stepkeep_saved* saved) { return self(user).apply(saved); };
    ok(stepkeep_track(checkpoints, "model", &item));
  }

 private:
  static Runtime& self(void* user) { return *static_cast<Runtime*>(user); }

  stepkeep_error* outcome(const char* callback) const {
    return failing == callback ? stepkeep_error_create(STEPKEEP_CALLBACK_FAILED, callback)
                               : nullptr;
  }

  void lend(stepkeep_state* state, stepkeep_tensor tensor) {
    ++borrowed;
    tensor.owner = this;
    tensor.release = [](void* owner) { --self(owner).borrowed; };
    ok(stepkeep_state_add(state, &tensor));
  }

  stepkeep_error* capture(stepkeep_state* state) {
    for (auto& [name, array] : arrays) {
      auto shape = shapes.contains(name) ? shapes[name] : Shape{std::ssize(array)};
      lend(state, float_tensor(name.c_str(), array.data(), shape));
    }
    ok(stepkeep_state_set_value(state, value.c_str()));
    return outcome("capture");
  }

  stepkeep_error* check(const stepkeep_saved* saved, stepkeep_state* targets) {
    incoming_.clear();
    for (size_t i = 0; i < stepkeep_saved_count(saved); ++i) {
      auto tensor = sized<stepkeep_tensor>();
      ok(stepkeep_saved_describe(saved, i, &tensor));
      ok(stepkeep_saved_read(saved, i, 0, &first_values_seen_in_check.emplace_back(),
                             sizeof(float)));
      const std::span shape(tensor.view.shape, tensor.view.ndim);
      std::size_t count = 1;
      for (const auto size : shape) count *= size;
      auto& array = incoming_[tensor.name] = std::vector<float>(count);
      lend(targets, float_tensor(tensor.name, array.data(), shape));
    }
    return outcome("check");
  }

  stepkeep_error* apply(const stepkeep_saved* saved) {
    arrays = std::move(incoming_);
    value = stepkeep_saved_value(saved);
    return outcome("apply");
  }

  Arrays incoming_;
};

}  // namespace stepkeep::test
