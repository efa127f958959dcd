#pragma once

// What every function of the C interface does at its edge.

#include <algorithm>
#include <cstring>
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

/// Destroys the error that a callback returned, and throws a copy. Does nothing for null.
void throw_if_error(stepkeep_error* error);

[[noreturn]] void refuse(std::string_view argument, std::string_view cause);

template <class T>
T* required(T* pointer, std::string_view argument) {
  if (pointer == nullptr) refuse(argument, "it is null");
  return pointer;
}

/// How many bytes of the caller's struct this library knows. Refuses a `struct_size` that no struct
/// can have.
template <class Struct>
std::size_t known_size(const Struct* given, std::string_view argument) {
  const auto size = required(given, argument)->struct_size;
  if (size <= sizeof size || size % alignof(Struct) != 0)
    refuse(argument, "set its struct_size to its sizeof");
  return std::min(size, sizeof(Struct));
}

/// A copy of the caller's struct, in which the fields past its `struct_size` are zero.
template <class Struct>
Struct read_struct(const Struct* given, std::string_view argument) {
  const auto size = known_size(given, argument);
  Struct copy{};  // NOLINT(bugprone-invalid-enum-default-initialization): as C callers do.
  std::memcpy(&copy, given, size);
  return copy;
}

/// Fills the caller's struct up to its `struct_size`, which stays as it is.
template <class Struct>
void write_struct(Struct value, Struct* out, std::string_view argument) {
  const auto size = known_size(out, argument);
  value.struct_size = out->struct_size;
  std::memcpy(out, &value, size);
}

/// As `parse_json`, but the fault is the caller's and not a file's.
Json json_argument(const char* text, std::string_view argument,
                   ErrorCode code = ErrorCode::invalid_use);

}  // namespace stepkeep::c
