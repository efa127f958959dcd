// The C++ half of test_across_languages.py. `continue_runs DIR STEP` trains a run for each stock
// optimizer up to STEP, in DIR/<optimizer>, from wherever that run stands.

#include <iostream>

#include "adapters/libtorch/examples.hpp"

namespace stepkeep::test {
namespace {

using Plateau = optim::ReduceLROnPlateauScheduler;

void continue_run(const std::filesystem::path& dir, const MakeOptimizer& make, Step last) {
  torch::manual_seed(1);
  Bag model({{"a", torch::linspace(-1, 0.5, 6).view({2, 3})}, {"b", torch::linspace(2, 3, 4)}},
            {{"noise", torch::zeros({3})}});
  const auto optimizer = make(model.parameters());
  optim::StepLR scheduler(*optimizer, /*step_size=*/3, /*gamma=*/0.5);
  Plateau plateau(*optimizer, Plateau::min, /*factor=*/0.25, /*patience=*/4);

  Checkpointer checkpoints({.dir = dir, .every_steps = 1, .quiet = true});
  libtorch::track(checkpoints, model, *optimizer, scheduler);
  checkpoints.track("plateau", libtorch::scheduler_state(plateau));
  checkpoints.pin_contract({{"shape", {2, 3}}, {"rate", 1}});

  const auto start = checkpoints.on_train_begin();
  // What has arrived, before any training, in the C++ adapter's own words.
  if (start.step > 0) checkpoints.save(start.step, {.tag = "as-resumed"});
  for (auto step = start.step + 1; step <= last; ++step) {
    descend(*optimizer, model.parameters(), 1);
    model.buffers().front().add_(torch::rand({3}));
    scheduler.step();
    plateau.step(1);
    checkpoints.on_step_end(step);
  }
  checkpoints.on_train_end();
}

}  // namespace
}  // namespace stepkeep::test

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  for (const auto& [name, make] : stepkeep::test::stock_optimizers()) {
    stepkeep::test::continue_run(std::filesystem::path(arguments.at(0)) / name, make,
                                 std::stoll(arguments.at(1)));
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
