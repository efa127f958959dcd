#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class Contracts : public InScratchFolder {
 protected:
  void save_under(std::string_view contract) {
    Job job({.dir = dir, .every_steps = 1});
    job.checkpoints.pin_contract(parse_json(contract, "test"));
    job.checkpoints.set_metadata({{"host", "a"}});
    job.run_to(2);
  }

  Step resume_under(std::string_view contract, std::vector<std::string> accepted = {}) {
    Job job({.dir = dir, .accept_changes = std::move(accepted)});
    job.checkpoints.pin_contract(parse_json(contract, "test"));
    job.checkpoints.set_metadata({{"host", "b"}});
    return job.begin();
  }

  LoadReport save_and_load(Toy& saved, Toy& live, const LoadOptions& options = {}) {
    Checkpointer saver({.dir = dir, .on_existing = OnExisting::replace, .quiet = true});
    saver.track("model", saved);
    const auto path = saver.save(1);
    saver.wait();
    Checkpointer loader({.dir = root / "other", .quiet = true});
    loader.track("model", live);
    return loader.load_weights(path, options);
  }
};

TEST_F(Contracts, KeyOrderNumberFormAndMetadataDoNotMatter) {
  save_under(R"({"a": 1, "b": [2.0, {"c": 0.1, "d": null}]})");
  EXPECT_EQ(resume_under(R"({"b": [2, {"d": null, "c": 1e-1}], "a": 1.0})"), 2);
}

TEST_F(Contracts, MismatchListsEachFieldAndIsNoReasonToFallBack) {
  save_under(R"({"batch": 32, "data": {"files": ["a", "b"]}, "gone": true, "same": 1})");
  EXPECT_ERROR(resume_under(R"({"batch": 64, "data": {"files": ["a", "c"]}, "new": 1, "same": 1})"),
               contract_mismatch, "step-00000002", "batch was 32 and is now 64",
               R"(data.files[1] was "b" and is now "c")", "gone was true and is now absent",
               "new was absent and is now 1", "accept_changes");
  EXPECT_FALSE(fs::exists(dir / "set-aside"));
}

TEST_F(Contracts, LargeSeedsThatADoubleWouldEquateDiffer) {
  save_under(R"({"seed": 18446744073709551614})");
  EXPECT_ERROR(resume_under(R"({"seed": 18446744073709551615})"), contract_mismatch, "seed");
}

TEST_F(Contracts, ForgettingToPinIsAMismatch) {
  save_under(R"({"batch": 32})");
  EXPECT_ERROR(resume_under("null"), contract_mismatch, "batch was 32 and is now absent");
}

TEST_F(Contracts, AcceptedChangesCoverOnlyTheirField) {
  save_under(R"({"data": {"name": "a"}, "database": 1})");
  EXPECT_EQ(resume_under(R"({"data": {"name": "b"}, "database": 1})", {"data"}), 2);
  EXPECT_ERROR(resume_under(R"({"data": {"name": "b"}, "database": 2})", {"data"}),
               contract_mismatch, "database");
}

TEST_F(Contracts, WrongShapeInTheLastItemChangesNothingInTheFirst) {
  Job({.dir = dir}).run_to(3);
  Job job({.dir = dir});
  job.optimizer.part("weight.moment").shape = {1, 6};
  EXPECT_ERROR(job.begin(), state_mismatch, "'optimizer'", "weight.moment", "F32 [2, 3]",
               "F32 [1, 6]");
  EXPECT_EQ(job.weight(), 0);
}

TEST_F(Contracts, MissingAndSurplusTensorsAreNamed) {
  Job({.dir = dir}).run_to(3);
  Job job({.dir = dir});
  job.model.part("weight").name = "kernel";
  EXPECT_ERROR(job.begin(), state_mismatch, "live but not saved: kernel",
               "saved but not live: weight");
}

TEST_F(Contracts, TiedTensorsAreStoredOnceAndFillAnUntiedTarget) {
  Toy tied;
  tied.add("embedding", {1000}, Role::parameter, 7);
  tied.tie("head", "embedding");
  Toy untied;
  untied.add("embedding", {1000});
  untied.add("head", {1000});
  save_and_load(tied, untied);
  EXPECT_LT(fs::file_size(dir / "step-00000001/model.safetensors"), 5000);
  EXPECT_EQ(untied["head"], tied["embedding"]);
  EXPECT_EQ(untied["embedding"], tied["embedding"]);

  save_and_load(untied, tied);
  untied["head"].back() = 8;
  EXPECT_ERROR(save_and_load(untied, tied), state_mismatch, "'embedding' and 'head' are tied");
}

TEST_F(Contracts, WrapperPrefixIsSuggestedAndCanBeMapped) {
  Toy wrapped;
  wrapped.add("module.fc.weight", {2}, Role::parameter, 3);
  Toy live;
  live.add("fc.weight", {2});
  EXPECT_ERROR(save_and_load(wrapped, live), state_mismatch, "rename the prefix 'module.' to ''");
  save_and_load(wrapped, live, {.rename = {{"module.", ""}}});
  EXPECT_THAT(live["fc.weight"], ElementsAre(3, 3));
}

TEST_F(Contracts, ExclusionsAreReported) {
  Toy saved;
  saved.add("body", {2}, Role::parameter, 3);
  saved.add("head.weight", {10}, Role::parameter, 3);
  saved.add("head.old", {1});
  Toy live;
  live.add("body", {2});
  live.add("head.weight", {1}, Role::parameter, 5);
  const auto report = save_and_load(saved, live, {.exclude = {"head.*"}});
  EXPECT_THAT(report.missing, ElementsAre("head.weight"));
  EXPECT_THAT(report.unused, ElementsAre("head.weight", "head.old"));
  EXPECT_THAT(live["body"], ElementsAre(3, 3));
  EXPECT_THAT(live["head.weight"], ElementsAre(5));
}

}  // namespace
}  // namespace stepkeep::test
