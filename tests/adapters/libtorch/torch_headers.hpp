#pragma once

// The slow headers, which are precompiled once for all of these tests.

#include <gmock/gmock.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim.h>
