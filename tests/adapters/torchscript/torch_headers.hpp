#pragma once

// The slow headers, which are precompiled once for all of these tests.

#include <gmock/gmock.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/nn/module.h>
#include <torch/optim/adam.h>
#include <torch/optim/schedulers/step_lr.h>

#include <boost/json/value_from.hpp>
#include <boost/json/value_to.hpp>
