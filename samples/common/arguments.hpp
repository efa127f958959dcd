#pragma once

#include <cstdint>
#include <filesystem>
#include <stepkeep/settings.hpp>
#include <string>
#include <variant>
#include <vector>

/// A flag of one sample's own. A path is required; a number is positive, and has a default.
struct Flag {
  std::string name;
  std::string help;
  std::variant<std::filesystem::path*, std::int64_t*, double*> target;
};

/// What every sample is told.
struct Arguments {
  stepkeep::Step steps = 0;
  stepkeep::Settings settings;
};

/// Reads the command line. `--set` wins over `--dir` and `--config`, which win over `defaults`.
/// Exits after `--help`, and with status 2 after a wrong use.
Arguments parse_arguments(int argc, char** argv, const std::string& purpose,
                          const std::vector<Flag>& flags, const stepkeep::Settings& defaults);
