#include "cli/completion.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "base/text.hpp"

namespace stepkeep::cli {
namespace {

/// A flag or a positional argument.
struct Parameter {
  enum class Takes : std::uint8_t { nothing, text, words, folder, path, command };

  std::string flag;  ///< Empty for a positional one.
  std::string help;
  std::string value_name;
  Takes takes = Takes::nothing;
  std::string words{};  ///< With spaces between them.
  bool repeats = false;
};
using Takes = Parameter::Takes;

Parameter describe(const CLI::Option& option) {
  const auto type = option.get_type_name();
  Parameter parameter{.flag = option.get_positional() ? "" : "--" + option.get_lnames().front(),
                      .help = option.get_description(),
                      .value_name = type.empty() ? option.get_name() : type,
                      .repeats = option.get_items_expected_max() > 1};
  if (option.get_items_expected_max() == 0) return parameter;
  const auto& name = parameter.value_name;
  if (name == "WHICH" || name.find('|') != std::string::npos) {
    parameter.takes = Takes::words;
    parameter.words = name == "WHICH" ? "latest best" : name;
    std::ranges::replace(parameter.words, '|', ' ');
  } else if (name == "DIR") {
    parameter.takes = Takes::folder;
  } else if (name == "CMD") {
    parameter.takes = Takes::command;
  } else {
    parameter.takes = option.get_positional() ? Takes::path : Takes::text;
  }
  return parameter;
}

std::vector<Parameter> parameters_of(const CLI::App& app) {
  std::vector<Parameter> parameters;
  for (const auto* option : app.get_options()) parameters.push_back(describe(*option));
  return parameters;
}

std::vector<const CLI::App*> commands_of(const CLI::App& app) {
  return app.get_subcommands([](const CLI::App*) { return true; });
}

/// Puts `escape` before each of the `special` characters.
std::string escaped(std::string_view text, std::string_view special, std::string_view escape) {
  std::string result;
  for (const char letter : text)
    result += cat(special.find(letter) != std::string_view::npos ? escape : "", letter);
  return result;
}

/// As one word of either shell.
std::string shell_word(std::string_view text) {
  return cat('\'', escaped(text, "'", "'\\'"), '\'');
}

// bash

/// The arguments of the script's `_stepkeep_offer`.
std::string bash_offer(const Parameter& parameter) {
  switch (parameter.takes) {
    case Takes::words:
      return cat("words ", parameter.words);
    case Takes::folder:
      return "dirnames";
    case Takes::path:
    case Takes::command:
      return "default";
    default:
      return "nothing";
  }
}

std::string bash_case(const CLI::App& command) {
  std::string flags;
  std::string values;
  std::string positions;
  std::string rest = "nothing";
  for (const auto& parameter : parameters_of(command)) {
    const auto offer = shell_word(bash_offer(parameter));
    if (!parameter.flag.empty()) {
      flags += ' ' + parameter.flag;
      if (parameter.takes != Takes::nothing) values += cat(" [", parameter.flag, "]=", offer);
    } else if (parameter.repeats) {
      rest = offer;
    } else {
      positions += ' ' + offer;
    }
  }
  if (positions.empty() && rest == "nothing") rest = "default";  // Another program parses them.
  return cat("    ", command.get_name(), ")\n      flags='", trim(flags), "' values=(",
             trim(values), ")\n      positions=(", trim(positions), ") rest=", rest, " ;;\n");
}

constexpr const char* bash_start =
    R"sh(# Completion of stepkeep for bash, from `stepkeep completion bash`.

_stepkeep_offer() {
  case $1 in
    words) mapfile -t COMPREPLY < <(compgen -W "${*:2}" -- "$word") ;;
    dirnames | default) compopt -o "$1" ;;
  esac
}

_stepkeep() {
  local IFS=$' \t\n' word=$2 flags rest each flag='' position=0
  local -a positions
  local -A values
  COMPREPLY=()
)sh";

constexpr const char* bash_end = R"sh(    *) return ;;
  esac
  # bash cuts --flag=value and s3://address into three words each.
  for each in "${COMP_WORDS[@]:2:COMP_CWORD-2}"; do
    case $each in
      --) compopt -o default; return ;;
      =) ;;
      :) ((position--)) ;;
      -*) flag=${values[$each]+$each} ;;
      *) [[ $flag ]] || ((position++)); flag='' ;;
    esac
  done
  if [[ $flag ]]; then
    _stepkeep_offer ${values[$flag]}
  elif [[ $word == -* ]]; then
    _stepkeep_offer words $flags
  elif ((position >= 0)); then
    _stepkeep_offer ${positions[position]-$rest}
  fi
}

complete -F _stepkeep stepkeep
)sh";

// zsh

std::string zsh_action(const Parameter& parameter) {
  switch (parameter.takes) {
    case Takes::words:
      return cat('(', parameter.words, ')');
    case Takes::folder:
      return "_files -/";
    case Takes::path:
      return "_files";
    default:
      return " ";
  }
}

/// What `_arguments` needs to know of it.
std::string zsh_spec(const Parameter& parameter) {
  if (parameter.takes == Takes::command) return "*:::command:_normal";
  const bool has_value = parameter.takes != Takes::nothing;
  const auto value = has_value ? cat(':', parameter.value_name, ':', zsh_action(parameter)) : "";
  if (parameter.flag.empty()) return cat(parameter.repeats ? "*" : "", value);
  return cat(parameter.flag, has_value ? "=[" : "[", escaped(parameter.help, "[]\\", "\\"), ']',
             value);
}

std::string zsh_specs(const CLI::App& app) {
  std::string specs;
  for (const auto& parameter : parameters_of(app))
    specs += cat(" \\\n      ", shell_word(zsh_spec(parameter)));
  return specs;
}

constexpr const char* zsh_end = R"sh(  esac
}

if [[ $funcstack[1] == _stepkeep ]]; then
  _stepkeep "$@"
else
  compdef _stepkeep stepkeep
fi
)sh";

}  // namespace

std::string bash_completion(const CLI::App& app) {
  std::string first_words;
  std::string cases;
  for (const auto* command : commands_of(app)) {
    first_words += ' ' + command->get_name();
    cases += bash_case(*command);
  }
  for (const auto& parameter : parameters_of(app)) first_words += ' ' + parameter.flag;
  return cat(bash_start, "  if ((COMP_CWORD == 1)); then\n    _stepkeep_offer words", first_words,
             "\n    return\n  fi\n  case ${COMP_WORDS[1]} in\n", cases, bash_end);
}

std::string zsh_completion(const CLI::App& app) {
  std::string commands;
  std::string cases;
  for (const auto* command : commands_of(app)) {
    const auto& name = command->get_name();
    commands += cat("    ", shell_word(cat(name, ':', command->get_description())), '\n');
    const auto parameters = parameters_of(*command);
    const bool is_parsed_elsewhere = std::ranges::count(parameters, "", &Parameter::flag) == 0;
    cases += cat("    ", name, ") _arguments -S", zsh_specs(*command),
                 is_parsed_elsewhere ? " '*:argument:_files'" : "", " ;;\n");
  }
  return cat(
      "#compdef stepkeep\n# Completion of stepkeep for zsh, from `stepkeep completion zsh`.\n\n",
      "_stepkeep() {\n  local -a subcommands=(\n", commands, "  )\n",
      "  if ((CURRENT == 2)); then\n    _arguments", zsh_specs(app),
      " \\\n      ':command:{_describe command subcommands}'\n    return\n  fi\n",
      "  shift words\n  ((CURRENT--))\n  case $words[1] in\n", cases, zsh_end);
}

}  // namespace stepkeep::cli
