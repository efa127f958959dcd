#pragma once

// Weights-only copies, for the Checkpointer and for the command.

#include <map>
#include <string>
#include <vector>

#include "base/interrupt.hpp"
#include "format/layout.hpp"
#include "io/environment.hpp"
#include "policy/history.hpp"
#include "save/checkpoint_writer.hpp"
#include "stepkeep/event.hpp"
#include "weights/model_files.hpp"

namespace stepkeep {

/// An item, or a sub-module inside it: "model.encoder" is the item "model" and the prefix
/// "encoder.".
struct ModulePath {
  explicit ModulePath(const std::string& module);

  std::string item;
  std::string prefix;
};

struct ExportJob {
  /// Only their tensors and `non_finite_at_start` are used. An adapter in a folder of its own has
  /// that folder in its name.
  std::vector<CapturedItem> items{};
  ModelDescription model{};
  Path model_folder{};   ///< Where the model's files are.
  std::string module{};  ///< As in ExportOptions.
  ExportType dtype = ExportType::none;
  Manifest manifest{};  ///< Describes the exported state. `folder` is its checkpoint's name.
  Path destination{};   ///< Empty means a name of its own under `dir`/exports.
  /// Hears that a stage such as "writing" begins. What it returns, if anything, hears how that
  /// goes.
  std::function<Progress(const std::string& stage, std::uint64_t bytes)> begin_stage =
      [](const std::string&, std::uint64_t) { return Progress(); };
};

/// Writes the planned files into `folder` while the caller waits, in little memory.
Contribution write_at_once(CheckpointPlan plan, Settings settings, Disk disk, const Path& folder);

/// Publishes the weights, unless an equal export is there already, and returns the folder. It needs
/// no lock, and never overwrites. Throws Error{unhealthy} for weights that have diverged.
Path export_weights(ExportJob job, Settings settings, const Environment& environment,
                    const Listener& report);

}  // namespace stepkeep
