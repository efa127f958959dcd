#include <algorithm>
#include <map>
#include <utility>

#include "attribute_reader.hpp"
#include "attribute_writer.hpp"
#include "refuse.hpp"
#include "stepkeep/torchscript.hpp"

namespace stepkeep::torchscript {
namespace {

using libtorch::refuse;

/// A function is code, and the hook flag is Python's own, which scripting copies along.
bool is_no_state(const Slot& slot) {
  return slot.type()->kind() == c10::TypeKind::FunctionType ||
         slot.owner->type()->getAttributeName(slot.index) == "_is_full_backward_hook";
}

void require_storable(const Slot& slot) {
  const auto obstacle = find_type(slot.type(), [](const auto& type) { return !is_storable(type); });
  if (!obstacle) return;
  refuse(ErrorCode::unsupported, "the attribute '", slot.name,
         "' cannot be stored, as it may hold ", "a value of the type ", short_name(*obstacle),
         "; declare another type, make it Final, or name it in attributes_state's leave_out");
}

class Attributes final : public Stateful {
 public:
  Attributes(torch::jit::Module module, std::vector<std::string> leave_out)
      : module_(std::move(module)), leave_out_(std::move(leave_out)) {
    const auto all = slots_of(module_, Slot::Kind::attribute);
    for (const auto& name : leave_out_) {
      if (std::ranges::find(all, name, &Slot::name) != all.end()) continue;
      refuse(ErrorCode::invalid_use, "leave_out names '", name,
             "', but the module has no such attribute; give the full name, such as encoder.cache");
    }
    static_cast<void>(slots());
  }

  State capture() override {
    AttributeWriter writer(weights_of(module_));
    boost::json::object forms;
    for (const auto& slot : slots()) {
      forms[slot.name] = writer.write(slot.name, *slot.type(), slot.value());
    }
    return {.tensors = writer.take_tensors(), .value = std::move(forms)};
  }

  RestorePlan check(const State& saved) override {
    pending_.clear();
    if (!saved.value.is_object()) {
      refuse(ErrorCode::state_mismatch, "attributes are more than tensors; use restore for them");
    }
    std::map<std::string, Slot> unmatched;
    for (const auto& slot : slots()) unmatched.emplace(slot.name, slot);
    AttributeReader reader(saved, weights_of(module_));
    for (const auto& member : saved.value.get_object()) {
      const std::string name = member.key();
      if (is_left_out(name)) continue;
      const auto entry = unmatched.extract(name);
      if (entry.empty()) refuse_unmatched(name, "saved but not live");
      pending_.emplace_back(entry.mapped(),
                            reader.read(name, entry.mapped().type(), member.value()));
    }
    if (!unmatched.empty()) refuse_unmatched(unmatched.begin()->first, "live but not saved");
    return reader.plan();
  }

  void apply(const State& /*saved*/) override {
    for (auto& [slot, value] : std::exchange(pending_, {})) {
      slot.owner->setSlot(slot.index, std::move(value));
    }
  }

 private:
  [[noreturn]] static void refuse_unmatched(const std::string& name, const char* how) {
    refuse(ErrorCode::state_mismatch, "'", name, "' is ", how,
           ". Nothing was changed. Skip the item in this restore");
  }

  [[nodiscard]] bool is_left_out(const std::string& name) const {
    return std::ranges::find(leave_out_, name) != leave_out_.end();
  }

  /// Those that make up the state. Throws if one cannot be stored.
  [[nodiscard]] std::vector<Slot> slots() const {
    auto slots = slots_of(module_, Slot::Kind::attribute);
    std::erase_if(slots,
                  [&](const Slot& slot) { return is_no_state(slot) || is_left_out(slot.name); });
    std::ranges::for_each(slots, require_storable);
    return slots;
  }

  torch::jit::Module module_;
  std::vector<std::string> leave_out_;
  std::vector<std::pair<Slot, c10::IValue>> pending_;  ///< From `check`, for `apply`.
};

}  // namespace

std::shared_ptr<Stateful> attributes_state(const torch::jit::Module& module,
                                           std::vector<std::string> leave_out) {
  return std::make_shared<Attributes>(module, std::move(leave_out));
}

}  // namespace stepkeep::torchscript
