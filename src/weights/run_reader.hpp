#pragma once

#include "store/run_view.hpp"

namespace stepkeep {

/// A typed path or address, for reading. The public Reader and the command are its fronts.
class RunReader {
 public:
  explicit RunReader(const std::string& typed) : tier_(open_tier(typed)) {}

  Interrupt interrupt;

  Tier& tier() { return *tier_; }
  [[nodiscard]] const Path& path() const { return tier_->address(); }
  [[nodiscard]] Disk disk() const { return tier_->files(); }
  [[nodiscard]] bool is_remote() const { return disk().traits(path()).reads_by_request; }
  /// Runs `work` so that `by` can end its wait for a server. A folder has no wait to end.
  void interruptibly(const Interrupt& by, const std::function<void()>& work) {
    is_remote() ? tier_->interruptibly(by, work) : work();
  }
  /// What is there now.
  RunView view() {
    interruptibly(interrupt, [&] { tier_->refresh(); });
    return RunView::read(*tier_);
  }

 private:
  std::unique_ptr<Tier> tier_;
};

/// Throws Error{not_found}, listing the items that there are, unless the checkpoint has `item`.
inline void require_item(const Entry& entry, const std::string& item) {
  if (entry.manifest.items.contains(item)) return;
  fail(ErrorCode::not_found, entry.path, " has no item ", quote(item), "; it holds ",
       join(describe(entry).items));
}

}  // namespace stepkeep
