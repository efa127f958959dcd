#include <iostream>
#include <stepkeep/checkpointer.hpp>

/// Counts how often it has been run in the working folder. An argument is a setting.
int main(int count, char** arguments) try {
  int runs = 0;
  stepkeep::Settings settings{.dir = "run"};
  if (count > 1) settings.set(arguments[1]);
  stepkeep::Checkpointer checkpoints(settings);
  checkpoints.track("runs", runs);
  checkpoints.on_train_begin();
  checkpoints.on_step_end(++runs);
  checkpoints.on_train_end();
  std::cout << runs << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
