// A small training process for the tests to kill: trainer ACTION STEPS KEY=VALUE...
//
//   train  prints "resumed N", each event, and at the end "bits SHA256"
//   hold   trains, forks a worker that lives until the input ends, prints "holding", and waits

#include <unistd.h>

#include <iostream>
#include <random>
#include <sstream>

#include "format/checksums.hpp"
#include "stepkeep/checkpointer.hpp"

namespace {

using stepkeep::State;

/// Momentum descent on noise. Every bit depends on the weights, the velocity and the generator.
class Model final : public stepkeep::Stateful {
 public:
  void update() {
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      const auto noise = static_cast<float>(random_() % 2001) / 1000 - 1;
      velocity_[i] = 0.9F * velocity_[i] + weights_[i] + noise;
      weights_[i] -= 0.01F * velocity_[i];
    }
  }

  [[nodiscard]] std::string bits() const {
    stepkeep::Hasher hash(stepkeep::Hash::sha256);
    hash.update(std::as_bytes(std::span(weights_)));
    return hash.finish();
  }

  State capture() override {
    std::ostringstream generator;
    generator << random_;
    return {.tensors = {{.name = "weights", .shape = {size}, .data = weights_.data()},
                        {.name = "velocity", .shape = {size}, .data = velocity_.data()}},
            .value = stepkeep::Json(generator.str())};
  }
  void apply(const State& saved) override {
    std::istringstream(std::string(saved.value.as_string())) >> random_;
  }

 private:
  static constexpr std::int64_t size = 270'000;  // Enough for direct I/O.
  std::vector<float> weights_ = std::vector<float>(size);
  std::vector<float> velocity_ = std::vector<float>(size);
  std::minstd_rand random_{1};
};

void say(const std::string& line) { std::cout << line << '\n' << std::flush; }

void hold_with_a_worker() {
  if (fork() == 0) say("holding");
  std::cin.get();
  _exit(0);
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  stepkeep::Settings settings{.every_steps = 1, .max_shard_bytes = 2'000'000, .quiet = true};
  for (const auto& assignment : std::span(arguments).subspan(2)) settings.set(assignment);

  Model model;
  stepkeep::Checkpointer checkpoints(settings);
  checkpoints.track("model", model);
  checkpoints.add_listener([](const stepkeep::Event& event) {
    say(std::string(to_string(event.kind)) + " " + std::to_string(event.step));
  });
  auto step = checkpoints.on_train_begin().step;
  say("resumed " + std::to_string(step));
  while (step < std::stoll(arguments.at(1))) {
    model.update();
    checkpoints.on_step_end(++step);
  }
  checkpoints.wait();
  if (arguments.at(0) == "hold") hold_with_a_worker();
  checkpoints.on_train_end();
  say("bits " + model.bits());
} catch (const std::exception& error) {
  std::cout << "error " << error.what() << '\n';
  return 1;
}
