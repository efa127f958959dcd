#pragma once

#include <exception>

#include "base/text.hpp"
#include "stepkeep/error.hpp"

namespace stepkeep {

template <class... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, cat(parts...));
}

/// An exception of another family becomes an Error{callback_failed} with its message.
inline Error as_error(const std::exception_ptr& exception) try {
  std::rethrow_exception(exception);
} catch (const Error& error) {
  return error;
} catch (const std::exception& error) {
  return {ErrorCode::callback_failed, error.what()};
} catch (...) {
  return {ErrorCode::callback_failed, "an exception of an unknown type"};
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

/// Runs `clean_up` while another error is on its way to the caller, who needs that one more.
template <class CleanUp>
void best_effort(const CleanUp& clean_up) noexcept {
  try {
    clean_up();
  } catch (...) {  // NOLINT(bugprone-empty-catch): see above.
  }
}

/// Does that at the end of a scope, however it is left.
template <class CleanUp>
class OnExit {
 public:
  explicit OnExit(CleanUp clean_up) : clean_up_(std::move(clean_up)) {}
  OnExit(const OnExit&) = delete;
  OnExit& operator=(const OnExit&) = delete;
  ~OnExit() { best_effort(clean_up_); }

 private:
  CleanUp clean_up_;
};

}  // namespace stepkeep
