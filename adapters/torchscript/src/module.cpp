#include <utility>

#include "graph.hpp"
#include "refuse.hpp"
#include "slots.hpp"
#include "stepkeep/torchscript.hpp"

namespace stepkeep::torchscript {
namespace {

/// The classes in which torch's quantized and mobile operators keep their weights.
bool is_packed(const c10::Type& type) {
  if (!is_opaque_class(type)) return false;
  const auto name = short_name(type);
  return name.ends_with("ParamsBase") || name.ends_with("OpContext");
}

void require_visible_weights(const torch::jit::Module& module) {
  for (const auto& slot : slots_of(module, Slot::Kind::attribute)) {
    if (const auto packed = find_type(slot.type(), is_packed)) {
      libtorch::refuse(ErrorCode::unsupported, "the module hides weights in '", slot.name, "', a ",
                       short_name(*packed),
                       "; track it as it was before it was quantized or packed");
    }
  }
  if (weights_of(module).empty()) {
    libtorch::refuse(ErrorCode::unsupported,
                     "the module shows no parameters or buffers, so its checkpoint would be empty; "
                     "if it is frozen, track it as it was before torch.jit.freeze");
  }
}

class ScriptedWeights final : public Stateful {
 public:
  explicit ScriptedWeights(const torch::jit::Module& module)
      : weights_(libtorch::weights_state(
            parameters_of(module), [module] { return tensors_of(module, Slot::Kind::buffer); })),
        contract_(boost::json::object{{"graph", method_digests(module)}}) {}

  State capture() override { return weights_->capture(); }
  Json contract() override { return contract_; }
  std::vector<NamedItem> companion_items() override { return weights_->companion_items(); }

 private:
  std::shared_ptr<Stateful> weights_;
  Json contract_;
};

}  // namespace

libtorch::TensorSource parameters_of(const torch::jit::Module& module) {
  return [module] { return tensors_of(module, Slot::Kind::parameter); };
}

std::shared_ptr<Stateful> module_state(const torch::jit::Module& module) {
  require_visible_weights(module);
  return std::make_shared<ScriptedWeights>(module);
}

}  // namespace stepkeep::torchscript
