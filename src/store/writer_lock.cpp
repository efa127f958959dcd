#include "store/writer_lock.hpp"

#include <unistd.h>

#include <array>

#include "fail.hpp"
#include "format/limits.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

std::string this_process() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return cat("process ", ::getpid(), " on host ", host.data());
}

}  // namespace

std::optional<OutputFile> lock_run_folder(Disk disk, const Path& dir, const Listener& report) {
  const auto path = dir / names::lock;
  try {
    auto lock = disk.lock(path);
    // The note is a courtesy. On a full disk, pruning must still get the lock.
    best_effort([&] {
      lock.write(this_process());
      lock.sync();  // NFS would keep it from other hosts.
    });
    return lock;
  } catch (const Error& error) {
    if (error.cause() == std::errc::operation_would_block) {
      std::string holder;
      best_effort([&] { holder = disk.read_text(path, limits::typed_bytes); });
      fail(ErrorCode::locked, dir, " is being written by ",
           holder.empty() ? "another process" : holder, "; stop that run, or use another dir");
    }
    if (!is_unsupported(error) && error.cause() != std::errc::no_lock_available) throw;
    report({.kind = Event::Kind::warning,
            .path = dir,
            .message = cat(error.what(), "; nothing keeps a second writer out")});
    return std::nullopt;
  }
}

}  // namespace stepkeep
