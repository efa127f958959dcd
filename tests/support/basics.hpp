#pragma once

// What every test program needs: a scratch folder, file access, and a matcher for errors.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "stepkeep/checkpointer.hpp"

namespace stepkeep::test {

namespace fs = std::filesystem;

/// Gives each test an empty folder `root`. The run folder `dir` inside it does not exist yet.
class InScratchFolder : public ::testing::Test {
 protected:
  ~InScratchFolder() override {
    std::error_code ignored;
    fs::remove_all(root, ignored);
  }

  static fs::path make_root() {
    auto pattern = (fs::temp_directory_path() / "stepkeep-test-XXXXXX").string();
    if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
    return pattern;
  }

  fs::path root = make_root();
  fs::path dir = root / "run";
};

inline std::string read_file(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path.string());
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

inline void write_file(const fs::path& path, std::string_view text) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << text;
}

/// The steps of the checkpoints that are not set aside, oldest first.
inline std::vector<Step> steps_in(const Checkpointer& checkpoints) {
  std::vector<Step> steps;
  for (const auto& info : checkpoints.list()) {
    if (!info.set_aside) steps.push_back(info.step);
  }
  return steps;
}

/// Whether `work` throws an Error with `code` whose message has all the `words`.
inline ::testing::AssertionResult fails(const std::function<void()>& work, ErrorCode code,
                                        const std::vector<std::string>& words) {
  try {
    work();
  } catch (const Error& error) {
    const std::string message = error.what();
    bool fits = error.code() == code;
    for (const auto& word : words) fits &= message.find(word) != std::string::npos;
    return ::testing::AssertionResult(fits) << to_string(error.code()) << ": " << message;
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace stepkeep::test

/// EXPECT_ERROR(checkpoints.restore(), not_found, "words", "in the message");
#define EXPECT_ERROR(statement, code, ...) \
  EXPECT_TRUE(                             \
      ::stepkeep::test::fails([&] { statement; }, ::stepkeep::ErrorCode::code, {__VA_ARGS__}))
