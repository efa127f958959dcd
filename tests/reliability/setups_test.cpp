// Power cuts and failing calls where several threads write: in the background, on two ranks, and
// to a mirror. The order of their calls varies, so each run meets other moments too.

#include "base/text.hpp"
#include "reliability/cluster.hpp"
#include "reliability/effort.hpp"
#include "reliability/fingerprint.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

struct Deployment {
  std::string name;
  Mode mode = Mode::async;
  int ranks = 1;
  bool has_mirror = false;

  [[nodiscard]] Settings settings() const {
    return {.dir = run_folder,
            .every_steps = 1,
            .keep_last = 1,
            .on_world_change = OnWorldChange::reshard,
            .mode = mode,
            .threads = 1,
            .mirror = has_mirror ? "s3://bucket/run" : "",
            .timeout_seconds = 30};
  }
  friend std::ostream& operator<<(std::ostream& out, const Deployment& each) {
    return out << each.name;
  }
};

/// The newest steps that events have reported.
struct Promises {
  std::atomic<Step> committed = 0;
  std::atomic<Step> uploaded = 0;

  void hear(const Event& event) {
    if (event.kind == Kind::committed) committed = std::max<Step>(committed, event.step);
    if (event.kind == Kind::uploaded) uploaded = std::max<Step>(uploaded, event.step);
  }
};

class EveryDeployment : public ::testing::TestWithParam<Deployment> {
 protected:
  /// Returns the ranks' errors.
  std::vector<Error> train_to(Step last, Cluster& cluster) {
    std::mutex mutex;
    std::vector<Error> errors;
    launch(std::make_shared<MemoryStore>(), GetParam().ranks, [&](const Rank& rank) {
      RankJob job(rank, GetParam().settings(), cluster.environment());
      job.checkpoints.add_listener([&](const Event& event) { promises.hear(event); });
      try {
        job.Job::run_to(last);
      } catch (const Error& error) {
        job.checkpoints.on_failure();
        const std::scoped_lock guard(mutex);
        errors.push_back(error);
      }
    });
    return errors;
  }

  Storage after_one_step() {
    Cluster cluster({});
    EXPECT_THAT(train_to(1, cluster), IsEmpty());
    return cluster.storage();
  }

  /// All that is listed is whole, the run resumes no earlier than `promised`, and both tiers go on.
  static void audit(Storage storage, Step promised) {
    Cluster cluster(std::move(storage));
    auto settings = GetParam().settings();
    settings.skip = {"rng"};  // The ranks' own.
    Job job(settings, cluster.environment());
    for (const auto& info : job.checkpoints.list()) job.checkpoints.verify(info.path);
    EXPECT_GE(job.begin(), promised);
    EXPECT_EQ(job.weight(), job.step);
    job.train_to(job.step + 1).checkpoints.on_train_end();
    EXPECT_THAT(job.log(), Not(::testing::ContainsRegex("fell back|failed|set aside")));
    EXPECT_THAT(job.kept(), ElementsAre(job.step));
    EXPECT_EQ(cluster.cloud.folders().size(), GetParam().has_mirror ? 1 : 0);
  }

  Promises promises;
};

TEST_P(EveryDeployment, KeepsItsPromisesAfterAPowerCutAtAnyCall) {
  struct Moment {
    std::string name;
    Step committed;
    Step uploaded;
    Storage storage;
  };
  std::vector<Moment> moments;
  Cluster cluster(after_one_step());
  cluster.before = [&](auto call, const auto& path) {
    if (!Cluster::is_a_change(call)) return;
    moments.push_back({cat("before ", call, ' ', path), promises.committed, promises.uploaded,
                       cluster.storage()});
  };
  ASSERT_THAT(train_to(3, cluster), IsEmpty());
  moments.push_back({"at the end", 3, promises.uploaded, cluster.storage()});
  EXPECT_EQ(promises.uploaded, GetParam().has_mirror ? 3 : 0);

  std::set<std::tuple<std::size_t, Step, decltype(Storage::objects)>> audited;
  for (std::size_t i = 0; i < moments.size() && !HasFailure(); i += by_effort(9, 1, 1)) {
    const auto& [name, committed, uploaded, storage] = moments[i];
    SCOPED_TRACE(name);
    const auto audit_once = [&](const DiskState& disk, Step promised) {
      if (audited.emplace(fingerprint(disk), promised, moments[i].storage.objects).second) {
        audit({disk, moments[i].storage.objects}, promised);
      }
    };
    for (const auto& disk : storage.disk.after_power_cuts(by_effort(0, 0, 4)))
      audit_once(disk, committed);
    if (GetParam().has_mirror) audit_once({}, uploaded);  // The disk is lost too.
  }
  std::cout << moments.size() << " crash points, " << audited.size() << " states\n";
}

TEST_P(EveryDeployment, KeepsItsPromisesWhenAnyCallFails) {
  const auto start = after_one_step();
  for (int number = 0; !HasFailure(); number += by_effort(23, 1, 1)) {
    promises.committed = 1;
    promises.uploaded = GetParam().has_mirror ? 1 : 0;
    std::string fault;
    int countdown = number;
    Cluster cluster(start);
    cluster.before = [&](auto call, const std::string& path) {
      if (countdown-- != 0) return;
      fault = cat(call, ' ', path);
      if (path.starts_with("s3:")) throw Error(ErrorCode::io, "the request has failed");
      throw_errno(EIO);
    };
    const auto errors = train_to(2, cluster);
    if (fault.empty()) {
      std::cout << number << " calls\n";
      break;
    }
    SCOPED_TRACE(fault);
    const auto is_io = [](const Error& error) { return error.code() == ErrorCode::io; };
    EXPECT_TRUE(errors.empty() ? promises.committed == 2 : std::ranges::any_of(errors, is_io));
    const auto storage = cluster.storage();
    audit({storage.disk.only_synced(), storage.objects}, promises.committed);
    if (GetParam().has_mirror) audit({.objects = storage.objects}, promises.uploaded);
  }
}

INSTANTIATE_TEST_SUITE_P(
    , EveryDeployment,
    ::testing::Values(Deployment{.name = "Async"}, Deployment{.name = "TwoRanks", .ranks = 2},
                      Deployment{.name = "Mirror", .has_mirror = true},
                      Deployment{"OverlapOnTwoRanksWithAMirror", Mode::overlap, 2, true}),
    ::testing::PrintToStringParamName());

}  // namespace
}  // namespace stepkeep::test
