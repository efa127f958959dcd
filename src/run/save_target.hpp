#pragma once

#include "run/context.hpp"
#include "store/checkpoint/complete.hpp"

namespace stepkeep {

/// Where one save goes: the run's home, or the nodes' own folders.
class SaveTarget {
 public:
  /// What the main rank has made ready. The names are in `root`.
  struct Place {
    std::string staged{};       ///< The folder to write into.
    std::string destination{};  ///< The checkpoint's, once it is published.
    bool is_skipped = false;    ///< The name is taken, and `on_existing=skip`.
    bool is_saved = false;      ///< What has the name is a complete checkpoint of this step.
  };

  virtual ~SaveTarget() = default;

  /// One of its rounds in the background.
  [[nodiscard]] virtual Round round(std::string name) const = 0;
  /// That of the event which reports the save.
  [[nodiscard]] virtual Event::Kind success() const = 0;
  [[nodiscard]] virtual Path root() const = 0;
  /// Whether all ranks' writers can write into one staged folder.
  [[nodiscard]] virtual bool is_shared_folder() const = 0;
  /// On every rank, before it writes into the staged folder, and after.
  virtual void enter(const Path& staged) = 0;
  virtual void leave(const Path& staged) = 0;

  // On the main rank.

  virtual Place stage(const Manifest& manifest) = 0;
  virtual Manifest publish(std::vector<Contribution> written, SliceIndexes& indexes) = 0;
  /// The save has been put off, and is still wanted.
  virtual void ask_again() = 0;
  /// Removes what is staged and not published.
  virtual void abandon() noexcept = 0;
};

}  // namespace stepkeep
