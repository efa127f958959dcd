#include "stepkeep/stateful.hpp"

#include "base/fail.hpp"
#include "policy/contract.hpp"

namespace stepkeep {

void Stateful::apply(const State& saved) {
  if (saved.value.is_null()) return;
  const auto live = capture().value;
  if (live.is_null()) return;
  const auto found = differences(saved.value, live, "value");
  if (found.empty()) return;
  fail(ErrorCode::state_mismatch, "its ", found[0].field, " was saved as ", found[0].left,
       " and is live as ", found[0].right, ", and the item has no `apply` to restore it. ",
       "Give it one, or skip the item");
}

}  // namespace stepkeep
