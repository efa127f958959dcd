// The benchmark's C++ contenders. bench.py loads this into its own process, so that every contender
// saves the very same tensors. A tensor arrives as the address in Python's `tensor._cdata`.

#include <torch/optim/adam.h>
#include <torch/serialize.h>

#include <chrono>
#include <span>

#include "stepkeep/libtorch.hpp"

namespace {

using stepkeep::Checkpointer;
namespace adapter = stepkeep::libtorch;

at::Tensor adopt(c10::TensorImpl* tensor) {
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor));
}

std::vector<at::Tensor> adopt_all(c10::TensorImpl* const* tensors, std::size_t count) {
  std::vector<at::Tensor> adopted;
  for (auto* tensor : std::span(tensors, count)) adopted.push_back(adopt(tensor));
  return adopted;
}

struct Session {
  std::unique_ptr<torch::optim::Adam> optimizer;
  Checkpointer checkpoints;
  stepkeep::Step step = 0;
};

}  // namespace

// An exception here ends the benchmark, with its message.
extern "C" {

/// `tensors` holds `count` parameters, and then, if `with_adam`, their two moments each.
Session* open_session(const char* settings_json, const char* const* names,
                      c10::TensorImpl* const* tensors, std::size_t count, bool with_adam) {
  stepkeep::Settings settings;
  settings.merge(stepkeep::parse_json(settings_json, "settings"));
  auto* session = new Session{.optimizer = {}, .checkpoints = Checkpointer(settings)};
  const auto parameters = adopt_all(tensors, count);
  adapter::NamedTensors named;
  for (std::size_t i = 0; i < count; ++i) named.emplace_back(names[i], parameters[i]);
  const adapter::TensorSource source = [named] { return named; };
  session->checkpoints.track("model", adapter::weights_state(source));
  if (with_adam) {
    session->optimizer = std::make_unique<torch::optim::Adam>(parameters);
    for (std::size_t i = 0; i < count; ++i) {
      auto state = std::make_unique<torch::optim::AdamParamState>();
      state->exp_avg(adopt(tensors[count + 2 * i])).exp_avg_sq(adopt(tensors[count + 2 * i + 1]));
      session->optimizer->state()[tensors[i]] = std::move(state);
    }
    session->checkpoints.track("optimizer", adapter::optimizer_state(*session->optimizer, source));
  }
  session->checkpoints.on_train_begin();
  return session;
}

void close_session(Session* session) { delete session; }
void before_update(Session* session) { session->checkpoints.on_before_optimizer_step(); }
void wait_until_durable(Session* session) { session->checkpoints.wait(); }
void restore(Session* session) { session->checkpoints.restore(); }

void end_step(Session* session, bool save) {
  if (save) session->checkpoints.request_save();
  session->checkpoints.on_step_end(++session->step);
}

/// The seconds that the two hooks take in a step that saves nothing.
double idle_step_seconds(Session* session) {
  constexpr int steps = 5'000'000;
  const auto began = std::chrono::steady_clock::now();
  for (int i = 0; i < steps; ++i) {
    before_update(session);
    end_step(session, false);
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count() / steps;
}

void torch_save(const char* path, c10::TensorImpl* const* tensors, std::size_t count) {
  torch::save(adopt_all(tensors, count), path);
}

void torch_load(const char* path, c10::TensorImpl* const* tensors, std::size_t count) {
  std::vector<at::Tensor> loaded;
  torch::load(loaded, path);
  const torch::NoGradGuard no_grad;
  for (std::size_t i = 0; i < count; ++i) adopt(tensors[i]).copy_(loaded.at(i));
}

}  // extern "C"
