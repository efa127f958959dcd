#pragma once

// What every function of the C interface does at its edge.

#include <string>
#include <string_view>

#include "stepkeep.h"
#include "stepkeep/error.hpp"
#include "stepkeep/json.hpp"

struct stepkeep_error {
  stepkeep::Error error;
};

namespace stepkeep::c {

/// The exception being handled, as an error for the caller.
stepkeep_error* current_error() noexcept;

template <class Work>
stepkeep_error* guarded(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (...) {
    return current_error();
  }
}

/// Takes over what a callback returned, and throws it unless it is null.
void throw_if_error(stepkeep_error* error);

[[noreturn]] void refuse(std::string_view argument, std::string_view cause);

template <class T>
T* required(T* pointer, std::string_view argument) {
  if (pointer == nullptr) refuse(argument, "it is null");
  return pointer;
}

/// Also refuses a struct smaller than its first version. Fields past ours are never looked at.
template <class Struct>
Struct& required_struct(Struct* pointer, std::string_view argument,
                        std::size_t first_size = sizeof(Struct)) {
  if (required(pointer, argument)->struct_size < first_size) {
    refuse(argument, "set its struct_size to its sizeof");
  }
  return *pointer;
}

/// As `parse_json`, but the fault is the caller's and not a file's.
Json json_argument(const char* text, std::string_view argument,
                   ErrorCode code = ErrorCode::invalid_use);

}  // namespace stepkeep::c
