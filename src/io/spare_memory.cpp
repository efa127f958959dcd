#include "io/spare_memory.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "base/text.hpp"

namespace stepkeep {
namespace {

/// The number after the word `key`, or with no key the first word if it is a number.
std::optional<std::int64_t> read_number(const Path& path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && file >> word && word != key) {
  }
  return file >> word ? parse_digits(word) : std::nullopt;
}

/// The names that a version of control groups uses.
struct Hierarchy {
  std::string_view controller;
  std::string_view mount;
  std::string_view limit;
  std::string_view usage;
  std::string_view stat_prefix;
};

constexpr Hierarchy version_1{":memory:", "sys/fs/cgroup/memory", "memory.limit_in_bytes",
                              "memory.usage_in_bytes", "total_"};
constexpr Hierarchy version_2{"::", "sys/fs/cgroup", "memory.max", "memory.current", ""};

std::optional<std::int64_t> spare_in_group(const Path& group, const Hierarchy& names) {
  const auto limit = read_number(group / names.limit);
  if (!limit) return std::nullopt;
  auto used = read_number(group / names.usage).value_or(0);
  for (const auto* cache : {"inactive_file", "active_file"}) {
    used -= read_number(group / "memory.stat", cat(names.stat_prefix, cache)).value_or(0);
  }
  return *limit - std::clamp<std::int64_t>(used, 0, *limit);
}

}  // namespace

std::uint64_t spare_memory(const Path& root) {
  const auto kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  auto spare = kibibytes ? *kibibytes * 1024 : std::numeric_limits<std::int64_t>::max();
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    for (const auto& names : {version_1, version_2}) {
      const auto found = line.find(names.controller);
      if (found == std::string::npos) continue;
      // A container may see its own group at the mount's root, so every level is tried.
      auto group = root / names.mount;
      for (const auto& part : Path(line.substr(found + names.controller.size()))) {
        group /= part.relative_path();
        spare = std::min(spare, spare_in_group(group, names).value_or(spare));
      }
    }
  }
  return static_cast<std::uint64_t>(spare);
}

}  // namespace stepkeep
