#include <cmath>

#include "cli/command.hpp"

namespace stepkeep::test {
namespace {

/// Two runs, each of which saves its state once.
struct Diff : Command {
  Json compare(int status, Words words = {"diff", "a", "b"}) {
    for (auto* job : {&a, &b}) {
      job->checkpoints.save(1);
      job->checkpoints.wait();
    }
    return json_of(std::move(words), status);
  }

  Job a{{.dir = root / "a", .on_nan = OnNan::flag}};
  Job b{{.dir = root / "b", .on_nan = OnNan::flag}};
};

Words fields_of(const Json& result) {
  Words lines;
  for (const auto& field : result.at("fields").as_array()) {
    auto& line = lines.emplace_back();
    for (const auto* key : {"kind", "name", "left", "right"}) {
      line += (line.empty() ? "" : " | ") + std::string(field.at(key).as_string());
    }
  }
  return lines;
}

TEST_F(Diff, EqualStateIsEqualWhateverItsMetadata) {
  a.checkpoints.set_metadata("one host");
  a.weight() = NAN;
  b.weight() = -NAN;
  const auto result = compare(0);
  EXPECT_EQ(result.at("equal"), true);
  EXPECT_EQ(result.at("tensors_compared"), 2);
}

TEST_F(Diff, FindsTheLargestDifferenceInAnyBlockAndCountsNanApart) {
  auto& left = a.model.add("large", {1'100'000});
  auto& right = b.model.add("large", {1'100'000});
  left[0] = NAN;
  left[1] = right[1] = INFINITY;
  left[2] = -0.0F;
  right[3] = 0.5;
  right.back() = -2.5;
  b.weight() = 1;
  const auto result = compare(1);
  EXPECT_EQ(dump_json(result.at("tensors").at(0)),
            R"({"name":"model.large","elements":1100000,"changed":4,"nan":1,)"
            R"("largest_difference":2.5})");
  EXPECT_THAT(stepkeep({"diff", "a", "b"}).out,
              HasSubstr("2 of 3 tensors changed; the largest difference is 2.5, in model.large"));
}

TEST_F(Diff, ListsContractsValuesItemsTypesAndFiles) {
  a.checkpoints.pin_contract({{"batch", 32}, {"rate", 1}});
  b.checkpoints.pin_contract({{"rate", 1.0}, {"batch", 64}});
  b.checkpoints.set_progress(7);
  a.optimizer.value = boost::json::object{{"beta", 0.9}};
  b.model.part("weight").shape = {3, 2};
  b.model.add("bias", {2});
  int seed = 0;
  a.checkpoints.track("rng", seed);
  b.checkpoints.track_writer("engine", [](const fs::path& to) { write_file(to / "empty", ""); });
  EXPECT_THAT(
      fields_of(compare(1)),
      ElementsAre("contract | batch | 32 | 64", "value | progress | null | 7",
                  "tensor | model.weight | F32 [2, 3] | F32 [3, 2]",
                  "tensor | model.bias | absent | F32 [2]", "value | optimizer.beta | 0.9 | absent",
                  "item | rng | present | absent", HasSubstr("file | empty | absent | 99aa06d3")));
}

TEST_F(Diff, EqualFilesAreEqualAcrossFormats) {
  const auto old = fs::path(STEPKEEP_TESTS_DIR) / "format/version-1/step-00000003";
  a.checkpoints.track_writer("words", [&](const fs::path& to) {
    write_file(to / "assets/vocabulary/words.txt", read_file(old / "assets/vocabulary/words.txt"));
  });
  EXPECT_THAT(fields_of(compare(1, {"diff", "a", old})), ::testing::Each(Not(HasSubstr("words"))));
}

TEST_F(Diff, ComparesUnknownDtypesByBytesAndRanksOnlyFloats) {
  struct Scales : Stateful {
    std::vector<std::uint8_t> bytes{1, 2, 3};
    State capture() override {
      return {
          .tensors = {{.name = "f8", .dtype = DType::f8_e4m3, .shape = {3}, .data = bytes.data()},
                      {.name = "u8", .dtype = DType::u8, .shape = {3}, .data = bytes.data()}}};
    }
  };
  Scales left;
  Scales right;
  right.bytes[1] = 9;
  a.checkpoints.track("scales", left);
  b.checkpoints.track("scales", right);
  const auto result = compare(1);
  EXPECT_EQ(result.at_pointer("/tensors/0/changed"), 1);
  EXPECT_EQ(result.at_pointer("/tensors/0/largest_difference"), nullptr);
  EXPECT_EQ(result.at_pointer("/tensors/1/largest_difference"), 7.0);
  EXPECT_EQ(result.at("largest_difference"), nullptr);
}

TEST_F(Diff, ComparesOneItemOrAPlainFile) {
  b.optimizer["weight.moment"][0] = 1;
  a.model.value = b.model.value = 3;
  EXPECT_EQ(compare(0, {"diff", "a", "b", "--item", "model"}).at("tensors_compared"), 1);
  EXPECT_TRUE(refused(stepkeep({"diff", "a", "b", "--item=mdl"}), 2, {"mdl", "model, optimizer"}));

  fs::copy_file(root / "a/step-00000001/model.safetensors", root / "plain.safetensors");
  EXPECT_EQ(json_of({"diff", "plain.safetensors", "b"}).at("tensors_compared"), 1);
  EXPECT_EQ(json_of({"diff", "plain.safetensors", "plain.safetensors"}).at("equal"), true);
  write_file(root / "plain.safetensors", "no header");
  EXPECT_EQ(json_of({"diff", "a", "plain.safetensors"}, 1).at("error"), "malformed");
}

TEST_F(Diff, TakesAPeftAdapterForTheModel) {
  compare(0);
  fs::create_directory(root / "final");
  const auto adapter = root / "final/adapter_model.safetensors";
  fs::copy_file(root / "a/step-00000001/model.safetensors", adapter);
  write_file(root / "final/adapter_config.json", "{}");
  Checkpointer lora({.dir = root / "lora", .quiet = true});
  b.weight() = 7;
  lora.track("trainable", b.model);
  lora.track_writer("adapter", [&](const fs::path& to) { fs::copy(root / "final", to); });
  lora.save(1);
  lora.wait();
  json_of({"export", "lora", "latest", "--to", "export"});

  for (const auto& words : {Words{"diff", "lora", "final"},
                            {"diff", "export", "final/adapter_model.safetensors"},
                            {"diff", "lora", "export", "--item", "model"}}) {
    EXPECT_EQ(json_of(words).at("tensors_compared"), 1);
  }
  EXPECT_THAT(stepkeep({"diff", "lora", "export"}).out, Not(HasSubstr("0 tensors")));
}

TEST_F(Diff, ComparesTwoCheckpointsOfARunAndTellsDamageFromDifference) {
  train();
  EXPECT_EQ(json_of({"diff", "10", "latest", "--in", "run"}, 1).at("largest_difference"), 30.0);
  flip_a_bit(folder(10) / "model.safetensors");
  EXPECT_EQ(json_of({"diff", "10", "latest", "--in", "run"}, 1).at("error"), "checksum_mismatch");
}

TEST_F(Diff, FindsDamageInLargeTensorsWhetherItComparesThemOrNot) {
  a.model.add("large", {1'100'000});
  compare(1);
  flip_a_bit(root / "a/step-00000001/model.safetensors");
  for (const auto& words :
       {Words{"diff", "a", "a"}, {"diff", "a", "b"}, {"diff", "b", "a", "--item=model"}}) {
    EXPECT_EQ(json_of(words, 1).at("error"), "checksum_mismatch");
  }
}

TEST_F(Diff, EndsWithTheValueThatDiffers) {
  a.optimizer.value = parse_json(R"({"groups": [{"lr": 0.5}]})", "a");
  b.optimizer.value = parse_json(R"({"groups": [{"lr": 0.25}]})", "b");
  compare(1);
  EXPECT_THAT(stepkeep({"diff", "a", "b"}).out,
              AllOf(::testing::EndsWith("different: optimizer.groups[0].lr is 0.5 on the left and "
                                        "0.25 on the right\n"),
                    Not(HasSubstr("0 of 2"))));
}

}  // namespace
}  // namespace stepkeep::test
