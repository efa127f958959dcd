#include "restore/load.hpp"

#include <utility>

#include "base/fail.hpp"
#include "items/items.hpp"
#include "tensor/copy.hpp"
#include "tensor/slices.hpp"

namespace stepkeep {

LoadReport Load::add(const std::string& name, Stateful& item, State saved,
                     const Allowances& allowances, const std::filesystem::path& source) {
  auto report = match(name, item, std::move(saved), allowances, source);
  open_slices();
  return report;
}

LoadReport Load::match(const std::string& name, Stateful& item, State saved,
                       const Allowances& allowances, const std::filesystem::path& source) {
  std::list<Part> added;
  auto& part = added.emplace_back(Part{.name = name,
                                       .item = &item,
                                       .saved = std::move(saved),
                                       .misfit = cat(source, " does not fit ", item_label(name))});
  with_context(part.misfit, ErrorCode::state_mismatch, [&] { check(part, allowances); });
  parts_.splice(parts_.end(), added);
  return part.match.report;
}

void Load::add_resharded(const std::string& name, Stateful& item, State first,
                         Resharding resharding) {
  parts_.push_back(
      {.name = name, .item = &item, .saved = std::move(first), .resharding = resharding});
}

void Load::check(Part& part, const Allowances& allowances) {
  // An item that hands saved tensors to its framework must not see the excluded ones.
  if (std::ranges::any_of(part.saved.tensors, allowances.leave_unused)) {
    auto wanted = part.saved;
    std::erase_if(wanted.tensors, allowances.leave_unused);
    part.plan = part.item->check(wanted);
  } else {
    part.plan = part.item->check(part.saved);
  }
  require_usable(part.plan.targets);
  const std::set<std::string_view> ignored(part.plan.ignored.begin(), part.plan.ignored.end());
  auto with_ignored = allowances;
  with_ignored.leave_unused = [&](const Tensor& tensor) {
    return ignored.contains(tensor.name) || allowances.leave_unused(tensor);
  };
  part.match = match_tensors(part.saved.tensors, part.plan.targets, with_ignored);
  for (const auto& [first, second] : part.match.must_be_equal) {
    if (have_equal_bytes(*first, *second)) continue;
    fail(ErrorCode::state_mismatch, quote(first->name), " and ", quote(second->name),
         " are tied in the live model, but were saved with different values. Untie them, ",
         "or use load_weights and exclude one");
  }
}

std::map<std::string, std::set<std::size_t>> Load::needed_parts() const {
  std::map<std::string, std::set<std::size_t>> needed;
  for (const auto& part : parts_) {
    for (const auto& [source, target] : part.match.copies) {
      for (const auto number : parts_for_window(*source, *target)) needed[part.name].insert(number);
    }
  }
  return needed;
}

void Load::open_slices() {
  for (auto& part : parts_) {
    if (std::exchange(part.has_windows, true)) continue;
    with_context(part.misfit, ErrorCode::state_mismatch, [&] {
      for (auto& [source, target] : part.match.copies) {
        if (target->slice || is_joined_on_demand(*source))
          source = &part.windows.emplace_back(window(*source, *target));
      }
    });
  }
}

void Load::apply(std::size_t threads, StagingBuffer& buffer) {
  for (auto& part : parts_) {
    with_context(cat("restoring ", item_label(part.name)), ErrorCode::callback_failed, [&] {
      if (part.resharding) {
        if (!part.item->reshard(part.saved, *part.resharding)) left_behind_.push_back(part.name);
        return;
      }
      copy_tensors(part.match.copies, threads, buffer);
      part.item->apply(part.saved);
    });
  }
}

}  // namespace stepkeep
