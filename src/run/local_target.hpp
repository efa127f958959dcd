#pragma once

#include "run/local_tier.hpp"
#include "run/save_target.hpp"

namespace stepkeep {

/// A save into the nodes' `local_dir`. Each rank writes to its own node, and the manifest counts as
/// one of the main rank's files.
class LocalTarget final : public SaveTarget {
 public:
  /// The main rank's `series` counts.
  LocalTarget(RunContext& run, const LocalTier& tier, LocalSeries series, std::stop_token stop)
      : run_(run), tier_(tier), series_(std::move(series)), stop_(std::move(stop)) {}

  [[nodiscard]] Round round(std::string name) const override {
    return {std::move(name), {}, Channel::local, stop_};
  }
  [[nodiscard]] Event::Kind success() const override { return Event::Kind::saved_locally; }
  [[nodiscard]] Path root() const override { return tier_.folder().path(); }
  [[nodiscard]] bool is_shared_folder() const override { return false; }
  void enter(const Path& staged) override {
    tier_.folder().create();
    run_.disk.ensure_folder(staged);
  }
  void leave(const Path& staged) override { run_.disk.sync_folder(staged); }

  Place stage(const Manifest& manifest) override;
  /// Throws Error{unhealthy}, so that a good save stays.
  Manifest publish(std::vector<Contribution> written, SliceIndexes& indexes) override;
  void ask_again() override {}
  void abandon() noexcept override {}

  /// After `publish`, on every rank: returns once the neighbours have their copies.
  void copy_to_neighbours(const Path& folder);

 private:
  RunContext& run_;
  const LocalTier& tier_;
  LocalSeries series_;
  std::stop_token stop_;
  // On the main rank.
  Entry entry_;
  std::vector<FileNames> written_;  ///< By rank.
};

}  // namespace stepkeep
