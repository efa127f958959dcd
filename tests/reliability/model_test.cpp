// Random lives of one mirrored run, on one host or two, against an oracle.

#include "base/text.hpp"
#include "reliability/effort.hpp"
#include "reliability/oracle.hpp"
#include "store/undo_rollback.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

constexpr const char* mirror_address = "s3://bucket/run";

/// Its checkpoints share the file of a frozen item.
struct TuningJob : Job {
  TuningJob(Settings settings, const Environment& outside)
      : Job(std::move(settings), sharing_any_size(outside)) {
    base.add("weight", {4}, Role::frozen_parameter);
    checkpoints.track("base", base);
  }

  Toy base;
};

class Life {
 public:
  Life(unsigned seed, int hosts) : random_(seed), disks_(hosts), backups_(hosts) {}

  std::string story;

  void live() {
    train(0, false);
    for (int event = 0; event < 16 && !::testing::Test::HasFailure(); ++event) {
      const auto host = pick(random_, 0, static_cast<int>(disks_.size()) - 1);
      const auto action = pick(random_, 0, 15);
      story += cat("\nhost ", host, ": ");
      if (action < 8) {
        meddle(host, action);
        continue;
      }
      if (!oracle({disks_[host], objects_}).start()) {
        expect_a_refusal(host);
        return;
      }
      action == 8 ? train_two_at_once(host) : train(host, action > 12);
      if (pick(random_, 0, 2) == 0) backups_[host] = disks_[host];
    }
  }

 private:
  enum class Side : std::uint8_t { folder, mirror, both };

  void meddle(int host, int action) {
    if (action == 0) wipe(host);
    if (action == 1 || action == 2) damage(host, action == 2);
    if (action == 3) put_backup_back(host);
    if (action == 4 || action == 5) undo(host, action == 4 ? Side::folder : Side::mirror);
    if (action == 6 || action == 7) roll_back(host, static_cast<Side>(pick(random_, 0, 2)));
  }

  [[nodiscard]] Oracle oracle(const Storage& storage) const { return {storage, targets_}; }
  [[nodiscard]] Storage seen_from(int host, Side side) const {
    Storage seen{disks_[host], objects_};
    if (side == Side::mirror) seen.disk = {};
    if (side == Side::folder) seen.objects.clear();
    return seen;
  }
  void keep(int host, Storage storage) {
    disks_[host] = std::move(storage.disk);
    objects_ = std::move(storage.objects);
  }

  Settings settings(Side side = Side::both) {
    return {.dir = side == Side::mirror ? Path(mirror_address) : Path(run_folder),
            .every_steps = 1,
            .keep_last = pick(random_, 2, 4),
            .on_existing = OnExisting::replace,
            .threads = 1,
            .mirror = side == Side::both ? mirror_address : "",
            .keep_full_last = pick(random_, 2, 4)};
  }
  Environment with_a_wrong_clock(Environment outside) {
    outside.timestamp = [year = pick(random_, 1990, 2090)] {
      return cat(year, "-01-01T00:00:00.000000Z");
    };
    return outside;
  }

  // A job's part.

  /// Returns the state that it has resumed.
  Mark begin(Job& job, const Oracle& before) {
    job.begin();
    auto start = Mark::from(job.model.value);
    if (++jobs_ > 1) {
      EXPECT_TRUE(before.allows_start_at(start))
          << start << " for " << before.start().value_or(Mark{});
    }
    EXPECT_EQ(job.step, start.step);
    EXPECT_EQ(job.weight(), job.step);
    auto mark = start;
    for (const auto& [id, is_undone] : before.rollbacks)
      is_undone ? void(mark.rollbacks.erase(id)) : void(mark.rollbacks.insert(id));
    job.model.value = mark.to_json();
    return start;
  }

  static void change(Job& job, std::int64_t number, Step steps) {
    auto mark = Mark::from(job.model.value);
    mark.step += steps;
    mark.jobs.push_back(number);
    job.model.value = mark.to_json();
  }

  void take_steps(Job& job, std::int64_t number) {
    for (auto steps = pick(random_, 1, 4); steps > 0; --steps) {
      change(job, number, 1);
      if (job.update().stop) break;
    }
  }

  /// Its own host and any new one must go on from a job that has ended well.
  void expect_to_last(const Job& job, const Storage& left) const {
    const auto last = Mark::from(job.model.value);
    EXPECT_EQ(oracle(left).start(), last);
    EXPECT_EQ(oracle({.objects = left.objects}).start(), last);
    auto line = oracle({left.disk}).on_the_line();
    std::erase_if(line, [](const Oracle::Copy& copy) { return copy.is_shed; });
    std::ranges::sort(line, std::greater{},
                      [](const Oracle::Copy& copy) { return copy.mark.step; });
    if (line.size() < 2) return;
    EXPECT_FALSE(SimulatedDisk(left.disk).is_same_file(line[0].folder + "base.safetensors",
                                                       line[1].folder + "base.safetensors"));
  }

  // What happens.

  void train(int host, bool is_killed) {
    const auto before = oracle(seen_from(host, Side::both));
    const auto in_bucket = oracle(seen_from(host, Side::mirror)).start();
    Cluster cluster(seen_from(host, Side::both));
    std::optional<Storage> at_the_kill;
    cluster.before = [&, countdown = is_killed ? pick(random_, 0, 100) : -1](auto call,
                                                                             const auto&) mutable {
      if (Cluster::is_a_change(call) && countdown-- == 0) at_the_kill = cluster.storage();
    };
    auto own = settings();
    if (pick(random_, 0, 3) == 0) own.stop_after_seconds = 1e-9;
    TuningJob job(own, with_a_wrong_clock(cluster.environment()));
    const auto start = begin(job, before);
    if (job.step > 0 && pick(random_, 0, 4) == 0) {
      change(job, jobs_, 0);
      job.checkpoints.save(job.step);
    } else {
      take_steps(job, jobs_);
    }
    job.checkpoints.on_train_end();
    story += cat(at_the_kill ? "killed in\n" : "\n", job.log());

    auto left = at_the_kill.value_or(cluster.storage());
    if (!at_the_kill) expect_to_last(job, left);
    if (at_the_kill && pick(random_, 0, 1) == 0) left.disk = left.disk.only_synced();
    const auto after = oracle(left);
    EXPECT_TRUE(after.allows_start_at(start) || start.leads_to(after.start().value_or(Mark{})));
    if (in_bucket && in_bucket->leads_to(start)) {
      EXPECT_TRUE(in_bucket->leads_to(oracle({.objects = left.objects}).start().value_or(Mark{})));
    }
    keep(host, std::move(left));
  }

  /// The later job is on the next host, or on a new one.
  void train_two_at_once(int host) {
    Cluster cluster(seen_from(host, Side::both));
    auto& cloud = cluster.cloud;
    const auto objects = [&] {
      const std::scoped_lock guard(cloud.mutex);
      return cloud.objects;
    };
    TuningJob first(settings(), with_a_wrong_clock(cluster.environment()));
    begin(first, oracle(seen_from(host, Side::both)));
    const auto number = jobs_;
    take_steps(first, number);
    first.checkpoints.wait();
    while (oracle({.objects = objects()}).start() != Mark::from(first.model.value))
      std::this_thread::yield();
    if (pick(random_, 0, 1) == 0) {
      cloud.is_slow = true;
      change(first, number, 1);
      first.update();
      while (cloud.waiting == 0) std::this_thread::yield();
    }

    const auto other = (host + 1) % disks_.size();
    SimulatedDisk files(disks_.size() > 1 ? disks_[other] : DiskState());
    auto outside = cloud.environment();
    outside.disk = Disk(files);
    const auto before = oracle({files.state(), objects()});
    if (!before.start()) {
      cloud.is_slow = false;
      return;
    }
    TuningJob second(settings(), with_a_wrong_clock(outside));
    begin(second, before);
    cloud.is_slow = false;
    take_steps(second, jobs_);
    const auto go_on = [&] {
      take_steps(first, number);
      first.checkpoints.on_train_end();
    };
    EXPECT_ERROR(go_on(), locked, "taken over");
    first.checkpoints.on_failure();
    second.checkpoints.on_train_end();
    story += cat("was taken over\n", first.log(), "by\n", second.log());
    expect_to_last(second, {files.state(), objects()});
    disks_[other] = files.state();
    keep(host, {cluster.disk.state(), objects()});
  }

  void roll_back(int host, Side side) {
    const auto before = oracle(seen_from(host, side));
    const auto line = before.on_the_line();
    if (line.empty()) return;
    const auto& target = line[random_() % line.size()].mark;
    const auto is_a_rival = [&](const Oracle::Copy& copy) {
      return copy.mark.step == target.step &&
             (copy.is_damaged || copy.is_shed || copy.mark != target);
    };
    if (std::ranges::any_of(before.copies, is_a_rival) ||
        (side == Side::both && !before.set_aside.empty() && has_undo(before)))
      return;
    Cluster cluster(seen_from(host, Side::both));
    {
      TuningJob job(settings(side), with_a_wrong_clock(cluster.environment()));
      job.checkpoints.rollback(target.step);
      EXPECT_EQ(Mark::from(job.model.value), target);
      story += cat("rolled back on side ", static_cast<int>(side), '\n', job.log());
    }
    keep(host, cluster.storage());
    for (const auto& [id, is_undone] : oracle(cluster.storage()).rollbacks)
      targets_.try_emplace(id, target);
    EXPECT_EQ(oracle(seen_from(host, side)).start(), target);
  }

  /// What such an undo brings back, the oracle knows only once a job has started.
  static bool has_undo(const Oracle& known) {
    return std::ranges::any_of(known.rollbacks, [](const auto& each) { return each.second; });
  }

  void undo(int host, Side side) {
    Cluster cluster(seen_from(host, Side::both));
    const auto run = [&] { undo_rollback(settings(side).dir, cluster.environment()); };
    try {
      run();
      story += cat("undone on side ", static_cast<int>(side));
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::not_found) << error.what();
      EXPECT_EQ(cluster.storage().objects, objects_);
    }
    keep(host, cluster.storage());
  }

  /// As the whole disk, or only the checkpoints whose names are free.
  void put_backup_back(int host) {
    const auto& backup = backups_[host];
    if (pick(random_, 0, 1) == 0) {
      story += "the disk's backup put back";
      disks_[host] = backup;
      return;
    }
    SimulatedDisk files(disks_[host]);
    const Disk disk(files);
    for (const auto& copy : oracle({backup}).copies) {
      const auto folder = Path(copy.folder).parent_path();
      if (disk.exists(folder)) continue;
      story += cat(folder, " put back; ");
      disk.ensure_folder(folder);
      for (const auto& [path, text] : backup.contents()) {
        if (path.starts_with(copy.folder) && !path.ends_with('/')) disk.replace_file(path, text);
      }
    }
    disks_[host] = files.state();
  }

  void damage(int host, bool in_bucket) {
    const auto line =
        oracle(seen_from(host, in_bucket ? Side::mirror : Side::folder)).on_the_line();
    if (line.empty()) return;
    const auto step_of = [](const Oracle::Copy& copy) { return copy.mark.step; };
    const auto path = std::ranges::max(line, {}, step_of).folder +
                      (pick(random_, 0, 1) == 0 ? "model.safetensors" : "base.safetensors");
    const auto ruin = [](std::string text) {
      return text.replace(text.size() - ruined.size(), ruined.size(), ruined);
    };
    story += cat("damaged ", path);
    if (in_bucket) {
      objects_[path] = ruin(objects_[path]);
      return;
    }
    SimulatedDisk files(disks_[host]);
    files.damage(path, ruin(Disk(files).read_text(path, 1000)));
    disks_[host] = files.state();
  }

  void wipe(int host) {
    story += "wiped";
    disks_[host] = {};
  }

  void expect_a_refusal(int host) {
    const auto before = oracle(seen_from(host, Side::both));
    Cluster cluster(seen_from(host, Side::both));
    TuningJob job(settings(), cluster.environment());
    try {
      begin(job, before);  // Which is right only for what an undo has brought back.
    } catch (const Error& error) {
      EXPECT_THAT(error.code(), ::testing::AnyOf(ErrorCode::none_usable, ErrorCode::not_found))
          << error.what();
    }
  }

  std::mt19937 random_;
  std::vector<DiskState> disks_;
  std::vector<DiskState> backups_;
  std::map<std::string, std::string> objects_;
  Oracle::Targets targets_;
  std::int64_t jobs_ = 0;
};

using ARandomLife = ::testing::TestWithParam<int>;

TEST_P(ARandomLife, AlwaysResumesAtTheLastGoodCheckpointOfTheRunsLine) {
  for (unsigned seed = 0; seed < by_effort(4U, 40U, 2000U) && !HasFailure(); ++seed) {
    Life life(seed, GetParam());
    EXPECT_NO_THROW(life.live());
    EXPECT_FALSE(HasFailure()) << "seed " << seed << life.story;
  }
}

INSTANTIATE_TEST_SUITE_P(Hosts, ARandomLife, ::testing::Values(1, 2));

}  // namespace
}  // namespace stepkeep::test
