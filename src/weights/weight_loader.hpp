#pragma once

#include "restore/restorer.hpp"
#include "weights/warm_start.hpp"

namespace stepkeep {

/// The stages of `load_weights` that change nothing. Every rank takes each, on the trainer's
/// thread, while no save is under way.
class WeightLoader {
 public:
  struct Checked {
    Load load;
    LoadReport report;
  };

  WeightLoader(const Settings& settings, Repository& repository, Coordinator& ranks,
               Reporter& reporter, Items& items, Chooser& chooser)
      : settings_(settings),
        repository_(repository),
        ranks_(ranks),
        reporter_(reporter),
        items_(items),
        chooser_(chooser) {}

  /// The verified weights of `item` in a file, a folder, or a checkpoint of this run.
  Weights read(const std::string& source, const std::string& item);
  /// See `RestoreRequest` for `has_starting_weights`.
  Checked check(Weights weights, const LoadOptions& options, bool has_starting_weights);

 private:
  const Settings& settings_;
  Repository& repository_;
  Coordinator& ranks_;
  Reporter& reporter_;
  Items& items_;
  Chooser& chooser_;
};

/// The saved item that `options` ask for.
inline const std::string& source_item(const LoadOptions& options) {
  return options.from_item.empty() ? options.item : options.from_item;
}

}  // namespace stepkeep
