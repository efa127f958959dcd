// Jobs of several nodes, with a fast tier and a home on a disk or in a bucket. They are killed at
// each call, and lead random lives, against a record of what their events have promised.

#include "base/text.hpp"
#include "reliability/cluster.hpp"
#include "reliability/effort.hpp"
#include "support/core_test.hpp"
#include "support/memory_transport.hpp"

namespace stepkeep::test {
namespace {

/// What a job leaves behind.
struct Remains {
  Storage storage{};
  Step committed = 0;
  Step saved = 0;    ///< The same, with local saves.
  Step trained = 0;  ///< No later step can have been saved.

  void cut_the_power() { storage.disk = storage.disk.only_synced(); }
  void wipe(int node) {
    SimulatedDisk files(storage.disk);
    Disk(files).remove_tree(cat("/node-", node));
    storage.disk = files.state();
  }
};

class Tiers : public ::testing::TestWithParam<const char*> {
 protected:
  using Program = std::function<void(RankJob&)>;

  /// Runs a job with a rank on each of `nodes`, which must resume as `before` has promised. Returns
  /// what a kill would leave before each change, and last what is left at the end.
  std::vector<Remains> run(const Remains& before, const std::vector<int>& nodes,
                           const Program& program) {
    Cluster cluster(before.storage);
    std::vector<Remains> moments;
    Remains now = before;
    const auto record = [&] {
      moments.push_back({cluster.storage(), now.committed, now.saved, now.trained});
    };
    cluster.before = [&](std::string_view call, const std::string&) {
      if (Cluster::is_a_change(call)) record();
    };
    const auto hear = [&](const Event& event) {
      const std::scoped_lock guard(cluster.cloud.mutex);
      story += to_string(event) + '\n';
      if (event.kind == Kind::committed) now.committed = event.step;
      if (event.kind == Kind::committed || event.kind == Kind::saved_locally)
        now.saved = event.step;
    };
    Wires wires;
    launch(std::make_shared<MemoryStore>(), static_cast<int>(nodes.size()), [&](Rank rank) {
      rank.world.transport = wires.end_for(rank.world.rank);
      RankJob job(rank, settings_on(nodes[rank.world.rank]), cluster.environment());
      if (rank.is(0)) job.checkpoints.add_listener(hear);
      expect_as_promised(job, before);
      {
        const std::scoped_lock guard(cluster.cloud.mutex);
        now.trained = std::max(now.trained, job.step + most_steps);
      }
      program(job);
      rank.synchronize();
    });
    record();
    return moments;
  }

  static constexpr Step most_steps = 4;  ///< Of one job.
  std::string story;
  /// By step: the rollbacks before it was last trained. Each state holds its own as a value.
  std::map<Step, std::int64_t> rollbacks_before;
  std::int64_t rollbacks = 0;

  void train(RankJob& job, Step steps) {
    for (; steps > 0; --steps) {
      job.model.value = rollbacks;
      if (job.rank.is(0)) rollbacks_before[job.step + 1] = rollbacks;
      job.train_to(job.step + 1);
    }
  }

 private:
  static Settings settings_on(int node) {
    return {.dir = GetParam(),
            .every_steps = 3,
            .keep_last = 2,
            .mode = Mode::sync,
            .threads = 1,
            .local_dir = cat("/node-", node),
            .local_every_steps = 1};
  }

  void expect_as_promised(RankJob& job, const Remains& before) const {
    const auto step = job.begin();
    EXPECT_GE(step, before.saved);
    EXPECT_LE(step, before.trained);
    EXPECT_EQ(job.weight(), step);
    EXPECT_EQ(job.draws, step * (job.rank.world.rank + 1));
    if (step > 0) {
      EXPECT_EQ(job.model.value, rollbacks_before.at(step)) << "A rollback has abandoned it";
    }
    job.rank.synchronize();
  }
};

TEST_P(Tiers, KeepTheirPromisesAfterACrashAtAnyCallAndTheLossOfANode) {
  const auto moments = run({}, {0, 1}, [&](RankJob& job) {
    train(job, most_steps);
    job.checkpoints.on_train_end();
  });
  EXPECT_GT(moments.size(), 100);
  for (std::size_t i = 0; i < moments.size() && !HasFailure(); i += by_effort(13, 3, 1)) {
    auto crash = moments[i];
    if (i % 2 == 0) crash.cut_the_power();
    crash.wipe(static_cast<int>(i / 2 % 2));
    story.clear();
    run(crash, {1, 0}, [](RankJob& job) { job.checkpoints.on_train_end(); });
    EXPECT_FALSE(HasFailure()) << "call " << i << '\n' << story;
  }
}

TEST_P(Tiers, InARandomLifeAlwaysResumeAtAStepThatNoRollbackHasAbandoned) {
  for (unsigned seed = 0; seed < by_effort(1U, 5U, 500U) && !HasFailure(); ++seed) {
    std::mt19937 random(seed);
    std::vector nodes{0, 1, 2};
    Remains left;
    story.clear();
    for (int event = 0; event < 8 && !HasFailure(); ++event) {
      std::swap(nodes[0], nodes[pick(random, 0, 2)]);
      if (pick(random, 0, 4) == 0 && left.committed > 0) {
        const auto target = left.committed;
        left = run(left, nodes, [&](RankJob& job) { job.checkpoints.rollback(target); }).back();
        left.saved = left.trained = left.committed = target;
        ++rollbacks;
        continue;
      }
      const auto steps = pick(random, 1, most_steps);
      const auto moments = run(left, nodes, [&](RankJob& job) { train(job, steps); });
      const auto before = std::exchange(left, moments[random() % moments.size()]);
      if (pick(random, 0, 1) == 0) left.cut_the_power();
      // A lost copy is replaced by the next save, so until then one more loss may be too many.
      const auto losses = pick(random, 0, 2);
      for (int lost = 0; lost < losses; ++lost) left.wipe(nodes[lost]);
      if (losses > (left.saved > before.saved ? 1 : 0)) left.saved = left.committed;
      story += cat("killed, and ", losses, " nodes lost\n");
    }
    EXPECT_FALSE(HasFailure()) << "seed " << seed << '\n' << story;
  }
}

TEST(SheddingInABucket, LeavesEachCheckpointWholeOrShedAtAnyRequest) {
  const std::string address = "s3://bucket/run";
  for (Settings settings :
       {Settings{.dir = address}, Settings{.dir = run_folder, .mirror = address}}) {
    settings.every_steps = 1;
    settings.verify = Verify::sha256;
    Cluster cluster({});
    Job(settings, cluster.environment()).run_to(2);
    settings.keep_full_last = 2;
    std::vector<Storage> moments;
    cluster.before = [&](std::string_view call, const std::string& path) {
      if (Cluster::is_a_change(call) && path.starts_with("s3:step-00000001/"))
        moments.push_back(cluster.storage());
    };
    Job(settings, cluster.environment()).run_to(3);
    EXPECT_GE(moments.size(), 6);
    for (auto& moment : moments) {
      Cluster after(std::move(moment));
      const Checkpointer reader({.dir = address}, after.environment());
      for (const Step step : {1, 2, 3}) reader.verify(step);
      Job(settings, after.environment()).run_to(4);
      reader.verify(1);
      EXPECT_FALSE(after.cloud.objects.contains("step-00000001/optimizer.safetensors"));
      EXPECT_FALSE(after.cloud.objects.contains("step-00000001/.stepkeep-shedding"));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Tiers, ::testing::Values("/runs/lm", "s3://bucket/run"),
                         [](const auto& home) {
                           return home.index == 0 ? "OnADisk" : "InABucket";
                         });

}  // namespace
}  // namespace stepkeep::test
