#include "format/names.hpp"

#include <algorithm>
#include <limits>
#include <random>

#include "base/fail.hpp"
#include "format/limits.hpp"

namespace stepkeep::names {
namespace {

constexpr std::string_view scratch_prefix = ".stepkeep-scratch-";
constexpr std::string_view tensor_suffix = ".safetensors";
constexpr std::string_view index_suffix = ".safetensors.index.json";
constexpr std::string_view digests_suffix = ".xxh3";

std::string zero_padded(std::string digits, std::size_t width) {
  return digits.insert(0, width - std::min(width, digits.size()), '0');
}

/// The width that "", ":d" or ":0Nd" asks for.
std::optional<std::int64_t> parse_width(std::string_view specification) {
  if (specification.empty() || specification == ":d") return 0;
  if (!specification.starts_with(":0")) return std::nullopt;
  if (specification.ends_with('d')) specification.remove_suffix(1);
  const auto width = parse_digits(specification.substr(1));
  return width <= 20 ? width : std::nullopt;
}

}  // namespace

std::string part(std::string_view item, Sharing sharing, std::size_t index) {
  return cat(item, sharing == Sharing::per_rank ? ".rank-" : ".part-", zero_padded(cat(index), 5));
}

std::string value_file(std::string_view item) { return cat(item, ".json"); }
std::string tensor_file(std::string_view item) { return cat(item, tensor_suffix); }
std::string index_file(std::string_view item) { return cat(item, index_suffix); }
bool is_index_file(std::string_view name) { return name.ends_with(index_suffix); }
bool is_tensor_file(std::string_view name) { return name.ends_with(tensor_suffix); }

std::string slice_index_file(std::string_view item) { return cat(item, ".slices.json"); }
std::string without_file(std::string_view variant) { return cat(variant, ".without.json"); }
std::string digests_file(std::string_view tensor_file) { return cat(tensor_file, digests_suffix); }

std::string_view without_digests_suffix(std::string_view name) {
  if (name.ends_with(digests_suffix)) name.remove_suffix(digests_suffix.size());
  return name;
}

std::string shard_file(std::string_view item, std::size_t index, std::size_t count) {
  return cat(item, '-', zero_padded(cat(index + 1), 5), "-of-", zero_padded(cat(count), 5),
             tensor_suffix);
}

std::string index_of_shard(std::string_view file) {
  const auto count = file.rfind("-of-");
  if (count == std::string_view::npos || count == 0 || !is_tensor_file(file)) return "";
  const auto number = file.rfind('-', count - 1);
  return number == std::string_view::npos ? "" : index_file(file.substr(0, number));
}

std::string with_spare_mark(std::string_view name, std::string_view id, int taken) {
  return cat(name, taken > 0 ? cat('.', id) : "", taken > 1 ? cat('.', taken) : "");
}

std::string without_spare_mark(std::string_view name, std::string_view id) {
  const auto mark = name.rfind(cat('.', id));
  if (id.empty() || mark == std::string_view::npos) return std::string(name);
  const auto rest = name.substr(mark + 1 + id.size());
  const bool is_spare = rest.empty() || (rest.starts_with('.') && parse_digits(rest.substr(1)));
  return std::string(is_spare ? name.substr(0, mark) : name);
}

bool is_hidden(std::string_view name) { return name.starts_with('.') || name == "lost+found"; }

std::string scratch() { return cat(scratch_prefix, random_id()); }
std::string draft(std::string_view name) { return cat(scratch_prefix, name); }
bool is_scratch(std::string_view name) { return name.starts_with(scratch_prefix); }

std::string random_id() {
  std::random_device source;
  std::string id;
  while (id.size() < 16) id += hex(static_cast<unsigned char>(source()));
  return id;
}

bool is_inner_path(std::string_view path) {
  if (printable(path) != path || path.find('\\') != std::string_view::npos) return false;
  for (std::size_t depth = 0; depth <= limits::folder_depth; ++depth) {
    const auto part = path.substr(0, path.find('/'));
    if (part.empty() || part == "." || part == ".." || part.size() > 255) return false;
    if (part.size() == path.size()) return true;
    path.remove_prefix(part.size() + 1);
  }
  return false;
}

std::string item_name_problem(std::string_view name) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyz0123456789_-";
  const auto lower = lowercase(name);
  if (name.empty() || name.size() > limits::name_bytes || name.starts_with('-') ||
      lower.find_first_not_of(allowed) != std::string::npos) {
    return cat("it must be 1 to ", limits::name_bytes,
               " letters, digits, '_' or '-', and not start with '-'");
  }
  return value_file(lower) == manifest ? "stepkeep uses that name itself" : "";
}

std::string writer_name_problem(std::string_view name) {
  if (name.size() <= limits::name_bytes && is_inner_path(cat(assets, '/', name, "/file")))
    return "";
  return cat("it must be a relative path of 1 to ", limits::name_bytes,
             " bytes, such as org/data-set, without '..', '\\' or control characters");
}

std::string entry_name_problem(std::string_view name) {
  if (name.empty() || name.size() > limits::name_bytes) {
    return cat("it must be 1 to ", limits::name_bytes, " bytes long");
  }
  if (name.find('/') != std::string_view::npos) return "it must not contain '/'";
  if (is_hidden(name)) return "it must not start with '.' or be lost+found";
  if (!is_inner_path(name) || trim(name) != name) {
    return "it must be UTF-8 without control characters, '\\' or white space at its ends";
  }
  const bool taken = name == set_aside || name == exports || name == manifest ||
                     name == checksums || name == sha256_sums;
  return taken ? "stepkeep uses that name itself" : "";
}

Pattern::Pattern(std::string_view pattern) {
  const auto refuse = [&](std::string_view cause) {
    fail(ErrorCode::invalid_setting, "name = ", quote(pattern), ": ", cause);
  };
  constexpr std::string_view opening = "{step";
  const auto open = pattern.find(opening);
  const auto close = pattern.find('}', open);
  if (close == std::string_view::npos) {
    refuse("it must contain {step} or {step:08d}, or every save would have the same name");
  }
  prefix_ = pattern.substr(0, open);
  suffix_ = pattern.substr(close + 1);
  const auto width = parse_width(pattern.substr(0, close).substr(open + opening.size()));
  if (!width || cat(prefix_, suffix_).find_first_of("{}") != std::string::npos) {
    refuse("its only field must be {step}, or {step:0Nd} for N digits");
  }
  width_ = static_cast<std::size_t>(width.value_or(0));
  const auto problem = entry_name_problem(format(std::numeric_limits<Step>::max()));
  if (!problem.empty()) refuse(problem);
}

std::string Pattern::format(Step step) const {
  return cat(prefix_, zero_padded(cat(step), width_), suffix_);
}

bool Pattern::matches(std::string_view name) const {
  const auto fixed = prefix_.size() + suffix_.size();
  if (name.size() <= fixed) return false;
  const auto step = parse_digits(name.substr(prefix_.size(), name.size() - fixed));
  return step && format(*step) == name;
}

}  // namespace stepkeep::names
