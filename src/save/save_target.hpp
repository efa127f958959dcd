#pragma once

#include "policy/sharing.hpp"
#include "ranks/coordinator.hpp"
#include "store/checkpoint/complete.hpp"

namespace stepkeep {

/// Where one save goes: the run's home, or the nodes' own folders.
class SaveTarget {
 public:
  /// What the main rank has made ready. The names are in `root`.
  struct Place {
    std::string staged{};       ///< The folder to write into.
    std::string destination{};  ///< The checkpoint's folder, once it is published.
    bool is_skipped = false;    ///< It is not to be made, as with `on_existing=skip`.
    bool is_saved = false;      ///< What has the name is a complete checkpoint of this step.
  };

  virtual ~SaveTarget() = default;

  /// One of the save's rounds in the background.
  [[nodiscard]] virtual Round round(std::string name) const = 0;
  [[nodiscard]] virtual Path root() const = 0;
  /// Whether all ranks' writers can write into one staged folder.
  [[nodiscard]] virtual bool is_shared_folder() const = 0;
  /// On every rank, before it writes into the staged folder.
  virtual void enter(const Path& staged) = 0;
  /// On every rank, once it has written its files there.
  virtual void leave(const Path& staged) = 0;

  // On the main rank.

  virtual Place stage(const Manifest& manifest) = 0;
  /// After `stage`.
  virtual Originals originals() { return {}; }
  virtual Manifest publish(std::vector<Contribution> written, SliceIndexes& indexes) = 0;
};

}  // namespace stepkeep
