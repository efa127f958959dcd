#include "stepkeep/error.hpp"

#include <sys/resource.h>

#include <array>

#include "base/fail.hpp"
#include "base/text.hpp"

namespace stepkeep {

std::string_view to_string(ErrorCode code) {
  constexpr std::array names{"invalid_setting",
                             "invalid_use",
                             "unsupported",
                             "io",
                             "locked",
                             "not_found",
                             "already_exists",
                             "behind",
                             "contract_mismatch",
                             "state_mismatch",
                             "checksum_mismatch",
                             "file_list_mismatch",
                             "malformed",
                             "newer_format",
                             "unhealthy",
                             "none_usable",
                             "callback_failed",
                             "rank_failed",
                             "ranks_disagree",
                             "world_mismatch"};
  return names.at(static_cast<std::size_t>(code) - 1);
}

bool is_damage(ErrorCode code) {
  return code == ErrorCode::checksum_mismatch || code == ErrorCode::file_list_mismatch ||
         code == ErrorCode::malformed;
}

Error out_of_memory(std::string_view doing) {
  rlimit limit{};
  const bool is_limited = ::getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  return {ErrorCode::io,
          cat("not enough memory to ", doing,
              is_limited ? cat("; this process has a limit of ", format_bytes(limit.rlim_cur),
                               " (ulimit -v)")
                         : ""),
          std::make_error_code(std::errc::not_enough_memory)};
}

Error::Error(ErrorCode code, std::string_view message, std::error_code cause)
    : std::runtime_error(printable(message)), code_(code), cause_(cause) {}

}  // namespace stepkeep
