#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

using TypedSettings = InScratchFolder;

Settings with(std::initializer_list<std::string_view> assignments) {
  Settings settings{.dir = "unused"};
  for (const auto assignment : assignments) settings.set(assignment);
  return settings;
}

TEST_F(TypedSettings, FileAsAnEditorOnWindowsSavesIt) {
  write_file(
      root / "settings.json",
      "\xEF\xBB\xBF{\r\n  // how often\r\n  \"every_steps\": 1e3, /* units */\r\n"
      "  \"every_seconds\": \"15m\", \"max_shard_bytes\": \"512MiB\",\r\n"
      "  \"on_existing\": \"Replace\", \"at_steps\": [1, \"2e1\",], \"resume\": 500,\r\n"
      "  \"export\": \"BF16\", \"keep_last\": null, \"signals\": \"SIGTERM\",\r\n}\r\n// end");
  Settings settings{.keep_last = 3, .keep_best = 2};
  settings.read(root / "settings.json");
  EXPECT_EQ(settings.every_steps, 1000);
  EXPECT_EQ(settings.every_seconds, 900);
  EXPECT_EQ(settings.max_shard_bytes, 512 << 20);
  EXPECT_EQ(settings.on_existing, OnExisting::replace);
  EXPECT_THAT(settings.at_steps, ElementsAre(1, 20));
  EXPECT_EQ(settings.resume, "500");
  EXPECT_EQ(settings.export_as, ExportType::bf16);
  EXPECT_EQ(settings.keep_last, std::nullopt);
  EXPECT_EQ(settings.keep_best, 2);
  EXPECT_THAT(settings.signals, ElementsAre("SIGTERM"));
}

TEST_F(TypedSettings, ValuesOnACommandLine) {
  EXPECT_EQ(with({"every_steps = 10_000"}).every_steps, 10000);
  EXPECT_EQ(with({"every_steps=2.5e3"}).every_steps, 2500);
  EXPECT_EQ(with({"every_steps=5", "every_steps=off"}).every_steps, std::nullopt);
  EXPECT_EQ(with({"max_shard_bytes=2GB"}).max_shard_bytes, 2'000'000'000);
  EXPECT_EQ(with({"max_staging_bytes=1.5 gib"}).max_staging_bytes, 3LL << 29);
  EXPECT_EQ(with({"stop_after_seconds=1h 30m"}).stop_after_seconds, 5400);
  EXPECT_EQ(with({"stop_after_seconds=23:50:00"}).stop_after_seconds, 85800);
  EXPECT_FALSE(with({"save_final=False"}).save_final);
  EXPECT_THAT(with({"skip=rng, optimizer"}).skip, ElementsAre("rng", "optimizer"));
  EXPECT_THAT(with({R"(skip=["rng"])"}).skip, ElementsAre("rng"));
  EXPECT_EQ(with({"dir=runs/lr=0.1"}).dir, "runs/lr=0.1");
  EXPECT_EQ(with({"export=f16", "export=off"}).export_as, ExportType::none);
  EXPECT_EQ(with({"pointer=none"}).pointer, "");
}

TEST_F(TypedSettings, UnknownKeyNamesTheNearest) {
  EXPECT_ERROR(with({"every_step=5"}), invalid_setting, "'every_step'", "'every_steps'");
  EXPECT_ERROR(with({"Keep-Last=5"}), invalid_setting, "'keep_last'");
  EXPECT_ERROR(with({"quiet"}), invalid_setting, "key=value");
}

TEST_F(TypedSettings, BadOrAmbiguousValueNamesKeyAndForm) {
  for (const auto* value : {"1.5", "1,000", "1.000", "-1", "ten", "1e30", "nan"}) {
    EXPECT_ERROR(with({std::string("every_steps=") + value}), invalid_setting, "every_steps", value,
                 "whole number");
  }
  EXPECT_ERROR(with({"at_steps=1,000"}), invalid_setting, "at_steps", "thousands");
  EXPECT_ERROR(with({"max_shard_bytes=2G"}), invalid_setting, "2GB or 512MiB");
  EXPECT_ERROR(with({"every_seconds=10:00"}), invalid_setting, "15m");
  EXPECT_ERROR(with({"mode=fast"}), invalid_setting, "async, sync");
}

TEST_F(TypedSettings, BadFileNamesItselfAndChangesNothing) {
  const auto file = root / "settings.json";
  Settings settings;
  const auto read = [&](std::string_view text) {
    write_file(file, text);
    settings.read(file);
  };
  EXPECT_ERROR(settings.read(file), invalid_setting, "settings.json", "No such file");
  EXPECT_ERROR(read("{\n\"threads\": 1\n\"mode\": 2}"), invalid_setting, "settings.json", "line 3");
  EXPECT_ERROR(read(R"({"threads": 1, "threads": 2})"), invalid_setting, "'threads' appears twice");
  EXPECT_ERROR(read(R"({"threads": 1, "mod": 2})"), invalid_setting, "settings.json", "'mode'");
  EXPECT_ERROR(read("[]"), invalid_setting, "object");
  EXPECT_EQ(settings.threads, std::nullopt);
}

TEST_F(TypedSettings, ContradictionsAreRefusedAtStartUp) {
  const auto start = [](std::initializer_list<std::string_view> assignments) {
    const Checkpointer checkpoints(with(assignments));
  };
  EXPECT_ERROR(start({"dir="}), invalid_setting, "dir is required");
  EXPECT_ERROR(start({"dir=gs://bucket/run"}), invalid_setting, "mounted");
  EXPECT_ERROR(start({"keep_best=1"}), invalid_setting, "best_metric");
  EXPECT_ERROR(start({"resume=best"}), invalid_setting, "best_metric");
  EXPECT_ERROR(start({"keep_last=0"}), invalid_setting, "keep_last");
  EXPECT_ERROR(start({"name=latest"}), invalid_setting, "{step}");
  EXPECT_ERROR(start({"name={epoch}-{step}"}), invalid_setting, "only field");
  EXPECT_ERROR(start({"name=../{step}"}), invalid_setting, "'/'");
  EXPECT_ERROR(start({"pointer=a/b"}), invalid_setting, "pointer", "'/'");
  EXPECT_ERROR(start({"signals=SIGKILL"}), invalid_setting, "SIGKILL", "SIGTERM");
  EXPECT_ERROR(start({"commit=marker", "on_existing=replace"}), invalid_setting, "commit=marker");
}

TEST_F(TypedSettings, DirWithSpacesAccentsAndATrailingSlashOutlivesAChangeOfFolder) {
  const auto before = fs::current_path();
  fs::current_path(root);
  Job job(with({"dir=mes modèles/run 1/", "name=ckpt {step:03d}-ü"}));
  fs::current_path(before);
  EXPECT_EQ(job.run_to(7).checkpoints.list()[0].path, root / "mes modèles/run 1/ckpt 007-ü");
}

}  // namespace
}  // namespace stepkeep::test
