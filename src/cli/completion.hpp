#pragma once

// Scripts for the shells, made from the command line's own definition. What a value completes to
// goes by the name that the help gives it: "a|b" lists the choices, and DIR is a folder.

#include <string>

namespace CLI {  // NOLINT(readability-identifier-naming): CLI11's.
class App;
}  // namespace CLI

namespace stepkeep::cli {

std::string bash_completion(const CLI::App& app);
/// It can be evaluated, or be put on `fpath` as `_stepkeep`.
std::string zsh_completion(const CLI::App& app);

}  // namespace stepkeep::cli
