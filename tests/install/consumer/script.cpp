#include <ATen/ops/ones.h>

#include <stepkeep/torchscript.hpp>

int main() try {
  torch::jit::Module module("Scale");
  module.register_buffer("factor", at::ones(1));
  return stepkeep::torchscript::module_state(module)->capture().tensors.size() == 1 ? 0 : 1;
} catch (...) {
  return 1;
}
