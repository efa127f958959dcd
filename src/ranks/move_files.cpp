#include "ranks/move_files.hpp"

#include <future>

#include "tensor/staging_buffer.hpp"

namespace stepkeep {
namespace {

constexpr std::uint64_t block_bytes = 8 << 20;

/// One direction of a rank's transfers.
class Mover {
 public:
  Mover(Transport& transport, Disk disk, const Path& folder)
      : transport_(transport), disk_(disk), folder_(folder) {}

  void send(const Transfer& transfer) {
    std::optional<InputFile> file;
    on_disk([&] { file = disk_.open(folder_ / transfer.name); });
    for_each_block(transfer, [&](std::uint64_t offset, std::span<std::byte> block) {
      on_disk([&] { file.value().read(offset, block); });
      transport_.send(transfer.to, block);
    });
  }

  void receive(const Transfer& transfer) {
    const auto path = folder_ / transfer.name;
    std::optional<OutputFile> file;
    on_disk([&] {
      disk_.ensure_folder(path.parent_path());
      disk_.remove(path);
      file = disk_.create(path, transfer.bytes);
    });
    for_each_block(transfer, [&](std::uint64_t, std::span<std::byte> block) {
      transport_.receive(transfer.from, block);
      on_disk([&] { file.value().write(block); });
    });
    on_disk([&] {
      file.value().finish();
      disk_.sync_folder(path.parent_path());
    });
  }

  void require_success() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void on_disk(const auto& work) {
    try {
      if (!failure_) work();
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  void for_each_block(const Transfer& transfer, const auto& visit) {
    for (std::uint64_t offset = 0; offset < transfer.bytes; offset += block_bytes)
      visit(offset, buffer_.reserve(std::min(block_bytes, transfer.bytes - offset)));
  }

  Transport& transport_;
  Disk disk_;
  const Path& folder_;
  StagingBuffer buffer_;
  std::exception_ptr failure_;
};

}  // namespace

void move_files(Transport& transport, int rank, const std::vector<Transfer>& transfers, Disk disk,
                const Path& folder) {
  const auto move = [&](int Transfer::* own_end, void (Mover::*direction)(const Transfer&)) {
    Mover mover(transport, disk, folder);
    for (const auto& transfer : transfers) {
      if (transfer.*own_end == rank) (mover.*direction)(transfer);
    }
    mover.require_success();
  };
  auto sending = std::async(std::launch::async, move, &Transfer::from, &Mover::send);
  move(&Transfer::to, &Mover::receive);
  sending.get();
}

}  // namespace stepkeep
