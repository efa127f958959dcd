#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>

#include "sha256.hpp"

/// A file's bytes, cut into rows of `context` inputs and one more byte to predict.
struct Corpus {
  torch::Tensor training;
  torch::Tensor validation;  ///< From the file's end: a tenth of the rows, and at most 64.
  std::string sha256;
};

inline Corpus read_corpus(const std::filesystem::path& path, std::int64_t context) {
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path)) {
    throw std::runtime_error("cannot read " + path.string() + "; give --data a text file");
  }
  std::string text(std::istreambuf_iterator<char>(file), {});
  const auto size = std::ssize(text);
  if (const auto needed = 10 * context + 1; size < needed) {
    throw std::runtime_error(path.string() + " has " + std::to_string(size) +
                             " bytes; give --data a file of at least " + std::to_string(needed));
  }

  const auto bytes = torch::from_blob(text.data(), {size}, torch::kUInt8).clone();
  const auto rows = bytes.unfold(0, context + 1, context);
  const auto split = rows.size(0) - std::min<std::int64_t>(rows.size(0) / 10, 64);
  return {.training = rows.slice(0, 0, split),
          .validation = rows.slice(0, split),
          .sha256 = sha256(text.data(), text.size())};
}
