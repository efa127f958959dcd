#include <csignal>

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

class Stopping : public InScratchFolder {
 protected:
  Settings settings{.dir = dir, .signals = {"SIGTERM", "usr1"}, .export_as = ExportType::bf16};

  static auto handler_of(int signal) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    return action.sa_handler;
  }
};

TEST_F(Stopping, SignalDuringALongEvaluationSavesOnceDurably) {
  Job job(settings);
  job.begin();
  EXPECT_FALSE(job.train_to(3).checkpoints.poll().stop);
  std::raise(SIGTERM);
  EXPECT_TRUE(job.checkpoints.poll().stop);
  EXPECT_THAT(steps_in(job.checkpoints), ElementsAre(3));
  EXPECT_TRUE(job.checkpoints.poll().stop);
  job.checkpoints.on_train_end();
  EXPECT_THAT(job.committed(), ElementsAre(3));
  EXPECT_FALSE(fs::exists(dir / "exports")) << "a stop is not a finish";
}

TEST_F(Stopping, SignalInMidUpdateWaitsForTheUpdatesEnd) {
  Job job(settings);
  job.begin();
  job.train_to(3);
  std::raise(SIGUSR1);
  EXPECT_FALSE(job.checkpoints.on_step_end(3).stop);
  EXPECT_TRUE(job.update().stop);
  EXPECT_THAT(job.committed(), ElementsAre(4));
}

TEST_F(Stopping, SignalAtAnEvaluationBeforeItsStepsEndWaitsForThatEnd) {
  Job job(settings);
  job.begin();
  job.train_to(3);
  std::raise(SIGTERM);
  EXPECT_FALSE(job.checkpoints.on_evaluation(4, {{"loss", 1}}).stop);
  EXPECT_TRUE(job.checkpoints.on_step_end(4).stop);
  EXPECT_THAT(job.committed(), ElementsAre(4));
}

TEST_F(Stopping, HandlersAreInstalledOnlyOnRequestAndPutBack) {
  const auto earlier = std::signal(SIGUSR1, SIG_IGN);
  Job plain({.dir = root / "plain"});
  plain.begin();
  Job first(settings);
  EXPECT_EQ(handler_of(SIGUSR1), SIG_IGN);
  first.begin();
  settings.dir = root / "second";
  Job second(settings);
  second.begin();
  first.checkpoints.on_train_end();
  std::raise(SIGUSR1);
  EXPECT_TRUE(second.update().stop);
  EXPECT_FALSE(plain.update().stop);
  second.checkpoints.on_failure();
  plain.checkpoints.on_failure();
  EXPECT_EQ(std::signal(SIGUSR1, earlier), SIG_IGN);
  EXPECT_EQ(handler_of(SIGTERM), SIG_DFL);
}

TEST_F(Stopping, FailureHookFinishesTheSaveInFlightAndPublishesNothingElse) {
  Job job({.dir = dir, .at_steps = {2}});
  job.begin();
  job.train_to(3).checkpoints.on_failure();
  EXPECT_THAT(steps_in(job.checkpoints), ElementsAre(2));
  job.checkpoints.on_train_end();
  EXPECT_THAT(job.kept(), ElementsAre(2));
}

TEST_F(Stopping, StartingAgainOnTrainedStateWithoutACheckpointIsRefused) {
  Job job({.dir = dir});
  job.begin();
  job.train_to(7).checkpoints.on_failure();
  EXPECT_ERROR(job.begin(), invalid_use, "trained already");
}

TEST_F(Stopping, AStepsAnswerToStopHasItDurableAndMustBeObeyed) {
  Job job(settings);
  job.begin();
  std::raise(SIGTERM);
  EXPECT_TRUE(job.checkpoints.on_epoch_end().stop);
  EXPECT_TRUE(job.update().stop);
  EXPECT_THAT(steps_in(job.checkpoints), ElementsAre(1));
  EXPECT_ERROR(job.update(), invalid_use, "at step 1, but the loop has trained on");
  EXPECT_THAT(job.kept(), ElementsAre(1));
}

TEST_F(Stopping, SignalAfterTheLastHookAndAnEndInMidAccumulationAreReported) {
  Job job(settings);
  job.begin();
  job.train_to(3).checkpoints.on_step_end(3);
  std::raise(SIGTERM);
  job.checkpoints.on_train_end();
  EXPECT_THAT(job.log(), HasSubstr("between two micro-batches"));
  EXPECT_THAT(job.log(), HasSubstr("signal to stop was caught"));
}

TEST_F(Stopping, LoopThatSavesByItselfAndReportsNoStepsStillStopsAndFinishes) {
  Job job(settings);
  job.begin();
  job.checkpoints.save(10);
  job.checkpoints.on_train_end();
  EXPECT_TRUE(fs::exists(dir / "exports/step-00000010-bf16"));
  job.begin();
  job.checkpoints.save(20);
  std::raise(SIGTERM);
  EXPECT_TRUE(job.checkpoints.poll().stop);
  EXPECT_TRUE(job.checkpoints.on_step_end(20).stop) << "the step's first end is no micro-batch";
  EXPECT_THAT(job.committed(), ElementsAre(10, 20));
}

TEST_F(Stopping, TrainEndInTheMiddleOfAnUpdateIsAnError) {
  Job job({.dir = dir});
  job.begin();
  job.train_to(3).checkpoints.on_before_optimizer_step();
  EXPECT_ERROR(job.checkpoints.on_train_end(), invalid_use, "on_step_end has not ended it");
  EXPECT_THAT(job.kept(), IsEmpty());
}

}  // namespace
}  // namespace stepkeep::test
