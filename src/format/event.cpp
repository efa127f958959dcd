#include "stepkeep/event.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"

namespace stepkeep {

std::string_view to_string(Event::Kind kind) {
  constexpr std::array names{"started",   "committed",     "skipped",    "failed",        "pruned",
                             "fell_back", "set_aside",     "restored",   "exported",      "warning",
                             "uploaded",  "upload_failed", "downloaded", "saved_locally", "shed"};
  return names.at(static_cast<std::size_t>(kind));
}

std::string to_string(const Event& event) {
  std::string line(to_string(event.kind));
  std::ranges::replace(line, '_', ' ');
  if (event.kind == Event::Kind::fell_back) line += " from";
  if (event.step >= 0) line += cat(" step ", event.step);
  if (!event.path.empty()) line += cat(" (", event.path, ")");
  if (event.bytes > 0) {
    line += cat(", ", format_bytes(event.bytes), " in ", format_number(event.seconds, 3), " s");
  }
  if (!event.message.empty()) line += cat(": ", event.message);
  return printable(line);
}

}  // namespace stepkeep
