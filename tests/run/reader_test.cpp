#include "stepkeep/reader.hpp"

#include <cstring>
#include <future>
#include <numeric>

#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using Reading = WithRanks;

std::vector<float> values_of(const Tensor& tensor) {
  std::vector<float> values(tensor.bytes() / sizeof(float));
  tensor.read(0, std::as_writable_bytes(std::span(values)));
  return values;
}

float weight_in(Checkpoint checkpoint) {
  return values_of(checkpoint.read("model").tensors.at(0))[0];
}

/// The bytes that `work` gets from files, as the system counts them.
std::uint64_t bytes_read_by(const std::function<void()>& work) {
  const auto so_far = [] { return std::stoull(read_file("/proc/self/io").substr(sizeof "rchar")); };
  const auto before = so_far();
  work();
  return so_far() - before;
}

TEST_F(Reading, FindsEachCheckpointBesideATrainerAndWritesNothing) {
  Job job({.dir = dir, .every_steps = 1, .best_metric = "loss"});
  job.begin();
  job.train_to(2).checkpoints.on_evaluation(2, {{"loss", 0.5}});
  job.train_to(3).checkpoints.save(3, {.tag = "kept"});
  job.train_to(4).checkpoints.wait();
  const auto before = contents_of(dir);

  const Reader run(dir);
  EXPECT_EQ(run.list().size(), 5);
  EXPECT_EQ(weight_in(run.open()), 4);
  EXPECT_EQ(weight_in(run.open(1)), 1);
  EXPECT_EQ(weight_in(run.open("kept")), 3);
  const auto best = run.open("best");
  EXPECT_EQ(best.info().metrics.at("loss"), 0.5);
  EXPECT_TRUE(best.info().best);
  EXPECT_THAT(best.info().items, ElementsAre("model", "optimizer"));
  EXPECT_EQ(weight_in(Reader(folder_of(2)).open()), 2);
  EXPECT_EQ(weight_in(Reader(dir / "current.json").open()), 4);
  EXPECT_ERROR(std::ignore = run.open(7), not_found, "'7'");
  EXPECT_TRUE(contents_of(dir) == before);
  EXPECT_THAT(Reader(root / "absent").list(), IsEmpty());
  EXPECT_FALSE(fs::exists(root / "absent"));
}

TEST_F(Reading, JoinsSlicesKeepsTiesAndChoosesByNameAndRank) {
  launch(2, [&](const Rank& rank) {
    RankJob job(rank, {.dir = dir});
    job.model.add("rows", {2}, Role::parameter, static_cast<float>(rank.world.rank));
    job.model.part("rows").slice = {.whole = {4}, .offset = {2L * rank.world.rank}};
    job.model.tie("head", "weight");
    Toy expert;
    expert.add("w", {1});
    job.checkpoints.track("expert", expert, Sharing::per_rank);
    job.run_to(3);
  });
  auto checkpoint = Reader(dir).open();
  const auto chosen = checkpoint.read("model", {.names = {{"rows", "weight", "head"}}}).tensors;
  EXPECT_THAT(values_of(chosen.at(0)), ElementsAre(0, 0, 1, 1));
  EXPECT_EQ(chosen.at(1).access, chosen.at(2).access);
  EXPECT_EQ(checkpoint.read("rng").value, 3);
  EXPECT_EQ(checkpoint.read("rng", {.rank = 1}).value, 6);
  EXPECT_ERROR(checkpoint.read("expert"), invalid_use, "2 parts", "rank");
  EXPECT_ERROR(checkpoint.read("modle"), not_found, "holds expert, model");
  EXPECT_ERROR(checkpoint.read("model", {.names = {{"wieght"}}}), not_found, "'wieght'", "weight");
}

TEST_F(Reading, ParsesAnItemOnceForAllReadsByName) {
  Job job({.dir = dir});
  job.model.value = 7;
  for (int i = 0; i < 100; ++i)
    job.model.add(std::to_string(i), {1}, Role::parameter, static_cast<float>(i));
  job.run_to(1);
  auto checkpoint = Reader(dir).open();
  const auto bytes = bytes_read_by([&] {
    for (int i = 0; i < 100; ++i) {
      const bool with_value = i % 2 == 1;
      const auto state =
          checkpoint.read("model", {.names = {{std::to_string(i)}}, .with_value = with_value});
      EXPECT_EQ(state.value, with_value ? Json(7) : Json());
      EXPECT_THAT(values_of(state.tensors.at(0)), ElementsAre(i));
    }
  });
  EXPECT_LT(bytes, 3 * checkpoint.info().bytes);
}

TEST_F(Reading, CopiesManyTensorsAtOnceAndVerifiesThem) {
  Job job({.dir = dir});
  auto& large = job.model.add("large", {2'500'000});
  std::iota(large.begin(), large.end(), 0.F);
  job.run_to(1);
  std::vector<float> small(6);
  std::vector<std::byte> bytes(1 + sizeof(float) * large.size());
  const std::array<void*, 2> places{&bytes[1], small.data()};  // A place need not be aligned.
  const auto read = [&](std::size_t count) {
    auto checkpoint = Reader(dir).open();
    checkpoint.read_into(checkpoint.read("model", {.names = {{"large", "weight"}}}).tensors,
                         std::span(places).first(count));
  };
  read(2);
  EXPECT_EQ(std::memcmp(places[0], large.data(), bytes.size() - 1), 0);
  EXPECT_EQ(small[0], 1);
  EXPECT_ERROR(read(1), invalid_use, "1 place for 2 tensors");
  flip_a_bit(folder_of(1) / "model.safetensors");
  EXPECT_ERROR(read(2), checksum_mismatch, "model.safetensors");
}

TEST_F(Reading, AnOpenCheckpointOutlastsItsPruningAndATensorItsCheckpoint) {
  Job job({.dir = dir, .every_steps = 1, .keep_last = 1});
  job.begin();
  job.train_to(1).checkpoints.wait();
  std::optional checkpoint = Reader(dir).open();
  EXPECT_THAT(job.train_to(2).kept(), ElementsAre(2));
  const auto moment = checkpoint->read("optimizer").tensors.at(0);
  checkpoint.reset();
  EXPECT_EQ(values_of(moment)[0], -1);
}

TEST_F(Reading, DamageIsRefusedForItsItemAlone) {
  Job({.dir = dir}).run_to(1);
  flip_a_bit(folder_of(1) / "optimizer.safetensors");
  auto checkpoint = Reader(dir).open();
  EXPECT_ERROR(checkpoint.read("optimizer"), checksum_mismatch, "optimizer.safetensors");
  EXPECT_ERROR(checkpoint.read("optimizer"), checksum_mismatch, "optimizer.safetensors");
  EXPECT_EQ(weight_in(checkpoint), 1);
}

TEST_F(Reading, FollowingGoesThroughStopsAndRollbacksUntilTheRunFinishes) {
  auto next = Reader(dir).follow({.timeout_seconds = 0});
  const auto take = [&] {
    std::vector<Step> steps;
    while (const auto checkpoint = next()) steps.push_back(checkpoint->info().step);
    return steps;
  };
  EXPECT_THAT(take(), IsEmpty());
  Job({.dir = dir, .stop_after_seconds = 1e-9}).run_to(9);
  EXPECT_THAT(take(), ElementsAre(1));

  auto patient = std::async(std::launch::async, [wait = Reader(dir).follow()] {
    Step last = 0;
    while (const auto checkpoint = wait()) last = checkpoint->info().step;
    return last;
  });
  Job job({.dir = dir, .every_steps = 1});
  job.begin();
  job.train_to(3).checkpoints.wait();
  EXPECT_THAT(take(), ElementsAre(2, 3));
  job.step = job.checkpoints.rollback(2).step;
  job.train_to(4).checkpoints.on_train_end();
  EXPECT_THAT(take(), ElementsAre(3, 4));
  EXPECT_EQ(patient.get(), 4);

  next = Reader(dir).follow({.after = 2});
  EXPECT_THAT(take(), ElementsAre(3, 4));
  Job evaluator({.dir = dir});
  evaluator.checkpoints.on_evaluation(3, {{"loss", 1}});
  EXPECT_FALSE(Reader(dir).follow()());
}

TEST_F(Reading, FollowingReadsEachManifestAFewTimes) {
  Job({.dir = dir, .every_steps = 1}).run_to(15);
  const auto one_look = bytes_read_by([&] { std::ignore = Reader(dir).list(); });
  const auto all = bytes_read_by([&] {
    const auto next = Reader(dir).follow({.after = 0});
    for (Step step = 1; step <= 15; ++step) EXPECT_EQ(next().value().info().step, step);
  });
  EXPECT_LT(all, 10 * one_look);
}

TEST_F(Reading, AFollowerThatIsBehindSeesWhatHappensMeanwhile) {
  Job job({.dir = dir, .every_steps = 1, .on_existing = OnExisting::replace});
  job.begin();
  job.train_to(7).checkpoints.save(7, {.tag = "kept"});
  job.train_to(11).checkpoints.wait();
  const auto next = Reader(dir).follow({.after = 0, .timeout_seconds = 0});
  const auto step = [&] { return next().value().info().step; };
  EXPECT_EQ(step(), 1);
  EXPECT_EQ(step(), 2);
  fs::remove_all(folder_of(3));
  EXPECT_EQ(step(), 4);
  job.checkpoints.on_evaluation(5, {{"loss", 0.5}});
  job.checkpoints.wait();
  EXPECT_EQ(next().value().info().metrics.at("loss"), 0.5);
  flip_a_bit(folder_of(6) / "manifest.json");
  EXPECT_ERROR(next(), checksum_mismatch, "step-00000006");
  fs::remove_all(folder_of(6));
  job.checkpoints.save(11, {.tag = "kept"});
  job.checkpoints.wait();
  EXPECT_EQ(step(), 7);
  EXPECT_EQ(step(), 8);
  job.checkpoints.rollback(9);
  EXPECT_TRUE(next().value().info().latest);
  EXPECT_FALSE(next());
}

TEST_F(Reading, FollowingTellsOfEachDamagedCheckpointInItsTurnAndStillEnds) {
  Job({.dir = dir, .every_steps = 1}).run_to(5);
  for (const Step step : {1, 3, 5}) flip_a_bit(folder_of(step) / "manifest.json");
  const auto next = Reader(dir).follow({.after = 2});
  EXPECT_ERROR(next(), checksum_mismatch, "step-00000003");
  EXPECT_EQ(next().value().info().step, 4);
  EXPECT_ERROR(next(), checksum_mismatch, "step-00000005");
  EXPECT_FALSE(next());
  EXPECT_FALSE(Reader(dir).follow()());
}

TEST_F(Reading, FollowingTellsOfALastCheckpointThatIsGoneAndEnds) {
  Job({.dir = dir, .every_steps = 1}).run_to(2);
  fs::remove_all(folder_of(2));
  const auto next = Reader(dir).follow({.after = 1});
  EXPECT_ERROR(next(), file_list_mismatch, "has finished is gone");
  EXPECT_FALSE(next());
}

TEST_F(Reading, AnInterruptEndsTheWaitForARunThatHasBeenTakenUpAgain) {
  Job({.dir = dir}).run_to(1);
  Job again({.dir = dir});
  again.begin();
  Reader run(dir);
  const auto next = run.follow();
  run.set_interrupt([] { throw Error(ErrorCode::callback_failed, "Ctrl-C"); });
  EXPECT_ERROR(next(), callback_failed, "Ctrl-C");
}

TEST_F(Reading, AFolderOfExportsReadsAsARun) {
  Job({.dir = dir}).run_to(2).checkpoints.export_weights();
  EXPECT_EQ(weight_in(Reader(dir / "exports").open()), 2);
  Job job({.dir = dir / "exports"});
  job.checkpoints.load_weights("latest");
  EXPECT_EQ(job.weight(), 2);
}

}  // namespace
}  // namespace stepkeep::test
