// Preloaded into a benchmark's processes, it makes one folder as slow as a busy shared file system.
// SLOW_FOLDER names it. All processes share SLOW_RATE bytes a second, through the file SLOW_CLOCK.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool is_in_slow_folder(int descriptor) {
  static const auto folder = variable("SLOW_FOLDER");
  std::array<char, 4096> path{};
  const auto link = "/proc/self/fd/" + std::to_string(descriptor);
  return !folder.empty() && ::readlink(link.c_str(), path.data(), path.size() - 1) > 0 &&
         std::string_view(path.data()).starts_with(folder);
}

/// Waits until the storage has served all before, and these bytes. Returns `bytes`.
ssize_t pace(int descriptor, ssize_t bytes) {
  if (bytes < 4096 || !is_in_slow_folder(descriptor)) return bytes;
  static const auto rate = std::stod(variable("SLOW_RATE"));
  static auto* const shared = ::mmap(nullptr, sizeof(Clock::rep), PROT_READ | PROT_WRITE,
                                     MAP_SHARED, ::open(variable("SLOW_CLOCK").c_str(), O_RDWR), 0);
  const std::atomic_ref free_from(*static_cast<Clock::rep*>(shared));
  const auto needed = std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(static_cast<double>(bytes) / rate));
  auto before = free_from.load();
  Clock::rep end = 0;
  do {
    end = std::max(before, Clock::now().time_since_epoch().count()) + needed.count();
  } while (!free_from.compare_exchange_weak(before, end));
  std::this_thread::sleep_until(Clock::time_point(Clock::duration(end)));
  return bytes;
}

template <class Function>
Function* next(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's are reserved
extern "C" {

ssize_t write(int descriptor, const void* bytes, size_t count) {
  static auto* const real = next<decltype(write)>("write");
  return pace(descriptor, real(descriptor, bytes, count));
}

ssize_t read(int descriptor, void* bytes, size_t count) {
  static auto* const real = next<decltype(read)>("read");
  return pace(descriptor, real(descriptor, bytes, count));
}

ssize_t pread(int descriptor, void* bytes, size_t count, off_t offset) {
  static auto* const real = next<decltype(pread)>("pread");
  return pace(descriptor, real(descriptor, bytes, count, offset));
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
