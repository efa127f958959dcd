// Trains a small language model. Kill it at any moment and run it again: it ends with the weights
// of a run that was never interrupted.

#include <ATen/Parallel.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/step_lr.h>

#include <iomanip>
#include <iostream>
#include <stepkeep/libtorch.hpp>

#include "arguments.hpp"
#include "corpus.hpp"
#include "model.hpp"
#include "sha256.hpp"

namespace {

constexpr ModelSize model_size;
constexpr std::int64_t batch_size = 8;
constexpr stepkeep::Step evaluate_every = 25;

stepkeep::Settings default_settings() {
  return {.every_steps = evaluate_every,
          .signals = {"SIGTERM"},
          .keep_last = 3,
          .keep_best = 1,
          .best_metric = "val_loss"};
}

/// Without dropout it draws no random number, so training does not depend on when it runs.
double validation_loss(LanguageModel& model, const Corpus& corpus) {
  const torch::NoGradGuard no_grad;
  model.eval();
  const auto loss = model.loss(corpus.validation).item<double>();
  model.train();
  return loss;
}

std::string weights_sha256(const LanguageModel& model) {
  std::vector<torch::Tensor> parts;
  for (const auto& parameter : model.parameters()) parts.push_back(parameter.detach().flatten());
  const auto weights = torch::cat(parts);
  return sha256(weights.data_ptr(), weights.nbytes());
}

/// A callback of the program's own.
class Log final : public stepkeep::Callback {
 public:
  stepkeep::Control on_evaluation(stepkeep::Step step, const stepkeep::Metrics& metrics) override {
    std::cout << "step " << step;
    for (const auto& [name, value] : metrics) std::cout << ' ' << name << ' ' << value;
    std::cout << '\n';
    return {};
  }
};

void train(const std::filesystem::path& data, const Arguments& arguments) {
  at::set_num_threads(1);  // Sums depend on the thread count, and this model is too small for more.
  torch::manual_seed(0);
  const auto corpus = read_corpus(data, model_size.context);
  LanguageModel model(model_size);
  torch::optim::AdamW optimizer(model.parameters(), torch::optim::AdamWOptions(3e-3));
  torch::optim::StepLR scheduler(optimizer, /*step_size=*/60, /*gamma=*/0.9);
  stepkeep::libtorch::Sampler sampler({.size = corpus.training.size(0), .batch_size = batch_size});

  stepkeep::Checkpointer checkpoints(arguments.settings);
  checkpoints.pin_contract({{"data_sha256", corpus.sha256}, {"heads", model_size.heads}});
  stepkeep::libtorch::track(checkpoints, model, optimizer, scheduler);
  checkpoints.track("sampler", sampler);

  Log log;
  stepkeep::CallbackList callbacks;
  callbacks.add(checkpoints);
  callbacks.add(log);

  auto step = callbacks.on_train_begin().step;
  std::cout << "starting after step " << step << '\n';
  for (bool stop = false; !stop && step < arguments.steps;) {
    optimizer.zero_grad();
    const auto loss = model.loss(corpus.training.index_select(0, sampler.next()));
    loss.backward();
    callbacks.on_before_optimizer_step();
    optimizer.step();
    scheduler.step();
    ++step;

    if (step % evaluate_every == 0 || step == arguments.steps) {
      const stepkeep::Metrics metrics{{"loss", loss.item<double>()},
                                      {"val_loss", validation_loss(model, corpus)}};
      stop = callbacks.on_evaluation(step, metrics).stop;
    }
    stop |= callbacks.on_step_end(step).stop;
  }
  callbacks.on_train_end();

  std::cout << "step " << step << " weights " << weights_sha256(model) << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  std::filesystem::path data;
  const auto arguments =
      parse_arguments(argc, argv, "Trains a small language model on the bytes of a file.",
                      {{"--data", "Any text file", &data}}, default_settings());
  std::cout << std::unitbuf << std::fixed << std::setprecision(4);
  train(data, arguments);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "train_lm: " << error.what() << '\n';
  return 1;
}
