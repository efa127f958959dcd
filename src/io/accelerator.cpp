#include "io/accelerator.hpp"

#include <atomic>

namespace stepkeep {
namespace {

std::atomic<Accelerator*> replacement = nullptr;

}  // namespace

Accelerator* accelerator() {
  if (auto* const stand_in = replacement.load()) return stand_in;
  static auto* const driver = load_cuda_driver();
  return driver;
}

void use_accelerator(Accelerator* stand_in) { replacement = stand_in; }

bool can_copy_cuda() { return accelerator() != nullptr; }

}  // namespace stepkeep
