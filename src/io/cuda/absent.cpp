// Takes the place of driver.cpp in a build without CUDA.

#include "io/accelerator.hpp"

namespace stepkeep {

Accelerator* load_cuda_driver() { return nullptr; }

}  // namespace stepkeep
