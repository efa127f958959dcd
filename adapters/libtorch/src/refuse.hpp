#pragma once

#include <c10/util/StringUtil.h>

#include "stepkeep/error.hpp"

namespace stepkeep::libtorch {

/// Throws an Error whose message is `parts`, each as a stream prints it.
template <class... Parts>
[[noreturn]] void refuse(ErrorCode code, const Parts&... parts) {
  throw Error(code, std::string(c10::str(parts...)));
}

}  // namespace stepkeep::libtorch
