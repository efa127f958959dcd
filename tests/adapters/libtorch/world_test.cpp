#include <cstdlib>
#include <future>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "loopback_store.hpp"
#include "support.hpp"

namespace stepkeep::test {
namespace {

using libtorch::launcher_world;
using libtorch::make_world;

class TorchWorld : public WithTorch {
 protected:
  using Variables = std::map<std::string, std::string>;

  ~TorchWorld() override { launch_with({}); }

  static void launch_with(const Variables& variables) {
    for (const auto* name :
         {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"}) {
      unsetenv(name);
    }
    for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  }

  /// A good launch of rank 0 of 2 at the port of `server`, with `changes`.
  void launch_but(Variables changes) const {
    changes.merge(Variables{{"RANK", "0"},
                            {"WORLD_SIZE", "2"},
                            {"MASTER_ADDR", "127.0.0.1"},
                            {"MASTER_PORT", std::to_string(server->getPort())},
                            {"TORCHELASTIC_USE_AGENT_STORE", "True"}});
    launch_with(changes);
  }

  c10::intrusive_ptr<c10d::TCPStore> server = serve_on_loopback();
};

TEST_F(TorchWorld, EveryKindOfStoreAnswersAnAbsentKeyAtOnceAndWithoutMakingIt) {
  const std::vector<c10::intrusive_ptr<c10d::Store>> stores{
      server, c10::make_intrusive<c10d::PrefixStore>("job", server),
      c10::make_intrusive<c10d::HashStore>(),
      c10::make_intrusive<c10d::FileStore>(root / "store", 1)};
  for (const auto& given : stores) {
    const auto store = make_world(given, 0, 2).store;
    EXPECT_EQ(store->get("key"), std::nullopt);
    EXPECT_FALSE(given->check({"key"}));
    for (const std::string value : {"first", "", "zwölf"}) {
      store->set("key", value);
      EXPECT_EQ(store->get("key"), value);
      EXPECT_EQ(given->get_to_str("key"), value);
    }
    store->remove("key");
    store->remove("key");
    EXPECT_EQ(store->get("key"), std::nullopt);
  }
}

TEST_F(TorchWorld, ATrainerThatWaitsInItsStoreHoldsNothingUp) {
  const auto world = make_world(server, 0, 2);
  server->setTimeout(std::chrono::seconds(20));
  auto waiting = std::async(std::launch::async, [&] { return server->get_to_str("late"); });
  EXPECT_EQ(waiting.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  world.store->set("late", "here");
  EXPECT_EQ(waiting.get(), "here");
}

TEST_F(TorchWorld, AWorldKeepsItsServerAlive) {
  const auto world = make_world(std::exchange(server, {}), 1, 3);
  world.store->set("key", "value");
  EXPECT_EQ(world.store->get("key"), "value");
  EXPECT_EQ(std::pair(world.rank, world.size), std::pair(1, 3));
  EXPECT_ERROR(make_world({}, 0, 2), invalid_use, "null");
}

TEST_F(TorchWorld, AProcessWithoutALauncherOrWithoutPeersIsAlone) {
  for (const auto& variables : {Variables{}, Variables{{"MASTER_ADDR", "127.0.0.1"}, {"RANK", ""}},
                                Variables{{"RANK", "0"}, {"WORLD_SIZE", "1"}}}) {
    launch_with(variables);
    const auto world = launcher_world();
    EXPECT_EQ(world.size, 1);
    EXPECT_EQ(world.store, nullptr);
  }
}

TEST_F(TorchWorld, UnderTorchrunTheMainRankUsesTheAgentsStore) {
  launch_but({});
  const auto world = launcher_world();
  world.store->set("key", "value");
  EXPECT_EQ(server->get_to_str("key"), "value");
  EXPECT_EQ(world.size, 2);
}

TEST_F(TorchWorld, AMissingOrBadVariableIsNamed) {
  for (const std::string name : {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) {
    launch_but({{name, ""}});
    EXPECT_ERROR(launcher_world(), invalid_setting, "has no " + name);
  }
  const std::multimap<std::string, std::string> bad{
      {"RANK", "2"},        {"RANK", "-1"},          {"RANK", "1.0"},
      {"WORLD_SIZE", "0"},  {"WORLD_SIZE", "two"},   {"WORLD_SIZE", "99999999999"},
      {"MASTER_PORT", "0"}, {"MASTER_PORT", "65536"}};
  for (const auto& variable : bad) {
    launch_but({variable});
    EXPECT_ERROR(launcher_world(), invalid_setting, variable.first + " is '" + variable.second);
  }
}

TEST_F(TorchWorld, APortThatIsTakenIsNamed) {
  launch_but({{"TORCHELASTIC_USE_AGENT_STORE", "False"}});
  EXPECT_ERROR(launcher_world(), rank_failed, "cannot host", std::to_string(server->getPort()));
}

}  // namespace
}  // namespace stepkeep::test
