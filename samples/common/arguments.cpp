#include "arguments.hpp"

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <limits>

namespace {

CLI::Option* add(CLI::App& app, const Flag& flag, std::filesystem::path& path) {
  return app.add_option(flag.name, path, flag.help)->type_name("FILE")->required();
}

template <class Number>
CLI::Option* add(CLI::App& app, const Flag& flag, Number& number) {
  const auto least = std::is_integral_v<Number> ? Number{1} : std::numeric_limits<Number>::min();
  return app.add_option(flag.name, number, flag.help)
      ->type_name("N")
      ->capture_default_str()
      ->check(CLI::Range(least, std::numeric_limits<Number>::max(), "POSITIVE"));
}

}  // namespace

Arguments parse_arguments(int argc, char** argv, const std::string& purpose,
                          const std::vector<Flag>& flags, const stepkeep::Settings& defaults) {
  std::string dir;
  std::string config;
  stepkeep::Step steps = 0;
  std::vector<std::string> assignments;

  CLI::App app(purpose + " Run it again to resume.");
  for (const auto& flag : flags) {
    std::visit([&](auto* target) { add(app, flag, *target); }, flag.target);
  }
  app.add_option("--dir", dir, "The run folder")->type_name("DIR")->required();
  add(app, {"--steps", "The step to train up to", &steps}, steps)->default_str("")->required();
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
  return {.steps = steps, .settings = settings};
}
