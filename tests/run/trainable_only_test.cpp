#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class TrainableOnly : public WithRanks {
 protected:
  Settings settings{.dir = dir, .trainable_only = true};

  /// Its frozen base spans several of the blocks in which it is hashed.
  [[nodiscard]] std::unique_ptr<Job> job_on(float base) const {
    auto job = std::make_unique<Job>(settings);
    job->model.add("base", {2'500'000}, Role::frozen_parameter, base);
    job->model.add("mean", {1}, Role::buffer);
    return job;
  }
};

TEST_F(TrainableOnly, LeavesOutFrozenParametersAndKeepsBuffers) {
  const auto first = job_on(1);
  first->model["mean"][0] = 5;
  EXPECT_LT(first->run_to(2).checkpoints.list()[0].bytes, 1000);
  const auto job = job_on(1);
  EXPECT_EQ(job->begin(), 2);
  EXPECT_THAT(job->model["mean"], ElementsAre(5));
  job->checkpoints.on_train_end();
  settings.trainable_only = false;
  EXPECT_ERROR(job_on(1)->begin(), none_usable, "frozen parameters of 'model'", "trainable_only");
}

TEST_F(TrainableOnly, KeepsAParameterThatWasTrainedAndThenFrozen) {
  settings.every_steps = 2;
  Job first(settings);
  first.begin();
  first.train_to(3).model.part("weight").role = Role::frozen_parameter;
  first.checkpoints.on_train_end();
  for (const Step step : {3, 4}) {
    Job later(settings);
    later.model.part("weight").role = Role::frozen_parameter;
    EXPECT_EQ(later.run_to(step + 1).weight(), step + 1);
  }
}

TEST_F(TrainableOnly, KeepsAFrozenParameterOfWhichOneElementHasChanged) {
  for (const std::size_t index : {0, 1'234'567, 2'499'999}) {
    fs::remove_all(dir);
    const auto first = job_on(1);
    first->begin();
    first->train_to(1).checkpoints.save(1);
    first->model["base"][index] = 7;
    first->train_to(2).checkpoints.on_train_end();
    job_on(1)->run_to(3);
    EXPECT_EQ(job_on(1)->run_to(4).model["base"][index], 7);
  }
}

TEST_F(TrainableOnly, ALargeBaseIsCheckedBehindTheSaveWhichASparseChangeCallsOff) {
  for (const bool is_sparse : {false, true}) {
    fs::remove_all(dir);
    const Settings own{.dir = dir, .every_steps = 2, .trainable_only = true};
    Job job(own);
    auto& base = job.model.add("base", {5'000'000}, Role::frozen_parameter);
    job.begin();
    job.train_to(3).checkpoints.wait();
    std::ranges::fill(std::span(base).last(is_sparse ? 1 : base.size()), 7);
    job.train_to(4).checkpoints.wait();
    job.train_to(5);
    EXPECT_THAT(job.committed(), ElementsAre(2, is_sparse ? 5 : 4));
    job.checkpoints.on_failure();

    Job resumed(own);
    const auto& restored = resumed.model.add("base", {5'000'000}, Role::frozen_parameter);
    resumed.begin();
    EXPECT_TRUE(restored == base);
  }
}

TEST_F(TrainableOnly, WithoutHooksTheStartIsWhenTheModelIsTracked) {
  for (const bool is_first : {true, false}) {
    Toy model;
    auto& base = model.add("base", {1}, Role::frozen_parameter, 1);
    Checkpointer checkpoints(settings);
    checkpoints.track("model", model);
    if (is_first) base[0] = 2, checkpoints.save(1);
    if (!is_first) checkpoints.restore();
    EXPECT_EQ(base[0], 2);
  }
}

TEST_F(TrainableOnly, AnotherBaseIsAContractErrorUnlessItIsAccepted) {
  job_on(1)->run_to(2);
  {
    const auto job = job_on(2);
    EXPECT_ERROR(job->begin(), contract_mismatch, "model.frozen_weights", "accept_changes");
    EXPECT_EQ(job->weight(), 0);
  }
  settings.accept_changes = {"model.frozen_weights"};
  EXPECT_THAT(job_on(2)->run_to(3).log(), HasSubstr("accepted changes"));
  settings.accept_changes = {};
  EXPECT_EQ(job_on(2)->begin(), 3);
}

TEST_F(TrainableOnly, GoingBackBehindAChangeOfTheBaseIsRefused) {
  const auto job = job_on(1);
  job->begin();
  job->train_to(1).checkpoints.save(1);
  job->model["base"][0] = 7;
  EXPECT_ERROR(job->train_to(2).checkpoints.rollback(1), contract_mismatch, "frozen_weights");
}

TEST_F(TrainableOnly, TheFingerprintOfGivenWeightsNeverChanges) {
  job_on(1)->run_to(1);
  const auto manifest = parse_json(read_file(folder_of(1) / "manifest.json"), "the manifest");
  EXPECT_EQ(dump_json(manifest.at_pointer("/items/model/frozen_weights")),
            R"({"0":"035f730adeb6d486"})");
}

TEST_F(TrainableOnly, ASliceThatChangesOnOneRankIsSavedByAllAndTheOthersAreChecked) {
  const auto with_slices = [&](const Rank& rank, float last, const auto& use) {
    RankJob job(rank, settings);
    for (const auto* name : {"thawed", "base"}) {
      job.model.add(name, {1}, Role::frozen_parameter, rank.is(1) ? last : 0);
      job.model.part(name).slice = {.whole = {2}, .offset = {rank.world.rank}};
    }
    use(job);
  };
  launch(2, [&](const Rank& rank) {
    with_slices(rank, 0, [&](RankJob& job) {
      job.begin();
      if (rank.is(1)) job.model["thawed"][0] = 7;
      job.train_to(1).checkpoints.on_train_end();
    });
    with_slices(rank, 0, [&](RankJob& job) {
      EXPECT_EQ(job.run_to(1).model["thawed"][0], rank.is(1) ? 7 : 0);
    });
    with_slices(rank, 1, [](RankJob& job) {
      EXPECT_ERROR(job.begin(), contract_mismatch, "frozen_weights");
    });
  });
  settings.on_world_change = OnWorldChange::reshard;
  settings.skip = {"rng"};
  Job alone(settings);
  for (const auto* name : {"thawed", "base"}) alone.model.add(name, {2}, Role::frozen_parameter);
  EXPECT_THAT(alone.run_to(1).log(), HasSubstr("cannot be checked"));
}

TEST_F(TrainableOnly, OneSaveThatAsksForItKeepsWhatHasChangedSinceTheStart) {
  settings.trainable_only = false;
  const auto first = job_on(1);
  first->begin();
  first->train_to(1).model["base"][0] = 2;
  first->checkpoints.save(1, {.tag = "small", .trainable_only = true});
  first->checkpoints.on_train_end();
  const auto job = job_on(1);
  job->checkpoints.restore("small", {.trainable_only = true});
  EXPECT_EQ(job->model["base"][0], 2);
}

TEST_F(TrainableOnly, LoadingItsWeightsOntoAnotherBaseMustBeAccepted) {
  job_on(1)->run_to(1);
  job_on(1)->checkpoints.load_weights("latest");
  EXPECT_ERROR(job_on(2)->checkpoints.load_weights("latest"), contract_mismatch,
               "model.frozen_weights was", "accept_changes");
  settings.accept_changes = {"model.frozen_weights"};
  const auto job = job_on(2);
  job->checkpoints.load_weights("latest");
  EXPECT_EQ(job->weight(), 1);
}

}  // namespace
}  // namespace stepkeep::test
