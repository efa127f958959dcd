#include "shuffle_watch.hpp"

#include <string_view>

namespace stepkeep::libtorch {
namespace {

thread_local std::size_t calls = 0;

std::unique_ptr<at::ObserverContext> count_call(const at::RecordFunction& call) {
  if (call.name() == std::string_view("aten::randperm")) ++calls;
  return nullptr;
}

}  // namespace

std::string ShuffleWatch::warning_at(Stage stage) {
  if (stage == Stage::first_step) {
    calls_at_first_step_ = calls;
    return "";
  }
  stop();
  if (stage == Stage::start) {
    calls_at_start_ = calls;
    handle_ = at::addThreadLocalCallback(
        at::RecordFunctionCallback(count_call).scopes({at::RecordScope::FUNCTION}));
  }
  const bool shuffled_once =
      calls_at_first_step_ > calls_at_start_ && calls == calls_at_first_step_;
  if (stage != Stage::second_step || !shuffled_once) return "";
  return "the data seems to be shuffled by randperm, as torch's RandomSampler does it. That order "
         "is not saved, so a run that resumes in mid-epoch will see other batches. Use "
         "stepkeep::libtorch::Sampler in its place";
}

void ShuffleWatch::stop() {
  if (const auto handle = std::exchange(handle_, std::nullopt)) at::removeCallback(*handle);
}

}  // namespace stepkeep::libtorch
