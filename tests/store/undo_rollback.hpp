#pragma once

#include "store/history_writer.hpp"

namespace stepkeep::test {

/// `stepkeep rollback DIR --undo`, for disks and buckets that exist only in this process.
inline void undo_rollback(const Path& dir, const Environment& environment = {}) {
  const Settings settings{.dir = dir};
  const Interrupt interrupt;
  const Listener ignore = [](const Event&) {};
  Repository repository(settings, environment, ignore, interrupt);
  HistoryWriter(repository, settings, ignore).undo_rollback();
}

}  // namespace stepkeep::test
