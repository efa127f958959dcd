#pragma once

// Weights-only copies, for the Checkpointer and for the command.

#include <string>
#include <vector>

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
  std::vector<CapturedItem> items;  ///< Only their tensors are used.
  std::string module;               ///< As in ExportOptions.
  ExportType dtype = ExportType::none;
  Manifest manifest;   ///< Of the state exported. `folder` is its checkpoint's name.
  Path destination{};  ///< Empty means a name of its own under `dir`/exports.
};

/// The verified items that `module` means, with slices joined. The others may be damaged.
std::vector<CapturedItem> read_weight_items(Disk disk, const Entry& entry,
                                            const std::string& module, const Listener& report);

/// Publishes the weights, unless an equal export is there already, and returns the folder. It needs
/// no lock, and never overwrites.
Path export_weights(ExportJob job, Settings settings, const Environment& environment,
                    const Listener& report);

}  // namespace stepkeep
