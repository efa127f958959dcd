#include "policy/overhead.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace stepkeep {
namespace {

constexpr std::size_t steps_remembered = 64;
constexpr std::size_t saves_remembered = 16;
constexpr std::size_t steps_before_first_save = 3;
/// It aims below the budget, as the cost is only an estimate.
constexpr double aim = 0.85;

/// The usual length of a step, and the most that one counts for. A longer one held something else,
/// such as an evaluation.
std::pair<double, double> usual_and_longest(const std::deque<double>& steps) {
  std::vector<double> lengths(steps.begin(), steps.end());
  std::ranges::sort(lengths);
  const auto longest = 4 * lengths[lengths.size() / 2];
  std::erase_if(lengths, [&](double length) { return length > longest; });
  return {std::reduce(lengths.begin(), lengths.end()) / static_cast<double>(lengths.size()),
          longest};
}

}  // namespace

void OverheadBudget::step_ended(double now, bool is_saving) {
  const auto began = std::exchange(last_step_end_, now);
  const auto length = std::max(now - began.value_or(now) - std::exchange(stall_in_step_, 0), 0.0);
  const bool was_disturbed = std::exchange(is_step_disturbed_, is_saving);
  if (!began) return;
  if (!was_disturbed) {
    has_plain_step_ = true;
    plain_steps_.push_back(length);
    if (plain_steps_.size() > steps_remembered) plain_steps_.pop_front();
  } else if (!plain_steps_.empty() && !saves_.empty()) {
    const auto [usual, longest] = usual_and_longest(plain_steps_);
    saves_.back().slowdown += std::min(length, longest) - usual;
  }
}

void OverheadBudget::stalled(double from, double to) {
  stall_in_step_ += to - from;
  is_step_disturbed_ = true;
  has_plain_step_ = false;
  last_save_ = from;
  saves_.push_back({.stall = to - from});
  if (saves_.size() > saves_remembered) saves_.pop_front();
}

bool OverheadBudget::is_time(double now) {
  if (has_asked_ || !has_plain_step_ || plain_steps_.size() < steps_before_first_save) return false;
  Save sum;
  for (const auto& [stall, slowdown] : saves_) sum = {sum.stall + stall, sum.slowdown + slowdown};
  const auto cost = (sum.stall + std::max(sum.slowdown, 0.0)) /
                    static_cast<double>(std::max<std::size_t>(saves_.size(), 1));
  return has_asked_ = saves_.empty() || (now - last_save_) * share_ * aim >= cost;
}

}  // namespace stepkeep
