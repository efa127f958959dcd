#include "ranks/move_files.hpp"

#include <future>

#include "store/copy_files.hpp"

namespace stepkeep {
namespace {

/// One direction of a rank's transfers, which it makes one after the other.
class Mover {
 public:
  Mover(Transport& transport, Disk disk, const Path& folder)
      : transport_(transport), disk_(disk), folder_(folder) {}

  Copy sending(const Transfer& transfer) {
    const auto read = [this, path = folder_ / transfer.name](auto offset, auto part) {
      on_disk([&] {
        if (offset == 0) input_ = disk_.open(path);
        input_.value().read(offset, part);
      });
    };
    const auto write = [this, to = transfer.to](auto /*offset*/, auto part) {
      if (!part.empty()) transport_.send(to, part);
      return nullptr;
    };
    return {transfer.bytes, read, write};
  }

  Copy receiving(const Transfer& transfer) {
    const auto path = folder_ / transfer.name;
    const auto read = [this, from = transfer.from](auto /*offset*/, auto part) {
      if (!part.empty()) transport_.receive(from, part);
    };
    const auto write = [this, path, bytes = transfer.bytes](auto offset, auto part) {
      on_disk([&] {
        if (offset == 0) {
          disk_.ensure_folder(path.parent_path());
          disk_.remove(path);
          output_ = disk_.create(path, bytes);
        }
        output_.value().write(part);
        if (offset + part.size() < bytes) return;
        output_.value().finish();
        disk_.sync_folder(path.parent_path());
      });
      return nullptr;
    };
    return {transfer.bytes, read, write};
  }

  void require_success() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void on_disk(const std::function<void()>& work) {
    try {
      if (!failure_) work();
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  Transport& transport_;
  Disk disk_;
  const Path& folder_;
  std::optional<InputFile> input_;
  std::optional<OutputFile> output_;
  std::exception_ptr failure_;
};

}  // namespace

void move_files(Transport& transport, int rank, const std::vector<Transfer>& transfers, Disk disk,
                const Path& folder) {
  constexpr std::uint64_t part_bytes = 8 << 20;
  const auto move = [&](int Transfer::* own_end, Copy (Mover::*direction)(const Transfer&)) {
    Mover mover(transport, disk, folder);
    std::vector<Copy> copies;
    for (const auto& transfer : transfers) {
      if (transfer.*own_end == rank) copies.push_back((mover.*direction)(transfer));
    }
    run_copies(copies, 1, part_bytes);
    mover.require_success();
  };
  auto sending = std::async(std::launch::async, move, &Transfer::from, &Mover::sending);
  move(&Transfer::to, &Mover::receiving);
  sending.get();
}

}  // namespace stepkeep
