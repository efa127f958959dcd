#include "arguments.hpp"

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <limits>
#include <string>
#include <vector>

Arguments parse_arguments(int argc, char** argv, const stepkeep::Settings& defaults) {
  std::string data;
  std::string dir;
  std::string config;
  stepkeep::Step steps = 0;
  std::vector<std::string> assignments;

  CLI::App app("Trains a small language model on the bytes of a file. Run it again to resume.");
  app.add_option("--data", data, "Any text file")->type_name("FILE")->required();
  app.add_option("--dir", dir, "The run folder")->type_name("DIR")->required();
  app.add_option("--steps", steps, "The step to train up to")
      ->type_name("N")
      ->required()
      ->check(
          CLI::Range(stepkeep::Step{1}, std::numeric_limits<stepkeep::Step>::max(), "POSITIVE"));
  app.add_option("--config", config, "A JSON file of checkpoint settings")->type_name("FILE");
  app.add_option("--set", assignments, "One checkpoint setting")->type_name("KEY=VALUE");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    std::exit(app.exit(error) == 0 ? 0 : 2);
  }

  auto settings = defaults;
  if (!config.empty()) settings.read(config);
  settings.dir = dir;
  for (const auto& assignment : assignments) settings.set(assignment);
  return {.data = data, .steps = steps, .settings = settings};
}
