#include "support.hpp"

namespace stepkeep::test {
namespace {

using ScriptedGraph = WithScripts;

Json graph_of(const Module& module) { return torchscript::module_state(module)->contract(); }

TEST_F(ScriptedGraph, AChangedConstantNamesItsMethodAndCanBeAccepted) {
  const auto saved = network(layer("x * self.weight + 1.5"));
  save(tracking(saved));
  const auto module = network(layer("x * self.weight + 1.25"));
  EXPECT_ERROR(tracking(module).restore(), contract_mismatch,
               "contract: the code of the method model.graph.inner.forward has changed. ",
               "accept_changes");
  EXPECT_FALSE(weight_of(module).equal(weight_of(saved)));
  settings.accept_changes = {"model.graph.inner"};
  tracking(module).restore();
  EXPECT_TRUE(weight_of(module).equal(weight_of(saved)));
}

TEST_F(ScriptedGraph, AnAddedMethodIsNamed) {
  save(tracking(layer()));
  auto extended = layer();
  extended.define("def twice(self, x):\n  return x * 2\n");
  EXPECT_ERROR(tracking(extended).restore(), contract_mismatch,
               "the method model.graph.twice is new");
}

TEST_F(ScriptedGraph, AnotherOperatorOrMethodIsAChange) {
  EXPECT_NE(graph_of(layer("x * self.weight")), graph_of(layer("x + self.weight")));
  auto extended = layer();
  extended.define("def twice(self, x):\n  return x * 2\n");
  EXPECT_NE(graph_of(extended), graph_of(layer()));
}

TEST_F(ScriptedGraph, AConstantThatThePrintedCodeOnlyRefersToCounts) {
  const auto printing = [](const std::string& text) { return layer("(x, '" + text + "')"); };
  EXPECT_NE(graph_of(printing("é")), graph_of(printing("è")));

  const auto half_frozen = [](double value) {
    auto module = layer();
    module.register_parameter("bias", torch::full(3, value), /*is_buffer=*/false);
    module.define("def shift(self, x):\n  return x + self.bias\n");
    module.eval();
    return graph_of(torch::jit::freeze(module, {{"weight", "shift"}}));
  };
  EXPECT_EQ(half_frozen(1), half_frozen(1));
  EXPECT_NE(half_frozen(1), half_frozen(2));
}

TEST_F(ScriptedGraph, ClassNamesLayoutAndWeightsDoNotCount) {
  EXPECT_EQ(graph_of(network(layer("x  *  (self.weight)  # scale", "a.___torch_mangle_7.Scale"))),
            graph_of(network()));
}

TEST_F(ScriptedGraph, RunningSavingAndLoadingChangeNothing) {
  auto module = network();
  const auto before = graph_of(module);
  for (int i = 0; i < 5; ++i) module.forward({torch::ones(3)}).toTensor().sum().backward();
  module.eval();
  EXPECT_EQ(graph_of(module), before);
  module.save((root / "module.pt").string());
  EXPECT_EQ(graph_of(torch::jit::load((root / "module.pt").string())), before);
}

}  // namespace
}  // namespace stepkeep::test
