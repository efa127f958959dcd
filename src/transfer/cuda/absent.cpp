// Takes the place of driver.cpp in a build without CUDA.

#include "transfer/accelerator.hpp"

namespace stepkeep {

Accelerator* load_cuda_driver() { return nullptr; }

}  // namespace stepkeep
