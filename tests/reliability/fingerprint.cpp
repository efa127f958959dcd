#include "reliability/fingerprint.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "format/names.hpp"

namespace stepkeep::test {

std::size_t fingerprint(const DiskState& disk) {
  const auto is_hex = [](char c) { return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f'); };
  const auto scratch_prefix = names::draft("");
  std::size_t sum = 0;
  for (const auto& [path, bytes] : disk.contents()) {
    const auto scratch = path.find(scratch_prefix);
    if (path.ends_with(names::lock) || path.find('/', scratch) < path.size() - 1) continue;
    std::string text(bytes);
    if (path.ends_with(names::owner)) text.clear();  // It gives the next job only its number.
    if (path.ends_with(names::manifest) || path.ends_with("SUMS") ||
        path.ends_with(names::shedding)) {
      std::ranges::replace_if(text, is_hex, '0');
    }
    sum +=
        std::hash<std::string>()(cat(path.ends_with('/') ? path.substr(0, scratch) : path, text));
  }
  return sum;
}

}  // namespace stepkeep::test
