#include "store/tier.hpp"

#include <future>

#include "format/limits.hpp"
#include "format/names.hpp"
#include "settings/validate.hpp"
#include "store/bucket/bucket_tier.hpp"
#include "store/folder/folder_tier.hpp"

namespace stepkeep {

std::string Tier::revision() try {
  return files().try_read_text(address() / names::journal, limits::text_bytes).value_or("");
} catch (const Error& error) {
  if (!is_damage(error.code())) throw;
  return error.what();  // `catalog` judges that.
}

void Tier::interruptibly(const Interrupt& interrupt, const std::function<void()>& work) {
  auto running = std::async(std::launch::async, work);
  try {
    while (running.wait_for(Interrupt::interval) != std::future_status::ready) interrupt.check();
  } catch (...) {
    set_cancelled(true);
    running.wait();
    set_cancelled(false);
    throw;
  }
  running.get();
}

std::unique_ptr<Tier> open_tier(const std::string& typed, const Environment& environment) {
  if (typed.empty())
    fail(ErrorCode::invalid_use, "the path is empty; use . for the working folder");
  if (!is_typed_address(typed))
    return std::make_unique<FolderTier>(environment.disk, resolve_location("dir", typed));
  const auto address = bucket_address("the path", typed);
  return std::make_unique<BucketTier>(environment.open_bucket(address), address);
}

}  // namespace stepkeep
