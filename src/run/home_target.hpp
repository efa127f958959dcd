#pragma once

#include "run/save_target.hpp"
#include "store/history_writer.hpp"

namespace stepkeep {

/// A save into `dir`.
class HomeTarget final : public SaveTarget {
 public:
  HomeTarget(RunContext& run, Repository& repository, HistoryWriter& history)
      : run_(run), repository_(repository), history_(history) {}

  [[nodiscard]] Round round(std::string name) const override {
    return {std::move(name), {}, Channel::background};
  }
  [[nodiscard]] Event::Kind success() const override { return Event::Kind::committed; }
  [[nodiscard]] Path root() const override { return run_.settings.dir; }
  [[nodiscard]] bool is_shared_folder() const override { return Disk::is_open_to_writers(root()); }
  void enter(const Path& staged) override;
  void leave(const Path& staged) override;

  Place stage(const Manifest& manifest) override;
  Manifest publish(std::vector<Contribution> written, SliceIndexes& indexes) override;
  void ask_again() override { run_.save_requested = true; }
  void abandon() noexcept override;
  /// After `publish`: deletes what the checkpoint has replaced, and what retention drops.
  void clean_up();

 private:
  RunContext& run_;
  Repository& repository_;
  HistoryWriter& history_;
  std::unique_ptr<HistoryWriter::StagedSave> staged_;  ///< On the main rank.
  bool is_published_ = false;  ///< It stays so, even if the other ranks cannot be told.
};

}  // namespace stepkeep
