// The command line: its grammar, its help, and what becomes of results and errors.

#include "cli/cli.hpp"

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cerrno>
#include <cstdio>

#include "base/fail.hpp"
#include "cli/commands.hpp"
#include "cli/completion.hpp"
#include "format/json.hpp"
#include "stepkeep/error.hpp"

namespace stepkeep::cli {
namespace {

constexpr int exit_fine = 0;
constexpr int exit_failure = 1;
constexpr int exit_wrong_use = 2;

/// Ends the help with examples. As a footer, CLI11 would reflow them.
class HelpFormatter final : public CLI::Formatter {
 public:
  explicit HelpFormatter(std::string examples) : examples_(std::move(examples)) {}

  std::string make_help(const CLI::App* app, std::string name,
                        CLI::AppFormatMode mode) const override {
    return cat(trim(Formatter::make_help(app, std::move(name), mode)), "\n\nExamples:", examples_,
               '\n');
  }

 private:
  std::string examples_;
};

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "stepkeep " STEPKEEP_VERSION);
    app_.require_subcommand(0, 1);
    app_.formatter(std::make_shared<HelpFormatter>(R"(
  stepkeep ls runs/lm
  stepkeep verify runs/lm
  stepkeep prune --help

Exit status: 0 if all is fine, 1 for damage, a difference or a failure, 2 for wrong use.)"));
    add_readers();
    add_writers();
    add_rehearse();
    app_.add_subcommand("migrate", "Convert the checkpoints of another tool; needs Python");
    add_completion();
  }

  int run(int argc, const char* const* argv) {
    if (argc > 1 && std::string_view(argv[1]) == "migrate") return migrate({argv + 2, argv + argc});
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      const auto given = app_.get_subcommands();
      const auto command = given.empty() ? "" : given.front()->get_name() + ' ';
      std::fputs(cat(printable(error.what()), "\nSee `stepkeep ", command, "--help`.\n").c_str(),
                 stderr);
      return exit_wrong_use;
    }
    if (!shell_.empty()) {
      print(shell_ == "bash" ? bash_completion(app_) : zsh_completion(app_));
      return exit_fine;
    }
    if (chosen_ != nullptr) return run_chosen();
    std::fputs(app_.help().c_str(), stderr);
    return exit_wrong_use;
  }

  static void complain(std::string_view message) {
    std::fputs(cat("stepkeep: ", printable(message), '\n').c_str(), stderr);
  }

 private:
  using Command = Report (*)(const Arguments&);

  /// Only Python can read the other tools' files. Returns only if it cannot be started.
  /// A wheel's launcher starts its own Python and never gets here. -P keeps the working folder's
  /// modules from being imported.
  static int migrate(std::vector<const char*> words) {
    words.insert(words.begin(), {"python3", "-P", "-m", "stepkeep.migrate"});
    words.push_back(nullptr);
    ::execvp(words[0], const_cast<char* const*>(words.data()));  // NOLINT(*-const-cast)
    complain("migrate needs python3 on the PATH, with the packages stepkeep and torch");
    return exit_wrong_use;
  }

  void add_readers() {
    add_run(add(ls, "ls", "List a run's checkpoints, or a folder's runs", R"(
  stepkeep ls runs/lm                    its checkpoints, and what saving has cost
  stepkeep ls runs                       a line for each run
  stepkeep ls runs/lm --json
  stepkeep ls s3://bucket/runs/lm)"));

    add_checkpoint(add(show, "show", "Show a checkpoint's contract, items and tensors", R"(
  stepkeep show runs/lm                  the latest
  stepkeep show runs/lm best
  stepkeep show runs/lm/step-00001000)"));

    add_checkpoint(add(verify, "verify", "Check every byte of a checkpoint or a run", R"(
  stepkeep verify runs/lm                all that are not set aside
  stepkeep verify runs/lm latest
  stepkeep verify runs/lm/step-00001000
  stepkeep verify s3://bucket/runs/lm)"));

    auto& differ = add(diff, "diff", "Compare two checkpoints or safetensors files", R"(
  stepkeep diff runs/a runs/b            the latest of each
  stepkeep diff runs/lm model.safetensors
  stepkeep diff 500 latest --in runs/lm)");
    for (const auto& [name, side] :
         {std::pair("LEFT", &arguments_.left), std::pair("RIGHT", &arguments_.right)}) {
      differ.add_option(name, *side, "A checkpoint, a run or a file")->required()->type_name("");
    }
    differ
        .add_option("--in", arguments_.path, "Find both in this run, by step, tag, latest or best")
        ->type_name("DIR");
    differ.add_option("--item", arguments_.item, "Compare only this item")->type_name("NAME");
  }

  void add_writers() {
    auto& pruner = add(prune, "prune", "Delete the checkpoints that no rule keeps", R"(
  stepkeep prune runs/lm --dry-run       by the rules that the run recorded
  stepkeep prune runs/lm --keep-last 2 --keep-every-steps 1e4
  stepkeep prune runs/lm --keep-full-last 2
  stepkeep prune runs/lm --set-aside     only those that are set aside

Each flag overrides one recorded rule; the value `none` turns it off.)");
    add_run(pruner);
    add_setting(pruner, "--keep-last", "keep_last", "N", "Keep the newest N");
    add_setting(pruner, "--keep-best", "keep_best", "N", "Keep the best N");
    add_setting(pruner, "--keep-every-steps", "keep_every_steps", "N", "Keep the multiples of N");
    add_setting(pruner, "--keep-every-seconds", "keep_every_seconds", "TIME",
                "Keep the first of each such span");
    add_setting(pruner, "--keep-full-last", "keep_full_last", "N",
                "Those before the newest N keep only their weights");
    add_setting(pruner, "--best-metric", "best_metric", "NAME", "The metric to rank by");
    add_setting(pruner, "--best-mode", "best_mode", "min|max", "Which end is the best");
    pruner.add_option("--mirror", arguments_.destination, "The run's mirror, to shed safely")
        ->type_name("ADDRESS");
    pruner.add_flag("--set-aside", arguments_.set_aside, "Delete those that are set aside");
    pruner.add_flag("--dry-run", arguments_.dry_run, "Say what would go, and change nothing");

    auto& roller = add(rollback, "rollback", "Go back to a checkpoint; set newer ones aside", R"(
  stepkeep rollback runs/lm --to 1000
  stepkeep rollback runs/lm --to best --dry-run
  stepkeep rollback runs/lm --undo       bring back what the last rollback set aside)");
    add_run(roller);
    auto* target = roller.add_option("--to", arguments_.which, which_help)->type_name("WHICH");
    roller.add_flag("--undo", arguments_.undo, "Undo the last rollback")->excludes(target);
    roller.add_flag("--dry-run", arguments_.dry_run, "Say what would happen, and change nothing");

    auto& copier = add(copy, "copy", "Copy a run between folders and buckets, verified", R"(
  stepkeep copy runs/lm s3://bucket/runs/lm
  stepkeep copy s3://bucket/runs/lm runs/lm best latest

Run it again to go on after an interruption, or to add what is new.)");
    copier.add_option("FROM", arguments_.path, "A run, which may be live")
        ->required()
        ->type_name("");
    copier.add_option("TO", arguments_.destination, "A new place, or an earlier copy")
        ->required()
        ->type_name("");
    copier.add_option("WHICH", arguments_.several, which_help)->type_name("");

    auto& exporter = add(export_copy, "export", "Copy a checkpoint's weights by themselves", R"(
  stepkeep export runs/lm                the latest, into runs/lm/exports/
  stepkeep export runs/lm best --dtype bf16 --to release
  stepkeep export runs/lm --module model.encoder)");
    add_checkpoint(exporter);
    add_export_options(exporter);

    auto& averager = add(average, "average", "Export the mean of several checkpoints' weights", R"(
  stepkeep average runs/lm --last 3 --to averaged
  stepkeep average runs/lm 8000 9000 latest --to averaged
  stepkeep average runs/lm best latest --dtype bf16 --to release)");
    add_run(averager);
    auto* named = averager.add_option("WHICH", arguments_.several, which_help)->type_name("");
    averager.add_option("--last", arguments_.last, "Take the newest N healthy checkpoints")
        ->type_name("N")
        ->check(CLI::Range(1, 1'000'000).description(""))
        ->excludes(named);
    add_export_options(averager)->required();
  }

  void add_rehearse() {
    auto& app = add(rehearse, "rehearse", "Check that a training program resumes exactly", R"(
  stepkeep rehearse -- python train.py
  stepkeep rehearse --at 5,32 --steps 40 -- torchrun --nproc-per-node 2 train.py

It trains in a scratch folder, resumes in a new process, and compares bit for bit.
Exit status: 0 if exact, 1 if not, 2 if nothing could be compared.)");
    add_setting(app, "--at", "at", "N,...", "The steps to resume from; by default 1, 3 and 6");
    add_setting(app, "--steps", "steps", "M", "The step to stop at; by default 4 past the last N");
    app.add_option("--keep", arguments_.destination,
                   "Keep the checkpoints and output in this new folder")
        ->type_name("DIR");
    app.add_option("CMD", arguments_.several, "The program and its arguments, after --")
        ->required()
        ->type_name("");
  }

  void add_completion() {
    auto& app = *app_.add_subcommand("completion", "Print a script that completes this command");
    app.formatter(std::make_shared<HelpFormatter>(R"sh(
  eval "$(stepkeep completion bash)"     in ~/.bashrc
  eval "$(stepkeep completion zsh)"      in ~/.zshrc, after compinit)sh"));
    app.add_option("SHELL", shell_, "bash or zsh")
        ->required()
        ->type_name("bash|zsh")
        ->check(CLI::IsMember({"bash", "zsh"}).description(""));
  }

  /// Returns the option `--to`.
  CLI::Option* add_export_options(CLI::App& app) {
    add_setting(app, "--dtype", "export", "bf16|f16", "Convert floating-point tensors");
    app.add_option("--module", arguments_.module, "One item, or a sub-module of it")
        ->type_name("NAME");
    return app.add_option("--to", arguments_.destination, "The folder to create")->type_name("DIR");
  }

  CLI::App& add(Command command, const char* name, const char* summary, const char* examples) {
    auto& app = *app_.add_subcommand(name, summary);
    app.formatter(std::make_shared<HelpFormatter>(examples));
    app.add_flag("--json", arguments_.json, "Print the result as JSON");
    app.callback([this, command] { chosen_ = command; });
    return app;
  }

  void add_run(CLI::App& app) {
    app.add_option("DIR", arguments_.path, "A run folder, or s3://bucket/prefix")
        ->required()
        ->type_name("");
  }

  void add_checkpoint(CLI::App& app) {
    app.add_option("PATH", arguments_.path, "A run folder, a checkpoint or a pointer file")
        ->required()
        ->type_name("");
    app.add_option("WHICH", arguments_.which, which_help)->type_name("");
  }

  void add_setting(CLI::App& app, const char* flag, const char* key, const char* type,
                   const char* help) {
    const auto take = [this, key](const std::string& value) { arguments_.settings[key] = value; };
    app.add_option_function<std::string>(flag, take, help)->type_name(type);
  }

  [[nodiscard]] int run_chosen() const try {
    const auto report = chosen_(arguments_);
    print(arguments_.json ? dump_json_file(report.json) : report.page.text());
    return report.fine ? exit_fine : exit_failure;
  } catch (const Error& error) {
    const auto code = error.code();
    complain(error.what());
    if (arguments_.json) {
      print(dump_json_file({{"error", to_string(code)}, {"message", error.what()}}));
    }
    const bool wrong_use = code == ErrorCode::invalid_use || code == ErrorCode::invalid_setting ||
                           code == ErrorCode::not_found;
    return wrong_use ? exit_wrong_use : exit_failure;
  }

  static void print(const std::string& text) {
    if (std::fputs(text.c_str(), stdout) == EOF || std::fflush(stdout) == EOF) {
      throw std::system_error(errno, std::generic_category(), "cannot write the result");
    }
  }

  static constexpr const char* which_help = "latest, best, a step, a tag or a folder name";

  CLI::App app_{"Looks after the checkpoints of training runs.", "stepkeep"};
  Arguments arguments_;
  std::string shell_;
  Command chosen_ = nullptr;
};

}  // namespace
}  // namespace stepkeep::cli

int stepkeep::run_cli(int argc, const char* const* argv) try {
  return cli::CommandLine().run(argc, argv);
} catch (const std::bad_alloc&) {
  cli::CommandLine::complain(out_of_memory("run this command").what());
  return cli::exit_failure;
} catch (const std::exception& error) {
  cli::CommandLine::complain(error.what());
  return cli::exit_failure;
}
