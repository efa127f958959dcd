#include <iostream>
#include <stepkeep/checkpointer.hpp>

/// Counts how often it has been run in the working folder.
int main() try {
  int runs = 0;
  stepkeep::Checkpointer checkpoints({.dir = "run"});
  checkpoints.track("runs", runs);
  checkpoints.on_train_begin();
  checkpoints.on_step_end(++runs);
  checkpoints.on_train_end();
  std::cout << runs << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
