#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using Tracking = InScratchFolder;

TEST_F(Tracking, PlainValuesProgressAndMetadataComeBack) {
  std::uint64_t tokens = std::numeric_limits<std::uint64_t>::max();
  double best = HUGE_VAL;
  std::map<std::string, std::vector<double>> history{{"größe", {0.1, 1e-300}}};
  Checkpointer checkpoints({.dir = dir, .mode = Mode::sync, .quiet = true});
  checkpoints.track("tokens", tokens);
  checkpoints.track("best", best);
  checkpoints.track("history", history);
  checkpoints.set_progress({{"shard", 3}});
  checkpoints.set_metadata({{"git", "abc"}});
  checkpoints.save(1);
  const auto saved =
      std::tuple(std::exchange(tokens, 0), std::exchange(best, 0), std::exchange(history, {}));
  const auto start = checkpoints.restore();
  EXPECT_EQ(std::tie(tokens, best, history), saved);
  EXPECT_EQ(dump_json(start.progress), R"({"shard":3})");
  EXPECT_EQ(dump_json(start.metadata), R"({"git":"abc"})");
}

TEST_F(Tracking, ItemThatFailsAtAnyCaptureIsNotTracked) {
  struct Flaky : Stateful {
    int captures_left = 0;
    State capture() override {
      if (captures_left-- == 0) throw std::runtime_error("interrupted");
      return {};
    }
  };
  for (int good_captures = 0; good_captures < 3; ++good_captures) {
    Checkpointer checkpoints({.dir = dir, .trainable_only = true, .quiet = true});
    const auto item = std::make_shared<Flaky>();
    item->captures_left = good_captures;
    try {
      checkpoints.track("model", item);
      EXPECT_GT(good_captures, 0);
    } catch (const Error&) {
      EXPECT_NO_THROW(checkpoints.track("model", item));
    }
  }
}

TEST_F(Tracking, ValueOfAnotherTypeChangesNothing) {
  {
    Job job({.dir = dir});
    std::string note = "text";
    job.checkpoints.track("note", note);
    job.run_to(2);
  }
  Job job({.dir = dir});
  int note = 0;
  job.checkpoints.track("note", note);
  EXPECT_ERROR(job.begin(), state_mismatch, "'note'");
  EXPECT_EQ(job.weight(), 0);
}

TEST_F(Tracking, WhatCannotBeStoredIsRefusedByNameWhenItIsTracked) {
  Job job({.dir = dir});
  Toy toy;
  for (const auto* name : {"model", "../up", "a.b", "", "manifest"}) {
    EXPECT_ERROR(job.checkpoints.track(name, toy), invalid_use, name);
  }
  toy.add("__metadata__", {1});
  EXPECT_ERROR(job.checkpoints.track("toy", toy), unsupported, "'toy'", "__metadata__");
  toy.parts[0].name = "twice";
  toy.add("twice", {1});
  EXPECT_ERROR(job.checkpoints.track("toy", toy), invalid_use, "'twice'");
  Json bytes = "\xff";
  EXPECT_ERROR(job.checkpoints.track("bytes", bytes), unsupported, "'bytes'", "UTF-8");
}

TEST_F(Tracking, NothingTrackedOrAMisspeltSkipIsRefusedAtStartUp) {
  EXPECT_ERROR(Checkpointer({.dir = dir}).on_train_begin(), invalid_use, "track");
  EXPECT_ERROR(Job({.dir = dir, .skip = {"optimiser"}}).begin(), invalid_setting, "'optimiser'",
               "model, optimizer");
}

TEST_F(Tracking, SaveWithoutAnEnginesFilesIsNotResumedAndPushesNothingOut) {
  Job job({.dir = dir, .keep_last = 1});
  job.checkpoints.track_writer("engine",
                               [](const fs::path& folder) { write_file(folder / "e", "e"); });
  job.checkpoints.save(100);
  job.checkpoints.save(150, {.skip = {{"engine"}}});
  EXPECT_THAT(job.kept(), ElementsAre(100, 150));
  EXPECT_EQ(job.begin(), 100);
  EXPECT_THAT(job.log(), HasSubstr("lacks the files of 'engine'"));
}

TEST_F(Tracking, FilesAndFoldersAreCopiedAsTheyWereAtTheSave) {
  write_file(root / "blob", "vocabulary");
  write_file(root / "tokenizer/sub dir/empty", "");
  fs::create_symlink(root / "blob", root / "tokenizer/vocab.txt");
  write_file(root / "stats.json", "{}");
  Job job({.dir = dir});
  job.checkpoints.track_files("tokenizer", root / "tokenizer");
  job.checkpoints.track_files("norm", root / "stats.json");
  const auto path = job.checkpoints.save(1);
  write_file(root / "blob", "changed");
  job.checkpoints.wait();
  EXPECT_EQ(read_file(path / "assets/tokenizer/vocab.txt"), "vocabulary");
  EXPECT_EQ(read_file(path / "assets/tokenizer/sub dir/empty"), "");
  job.checkpoints.restore();
  EXPECT_EQ(read_file(root / "blob"), "changed");
  flip_a_bit(path / "assets/norm/stats.json");
  EXPECT_ERROR(job.checkpoints.verify(), checksum_mismatch, "assets/norm/stats.json");
}

TEST_F(Tracking, FolderThatIsMissingOrHoldsTheRunIsRefused) {
  Job job({.dir = dir});
  EXPECT_ERROR(job.checkpoints.track_files("a", root / "absent"), not_found, "absent");
  EXPECT_ERROR(job.checkpoints.track_files("a", root), invalid_use, "run folder lies inside");
}

TEST_F(Tracking, OutsideEngineWritesBeforeThePublishAndItsFailureLeavesNothing) {
  Job job({.dir = dir, .mode = Mode::sync});
  std::string file = "engine/rank0.bin";
  job.checkpoints.track_writer("engine", [&](const fs::path& folder) {
    EXPECT_THAT(steps_in(job.checkpoints), IsEmpty());
    write_file(folder / file, "state");
    if (file == "crash") throw std::runtime_error("engine broke");
  });
  const auto fails_cleanly = [&](const std::string& name, ErrorCode code, const std::string& word) {
    file = name;
    EXPECT_TRUE(fails([&] { job.checkpoints.save(1); }, code, {word}));
    EXPECT_THAT(names_in(dir), ElementsAre(".stepkeep-journal.json", ".stepkeep-lock"));
  };
  fails_cleanly("crash", ErrorCode::callback_failed, "engine broke");
  fails_cleanly("model.safetensors", ErrorCode::io, "model.safetensors: File exists");
  fails_cleanly("manifest.json", ErrorCode::io, "manifest.json: File exists");
  fails_cleanly("two\nlines", ErrorCode::unsupported, "two\\x0alines");
  file = "engine/rank0.bin";
  EXPECT_THAT(read_file(job.checkpoints.save(1) / "XXH128SUMS"), HasSubstr("  engine/rank0.bin\n"));
}

TEST_F(Tracking, TagsNameTheFolderAndCannotLeaveTheRun) {
  Job job({.dir = dir, .pointer = "newest.txt", .mode = Mode::sync});
  EXPECT_EQ(job.checkpoints.save(4, {.tag = "après warm-up"}), dir / "après warm-up");
  EXPECT_EQ(read_file(dir / "newest.txt"), "après warm-up\n");
  EXPECT_EQ(job.checkpoints.restore("après warm-up").step, 4);
  for (const auto* tag : {"a/b", "..", "exports", "Best", "newest.txt", "\x1b[2J"}) {
    EXPECT_ERROR(job.checkpoints.save(5, {.tag = tag}), invalid_use, "cannot name a checkpoint");
  }
}

TEST_F(Tracking, EventsComeInOrderOnTheCallersThread) {
  Job job({.dir = dir, .every_steps = 1, .keep_last = 1});
  job.checkpoints.add_listener([caller = std::this_thread::get_id()](const Event&) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
  });
  job.run_to(2);
  std::vector<Kind> kinds;
  kinds.reserve(job.events.size());
  for (const auto& event : job.events) kinds.push_back(event.kind);
  ASSERT_THAT(kinds, ElementsAre(Kind::started, Kind::committed, Kind::started, Kind::committed,
                                 Kind::pruned));
  EXPECT_EQ(job.events[3].path, dir / "step-00000002");
  EXPECT_EQ(job.events[3].bytes, job.checkpoints.list()[0].bytes);
  EXPECT_GT(job.events[3].seconds, 0);
}

TEST_F(Tracking, DefaultListenerPrintsOneLineUnlessQuiet) {
  for (const bool quiet : {false, true}) {
    Checkpointer checkpoints({.dir = dir, .mode = Mode::sync, .quiet = quiet});
    int value = 1;
    checkpoints.track("value", value);
    ::testing::internal::CaptureStderr();
    checkpoints.save(quiet ? 2 : 1);
    EXPECT_THAT(::testing::internal::GetCapturedStderr(),
                ::testing::MatchesRegex(quiet ? "" : "stepkeep: committed step 1 [^\n]*\n"));
  }
}

TEST_F(Tracking, AnAssetsNameMayHaveSlashesAndStaysInsideTheCheckpoint) {
  write_file(root / "stats.json", "{}");
  Job job({.dir = dir});
  for (const auto* name : {"org/data-set", "org/v1.5/b"})
    job.checkpoints.track_files(name, root / "stats.json");
  for (const auto* name : {"../a", "/a", "a//b", "a/", "org/../..", "org", "org/data-set/c"}) {
    EXPECT_ERROR(job.checkpoints.track_files(name, root / "stats.json"), invalid_use,
                 "cannot track");
  }
  job.run_to(1).checkpoints.verify();
  EXPECT_EQ(read_file(dir / "step-00000001/assets/org/data-set/stats.json"), "{}");
  EXPECT_EQ(read_file(dir / "step-00000001/assets/org/v1.5/b/stats.json"), "{}");
}

TEST_F(Tracking, AValueThatNoApplyTakesOverFailsTheRestoreOnceItHasChanged) {
  struct Forgetful : Stateful {
    int count = 1;
    State capture() override { return {.value = {{"count", count}}}; }
  } item;
  Checkpointer checkpoints({.dir = dir, .quiet = true});
  checkpoints.track("item", item);
  checkpoints.save(1);
  checkpoints.restore();
  item.count = 0;
  EXPECT_ERROR(checkpoints.restore(), state_mismatch, "value.count", "apply");
}

using CompanionItem = InScratchFolder;

TEST_F(CompanionItem, ThatDoesNotFitIsRefusedUnlessSkipped) {
  struct WithGenerators : Toy {
    std::shared_ptr<Toy> generators = std::make_shared<Toy>();
    std::vector<NamedItem> companion_items() override { return {{"rng", generators}}; }
  };
  const auto job_with = [&](WithGenerators& toy, Step devices) {
    auto job = std::make_unique<Job>(Settings{.dir = dir});
    toy.generators->add("state", {devices}, Role::other);
    job->checkpoints.track("toy", toy);
    return job;
  };
  WithGenerators eight;
  WithGenerators one;
  job_with(eight, 8)->run_to(2);
  const auto job = job_with(one, 1);
  EXPECT_ERROR(job->checkpoints.restore(), state_mismatch, "the item 'rng'", "skip=rng");
  job->checkpoints.restore("latest", {.skip = std::vector<std::string>{"rng"}});
  EXPECT_EQ(job->weight(), 2);
}

}  // namespace
}  // namespace stepkeep::test
