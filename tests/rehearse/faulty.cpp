// A training loop that leaves the item named by its argument untracked, or seeds from the clock.

#include <chrono>
#include <iostream>
#include <random>

#include "stepkeep/checkpointer.hpp"

int main(int count, char** words) try {
  const std::string fault = count > 1 ? words[1] : "";
  double weight = std::random_device()();
  double ema = 0;
  double rate = 0.5;
  std::int64_t generator = 1;
  std::int64_t place = 0;

  stepkeep::Checkpointer checkpoints({.dir = "real", .every_steps = 1000, .keep_last = 1});
  const auto track = [&](const std::string& name, auto& value) {
    if (name != fault) checkpoints.track(name, value);
  };
  track("model", weight);
  track("ema", ema);
  track("scheduler", rate);
  track("generator", generator);
  track("loader", place);
  for (auto step = checkpoints.on_train_begin().step + 1; step <= 1'000'000; ++step) {
    generator = generator * 48'271 % 2'147'483'647;
    if (fault == "clock")
      generator = std::chrono::steady_clock::now().time_since_epoch().count() % 1'000'000'007;
    weight -= rate * (weight - static_cast<double>(generator % 1000 + place++ % 7));
    rate *= 0.9;
    ema += 0.1 * (weight - ema);
    checkpoints.on_evaluation(step, {{"ema_loss", ema * ema}});  // All that the average is for.
    if (checkpoints.on_step_end(step).stop) break;
  }
  checkpoints.on_train_end();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
