#include <stepkeep/libtorch/sampler.hpp>

int main() try {
  stepkeep::libtorch::Sampler sampler({.size = 10, .batch_size = 4});
  return sampler.next().numel() == 4 ? 0 : 1;
} catch (...) {
  return 1;
}
