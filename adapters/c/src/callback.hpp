#pragma once

#include <stepkeep.h>

#include <memory>

#include "stepkeep/callback.hpp"

namespace stepkeep::c {

/// The callback whose hooks are the functions of `callback`.
std::unique_ptr<Callback> make_callback(const stepkeep_callback& callback);

}  // namespace stepkeep::c
