#include "run/loop_checks.hpp"

#include <algorithm>

#include "format/dtype.hpp"
#include "settings/validate.hpp"
#include "tensor/digest.hpp"

namespace stepkeep {

void LoopChecks::training_began() {
  began_in_mid_epoch_ = state_.position().is_mid_epoch;
  if (state_.position().is_untouched) first_weights_ = digest_weights();
  std::ignore = items_.untracked_order(Stage::start);
}

void LoopChecks::require_tracked_order(Stage stage) const {
  const auto order = items_.untracked_order(stage);
  if (!order || !scope_of(settings_).covers(untracked_loader) || is_tracked(*order)) return;
  const bool is_repeating = began_in_mid_epoch_ && order->examples > 0;
  if (!is_repeating && !may_save_within_epoch(*order)) return;
  fail(
      ErrorCode::invalid_use, "the batches come from ", order->source, ", whose place is not saved",
      is_repeating ? ", and the run has resumed in the middle of an epoch. To resume exactly, roll "
                     "back to an epoch's end. "
                   : ", so a resume would repeat or miss examples. ",
      order->advice,
      ". If the place does not matter, or the program restores it, set skip=", untracked_loader);
}

bool LoopChecks::may_save_within_epoch(const UntrackedOrder& order) const {
  if (order.examples == 0 || !settings_.signals.empty() || settings_.stop_after_seconds ||
      settings_.max_overhead || !settings_.local_dir.empty() ||
      (timer_seconds(settings_) && !has_automatic_timer(settings_)))
    return true;
  auto steps = settings_.at_steps;
  steps.push_back(settings_.every_steps.value_or(0));
  const auto all_end_epochs_of = [&](std::int64_t batches) {
    return std::ranges::all_of(
        steps, [&](Step step) { return step == 0 || (batches > 0 && step % batches == 0); });
  };
  // The loader may drop a short last batch.
  const auto size = order.batch_size;
  return !all_end_epochs_of(size > 0 ? order.examples / size : 0) &&
         !all_end_epochs_of(size > 0 ? (order.examples + size - 1) / size : 0);
}

/// A program that shuffles by itself may track the indices.
bool LoopChecks::is_tracked(const UntrackedOrder& order) const {
  const auto holds_indices = [&](const Tensor& tensor) {
    return tensor.dtype >= DType::u32 && !is_float(tensor.dtype) &&
           tensor.shape == Shape{order.examples};
  };
  return order.examples > 0 &&
         std::ranges::any_of(items_.capture(scope_of(settings_), ranks_.rank_info()),
                             [&](const CapturedItem& item) {
                               return std::ranges::any_of(item.state.tensors, holds_indices);
                             });
}

bool LoopChecks::has_trained_unseen() const {
  return state_.position().is_untouched &&
         ranks_.any({"on_train_end"}, [&] { return digest_weights() != first_weights_; });
}

/// An evaluation may change buffers, generators and loaders. A program without weights that are
/// known as such is judged by what its ranks share.
std::vector<std::string> LoopChecks::digest_weights() const {
  auto items = items_.capture(scope_of(settings_), ranks_.rank_info());
  const bool has_weights = std::ranges::any_of(
      items, [](const CapturedItem& item) { return item.is_model() || item.is_weights(); });
  std::vector<std::string> digests;
  for (auto& item : items) {
    const bool counts = has_weights ? item.is_model() : item.sharing == Sharing::replicated;
    auto& tensors = item.state.tensors;
    if (counts && (tensors.empty() || !has_weights)) digests.push_back(dump_json(item.state.value));
    const bool has_parameters = std::ranges::count(tensors, Role::parameter, &Tensor::role) > 0;
    std::erase_if(tensors, [&](const Tensor& tensor) {
      return tensor.role != (counts && !has_parameters ? Role::other : Role::parameter);
    });
    // An update changes nearly every weight, so those at the end of a large model stand for all.
    constexpr std::uint64_t enough_bytes = 64'000'000;
    auto first = tensors.end();
    for (std::uint64_t bytes = 0; first != tensors.begin() && bytes < enough_bytes;)
      bytes += (--first)->bytes();
    tensors.erase(tensors.begin(), first);
    std::ranges::move(digest_tensors(tensors, ranks_.threads()), std::back_inserter(digests));
  }
  return digests;
}

}  // namespace stepkeep
