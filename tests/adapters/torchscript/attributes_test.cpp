#include <torch/csrc/jit/frontend/script_type_parser.h>

#include <initializer_list>

#include "support.hpp"

namespace stepkeep::test {
namespace {

using ScriptedAttributes = WithScripts;

struct Attribute {
  std::string name;
  std::string type;
  std::string initial;
  std::string changed;
};

/// A `layer` with more attributes, which its method "change" takes from `initial` to `changed`.
Module with(std::initializer_list<Attribute> attributes) {
  auto module = layer();
  std::string reset = "def reset(self):\n";
  std::string change = "def change(self):\n";
  for (const auto& [name, type, initial, changed] : attributes) {
    module.register_attribute(name, torch::jit::ScriptTypeParser().parseType(type), {});
    const auto store = c10::str("\n  self.", name, " = ", name, "\n");
    reset += c10::str("  ", name, ": ", type, " = ", initial, store);
    change += c10::str("  ", name, ": ", type, " = ", changed, store);
  }
  module.define(reset + change);
  module.run_method("reset");
  return module;
}

TEST_F(ScriptedAttributes, EveryKindComesBackAsItWas) {
  const std::initializer_list<Attribute> attributes{
      {"flag", "bool", "False", "True"},
      {"count", "int", "0", "-9007199254740993"},
      {"whole", "float", "0.5", "3.0"},
      {"floats", "List[float]", "[]", "[0.1, -0.0, float('inf'), float('-inf'), float('nan')]"},
      {"wave", "complex", "complex(0, 0)", "complex(1.5, -2.0)"},
      {"text", "str", "''", "'naïve \"quoted\"'"},
      {"place", "Device", "torch.device('cpu')", "torch.device('meta')"},
      {"shorter", "List[Tensor]", "[torch.ones(1), torch.ones(1)]", "[torch.arange(6).view(2, 3)]"},
      {"by_int", "Dict[int, List[str]]", "{0: ['z']}", "{7: ['a', 'b'], -1: ['c']}"},
      {"by_name", "Dict[str, Tensor]", "{}", "{'$same': torch.zeros(0), 'b': torch.ones(2) > 0}"},
      {"filled", "Optional[Tensor]", "None", "torch.ones(2).half()"},
      {"emptied", "Optional[int]", "4", "None"},
      {"pair", "Tuple[int, Tuple[str, Optional[float]]]", "(0, ('', None))", "(1, ('a', 2.0))"},
      {"either", "Union[List[int], List[str], None]", "None", "['a'][1:]"}};
  auto saved = with(attributes);
  saved.run_method("change");
  saved.eval();
  save(tracking(saved));

  const auto module = with(attributes);
  tracking(module).restore();
  EXPECT_FALSE(module.is_training());
  for (const auto& attribute : attributes) {
    const auto describe = [&](const Module& owner) {
      const auto value = owner.attr(attribute.name);
      return c10::str(value.type()->repr_str(), ": ", value);
    };
    EXPECT_EQ(describe(module), describe(saved)) << attribute.name;
  }
}

TEST_F(ScriptedAttributes, WhatWasSharedIsSharedAgain) {
  const std::initializer_list<Attribute> attributes{
      {"log", "List[int]", "[]", "[1]"},
      {"same_log", "List[int]", "[]", "self.log"},
      {"flat", "List[Tensor]", "[]", "[self.weight]"},
      {"tail", "Tensor", "torch.ones(1)", "self.weight.detach()[1:]"}};
  auto saved = with(attributes);
  saved.run_method("change");
  EXPECT_FALSE(exists(save(tracking(saved)) / "attributes.safetensors"));

  const auto module = with(attributes);
  tracking(module).restore();
  const auto weight = module.attr("weight").toTensor();
  EXPECT_TRUE(module.attr("log").is(module.attr("same_log")));
  EXPECT_TRUE(module.attr("flat").toTensorList().get(0).is_same(weight));
  weight.detach().add_(1);
  EXPECT_TRUE(module.attr("tail").toTensor().equal(weight.slice(0, 1)));
}

TEST_F(ScriptedAttributes, ATensorKeepsItsOrderInMemoryAndTheOneItReplacesIsLeftAlone) {
  const auto holding = [](const torch::Tensor& tensor) {
    auto module = layer();
    module.register_attribute("last_input", c10::TensorType::get(), tensor);
    return module;
  };
  const auto saved = torch::randn({2, 3}).t().requires_grad_();
  save(tracking(holding(saved)));
  const auto callers = torch::zeros({3, 2});
  const auto module = holding(callers);
  tracking(module).restore();
  const auto restored = module.attr("last_input").toTensor();
  EXPECT_TRUE(restored.equal(saved) && restored.requires_grad());
  EXPECT_EQ(restored.strides(), saved.strides());
  EXPECT_FALSE(callers.any().item<bool>());
}

TEST_F(ScriptedAttributes, AMismatchIsNamedAndChangesNothing) {
  const Attribute count{"count", "int", "0", "1"};
  auto saved = with({count, {"log", "List[Tuple[int, str]]", "[]", "[(1, 'a')]"}});
  saved.run_method("change");
  save(tracking(saved));
  settings.accept_changes = {"model.graph"};

  const auto module = with({count, {"log", "List[Tuple[int, int]]", "[]", "[]"}});
  EXPECT_ERROR(tracking(module).restore(), state_mismatch, "'log[0][1]'", "\"a\"", "live int");
  EXPECT_EQ(module.attr("count").toInt(), 0);
  EXPECT_FALSE(module.attr("weight").toTensor().equal(saved.attr("weight").toTensor()));

  EXPECT_ERROR(tracking(with({count})).restore(), state_mismatch, "'log' is saved but not live");
  saved.register_attribute("extra", c10::IntType::get(), 0);
  EXPECT_ERROR(tracking(saved).restore(), state_mismatch, "'extra' is live but not saved");
}

TEST_F(ScriptedAttributes, OneThatCannotBeStoredIsRefusedByNameUnlessItIsLeftOut) {
  const auto module = network(with({{"jobs", "List[Future[int]]", "[]", "[]"}}));
  EXPECT_ERROR(tracking(module), unsupported, "'inner.jobs'", "Future[int]", "leave_out");
  EXPECT_ERROR(torchscript::attributes_state(module, {"jobs"}), invalid_use, "'jobs'", "full name");
  const auto state = torchscript::attributes_state(module, {"inner.jobs"})->capture();
  EXPECT_EQ(dump_json(state.value), R"({"training":true,"calls":0,"inner.training":true})");
}

TEST_F(ScriptedAttributes, OneThatIsLeftOutKeepsItsValueThoughItWasSaved) {
  auto module = with({{"cache", "Tensor", "torch.zeros(1)", "torch.ones(2)"}});
  save(tracking(module));
  module.run_method("change");
  Checkpointer checkpoints(settings);
  checkpoints.track("attributes", torchscript::attributes_state(module, {"cache"}));
  checkpoints.restore();
  EXPECT_EQ(module.attr("cache").toTensor().numel(), 2);
}

TEST_F(ScriptedAttributes, LoadWeightsCannotFillThem) {
  const auto path = save(tracking(layer()));
  EXPECT_ERROR(tracking(layer()).load_weights(path, {.item = "attributes"}), state_mismatch,
               "use restore");
}

}  // namespace
}  // namespace stepkeep::test
