#pragma once

// Weights-only copies, for the Checkpointer and for the command.

#include <map>
#include <string>
#include <vector>

#include "base/interrupt.hpp"
#include "format/layout.hpp"
#include "io/environment.hpp"
#include "policy/history.hpp"
#include "stepkeep/event.hpp"

namespace stepkeep {

/// An item, or a sub-module inside it: "model.encoder" is the item "model" and the prefix
/// "encoder.".
struct ModulePath {
  explicit ModulePath(const std::string& module);

  std::string item;
  std::string prefix;
};

struct ExportJob {
  std::vector<CapturedItem> items{};    ///< Only their tensors are used.
  std::map<std::string, Path> files{};  ///< To be copied, by their names in the export.
  std::string module{};                 ///< As in ExportOptions.
  ExportType dtype = ExportType::none;
  Manifest manifest{};  ///< Of the state exported. `folder` is its checkpoint's name.
  Path destination{};   ///< Empty means a name of its own under `dir`/exports.
  /// Hears that a stage such as "writing" begins. What it returns, if anything, hears how that
  /// goes.
  std::function<Progress(const std::string& stage, std::uint64_t bytes)> begin_stage =
      [](const std::string&, std::uint64_t) { return Progress(); };
};

/// Sets the job's items to the verified ones that its `module` means, with slices joined, and its
/// files to the model's config and tokenizer. The rest of `entry` may be damaged.
void read_for_export(ExportJob& job, Disk disk, const Entry& entry, const Listener& report);

/// The same files for a job that has its items, from a `folder` that the run's writers have filled.
void add_model_files(ExportJob& job, Disk disk, const Path& folder);

/// Publishes the weights, unless an equal export is there already, and returns the folder. It needs
/// no lock, and never overwrites.
Path export_weights(ExportJob job, Settings settings, const Environment& environment,
                    const Listener& report);

}  // namespace stepkeep
