#pragma once

#include <exception>

#include "stepkeep/error.hpp"
#include "text.hpp"

namespace stepkeep {

template <class... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, cat(parts...));
}

/// What to report in place of std::bad_alloc. It names the process's limit, if there is one.
Error out_of_memory(std::string_view doing);

/// Runs `work` and puts `context` before the message of whatever it throws. Exceptions of other
/// families become an Error with the code `foreign`.
template <class Work>
decltype(auto) with_context(std::string_view context, ErrorCode foreign, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(error.code(), cat(context, ": ", error.what()), error.cause());
  } catch (const std::exception& error) {
    // Some frameworks put a stack trace after the first line.
    const std::string_view message = error.what();
    fail(foreign, context, ": ", message.substr(0, message.find('\n')));
  }
}

}  // namespace stepkeep
