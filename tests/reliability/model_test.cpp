// Random lives of one run, on one host or two, against an oracle that knows only the raw files.

#include "base/text.hpp"
#include "reliability/cluster.hpp"
#include "reliability/effort.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

/// Orders checkpoints. Each holds its own as the model's JSON value.
struct Mark {
  std::int64_t rollbacks = 0;  ///< Before it was saved.
  Step step = 0;

  auto operator<=>(const Mark&) const = default;
};

Mark mark_in(const Json& value) { return {value.at(0).as_int64(), value.at(1).as_int64()}; }

constexpr std::string_view ruined = "ruined";

/// A committed checkpoint's folder, in either tier.
struct Copy {
  std::string folder;
  Mark mark;
  bool is_damaged;
};

template <class Files>
std::vector<Copy> copies_in(const Files& files) {
  std::vector<Copy> copies;
  for (const auto& [path, text] : files) {
    if (!path.ends_with("/SHA256SUMS") || text == "closed\n") continue;
    if (path.find("/.") != std::string::npos || path.find("set-aside") != std::string::npos)
      continue;
    const auto folder = path.substr(0, path.rfind('/') + 1);
    copies.push_back({folder, mark_in(parse_json(files.at(folder + "model.json"), folder)),
                      files.at(folder + "model.safetensors").ends_with(ruined)});
  }
  return copies;
}

class Life {
 public:
  Life(unsigned seed, int hosts) : random_(seed), disks_(hosts) {}

  std::string story;

  void live() {
    train(0, false);
    for (int event = 0; event < 14 && !::testing::Test::HasFailure(); ++event) {
      const auto host = pick(random_, 0, static_cast<int>(disks_.size()) - 1);
      const auto action = pick(random_, 0, 9);
      story += cat("\nhost ", host, ": ");
      if (action == 0) wipe(host);
      if (action == 1 || action == 2) damage(host, action == 2);
      if (!newest(all_copies(host))) {
        expect_a_refusal(host);
        return;
      }
      if (action == 3) roll_back(host);
      if (action > 3) train(host, action > 6);
    }
  }

 private:
  // The oracle.

  [[nodiscard]] bool is_usable(const Copy& copy) const {
    const auto later = std::span(rollback_targets_).subspan(copy.mark.rollbacks);
    return !copy.is_damaged &&
           std::ranges::none_of(later, [&](auto target) { return copy.mark > target; });
  }
  [[nodiscard]] std::optional<Mark> newest(const std::vector<Copy>& copies) const {
    std::optional<Mark> found;
    for (const auto& copy : copies) {
      if (is_usable(copy)) found = std::max(found, std::optional(copy.mark));
    }
    return found;
  }
  [[nodiscard]] std::vector<Copy> all_copies(int host) const {
    auto copies = copies_in(disks_[host].contents());
    std::ranges::copy(copies_in(objects_), std::back_inserter(copies));
    return copies;
  }

  // What happens.

  Settings settings() {
    return {.dir = run_folder,
            .every_steps = 1,
            .keep_last = pick(random_, 2, 4),
            .threads = 1,
            .mirror = "s3://bucket/run"};
  }

  void train(int host, bool is_killed) {
    const auto expected = newest(all_copies(host)).value_or(Mark{});
    const auto in_bucket = newest(copies_in(objects_));
    Cluster cluster({disks_[host], objects_});
    std::optional<Storage> at_the_kill;
    cluster.before = [&, countdown = is_killed ? pick(random_, 0, 90) : -1](auto call,
                                                                            const auto&) mutable {
      if (Cluster::is_a_change(call) && countdown-- == 0) at_the_kill = cluster.storage();
    };
    auto own = settings();
    if (pick(random_, 0, 3) == 0) own.stop_after_seconds = 1e-9;
    Job job(own, cluster.environment());
    EXPECT_EQ(job.begin(), expected.step);
    EXPECT_TRUE(job.step == 0 || mark_in(job.model.value) == expected);
    EXPECT_EQ(job.weight(), job.step);
    for (auto steps = pick(random_, 1, 4); steps > 0; --steps) {
      job.model.value = {rollback_targets_.size(), job.step + 1};
      if (job.update().stop) break;
    }
    job.checkpoints.on_train_end();
    story += cat(at_the_kill ? "killed in\n" : "\n", job.log());

    const auto left = at_the_kill.value_or(cluster.storage());
    disks_[host] = at_the_kill && pick(random_, 0, 1) == 0 ? left.disk.only_synced() : left.disk;
    objects_ = left.objects;
    const Mark last{std::ssize(rollback_targets_), job.step};
    EXPECT_GE(newest(all_copies(host)), at_the_kill ? expected : last);
    EXPECT_GE(newest(copies_in(objects_)), at_the_kill ? in_bucket : last);
  }

  void roll_back(int host) {
    const auto copies = all_copies(host);
    const auto& target = copies[pick(random_, 0, static_cast<int>(copies.size()) - 1)];
    const auto is_a_rival = [&](const Copy& copy) {
      return copy.mark.step == target.mark.step && (!is_usable(copy) || copy.mark != target.mark);
    };
    if (std::ranges::any_of(copies, is_a_rival)) return;
    Cluster cluster({disks_[host], objects_});
    {
      Job job(settings(), cluster.environment());
      job.checkpoints.rollback(target.mark.step);
      EXPECT_EQ(mark_in(job.model.value), target.mark);
      story += cat("rolled back\n", job.log());
    }
    rollback_targets_.push_back(target.mark);
    disks_[host] = cluster.storage().disk;
    objects_ = cluster.storage().objects;
  }

  void damage(int host, bool in_bucket) {
    const auto copies = in_bucket ? copies_in(objects_) : copies_in(disks_[host].contents());
    if (copies.empty()) return;
    const auto path = std::ranges::max(copies, {}, &Copy::mark).folder + "model.safetensors";
    const auto ruin = [](std::string text) {
      return text.replace(text.size() - ruined.size(), ruined.size(), ruined);
    };
    story += cat("damaged ", path);
    if (in_bucket) {
      objects_[path] = ruin(objects_[path]);
      return;
    }
    SimulatedDisk files(disks_[host]);
    Disk(files).replace_file(path, ruin(Disk(files).read_text(path, 1000)));
    disks_[host] = files.state();
  }

  void wipe(int host) {
    story += "wiped";
    disks_[host] = {};
  }

  void expect_a_refusal(int host) {
    Cluster cluster({disks_[host], objects_});
    EXPECT_ERROR(Job(settings(), cluster.environment()).begin(), none_usable);
  }

  std::mt19937 random_;
  std::vector<DiskState> disks_;
  std::map<std::string, std::string> objects_;
  std::vector<Mark> rollback_targets_;
};

using ARandomLife = ::testing::TestWithParam<int>;

TEST_P(ARandomLife, AlwaysResumesAtTheNewestGoodCheckpointThatNoRollbackHasAbandoned) {
  for (unsigned seed = 0; seed < by_effort(10U, 150U, 5000U) && !HasFailure(); ++seed) {
    Life life(seed, GetParam());
    EXPECT_NO_THROW(life.live());
    EXPECT_FALSE(HasFailure()) << "seed " << seed << life.story;
  }
}

INSTANTIATE_TEST_SUITE_P(Hosts, ARandomLife, ::testing::Values(1, 2));

}  // namespace
}  // namespace stepkeep::test
