#pragma once

#include <filesystem>
#include <stepkeep/settings.hpp>

struct Arguments {
  std::filesystem::path data;
  stepkeep::Step steps = 0;
  stepkeep::Settings settings;
};

/// Reads the command line. `--set` wins over `--dir` and `--config`, which win over `defaults`.
/// Exits after `--help`, and with status 2 after a wrong use.
Arguments parse_arguments(int argc, char** argv, const stepkeep::Settings& defaults);
