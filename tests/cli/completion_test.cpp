// Types into real interactive shells, and presses Tab.

#include "cli/command.hpp"

namespace stepkeep::test {
namespace {

/// For zsh, which can run a shell on a terminal. It types the file `keys` into the shell "$1".
constexpr const char* typist = R"sh(
cd $0:h
zmodload zsh/zpty
export TERM=vt100 HISTFILE=/dev/null INPUTRC=/dev/null PS1='ready> '
zpty shell $1
zpty -r shell screen '*ready> *'
zpty -w -n shell "$(<keys)"$'\n'
zpty -r shell >/dev/null
)sh";

class Completion : public Command, public ::testing::WithParamInterface<std::string> {
 protected:
  /// What each of the `lines` has become after a Tab, without the command's name.
  Words completed(const Words& lines) {
    const bool is_zsh = GetParam() == "zsh";
    write_file(root / "script", stepkeep({"completion", GetParam()}).out);
    std::string keys = is_zsh ? "autoload -U compinit; compinit -u -D\n" : "";
    keys += "source ./script; stepkeep() { echo \"$*\" >>words; }\n";
    for (const auto& line : lines) keys += "stepkeep " + line + "\t\n";
    write_file(root / "keys", keys + "exit");
    write_file(root / "typist", typist);
    launcher = {"timeout", "120",           "zsh",
                "-f",      root / "typist", is_zsh ? "zsh -f -i" : "bash --norc -i"};
    const auto outcome = stepkeep({});
    EXPECT_EQ(outcome.status, 0) << outcome.err;

    Words results;
    std::istringstream words(read_file(root / "words"));
    for (std::string line; std::getline(words, line);)
      results.push_back(line.ends_with('/') ? line.substr(0, line.size() - 1) : line);
    return results;
  }
};

TEST_P(Completion, KnowsCommandsFlagsValuesAndPaths) {
  fs::create_directory(root / "my runs");
  write_file(root / "my notes", "");
  write_file(root / "weights.safetensors", "");
  const std::vector<std::pair<std::string, std::string>> cases{
      {"rollb", "rollback"},
      {"--vers", "--version"},
      {"completion z", "completion zsh"},
      {"rollback run --un", "rollback run --undo"},
      {"ls run --un", "ls run --un"},
      {"rollback run --to la", "rollback run --to latest"},
      {"export run --dtype b", "export run --dtype bf16"},
      {"prune run --best-mode=ma", "prune run --best-mode=max"},
      {"prune run --keep-last wei", "prune run --keep-last wei"},
      {"ls my", "ls my runs"},
      {"diff run wei", "diff run weights.safetensors"},
      {"export --dtype f16 run be", "export --dtype f16 run best"},
      {"show s3://bucket/run be", "show s3://bucket/run best"},
      {"average run best la", "average run best latest"},
      {"rehearse -- cat wei", "rehearse -- cat weights.safetensors"}};
  Words typed;
  Words expected;
  for (const auto& [before, after] : cases) {
    typed.push_back(before);
    expected.push_back(after);
  }
  EXPECT_THAT(completed(typed), ::testing::ElementsAreArray(expected));
}

INSTANTIATE_TEST_SUITE_P(, Completion, ::testing::Values("bash", "zsh"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace stepkeep::test
