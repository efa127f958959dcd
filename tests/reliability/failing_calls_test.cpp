#include "base/text.hpp"
#include "reliability/audit.hpp"
#include "reliability/effort.hpp"
#include "reliability/scenarios.hpp"
#include "support/core_test.hpp"

namespace stepkeep::test {
namespace {

constexpr std::array causes{ENOSPC, EDQUOT, EIO, EACCES, EMFILE, EINTR};

enum class Span : std::uint8_t { once, that_call_for_good, every_call_for_good };
constexpr std::array spans{Span::once, Span::that_call_for_good, Span::every_call_for_good};

/// A hook for WatchedFiles that fails the call with a given number.
class Fault {
 public:
  Fault(int number, int cause, Span span) : countdown_(number), cause_(cause), span_(span) {}

  void operator()(std::string_view call, const Path& path) {
    const std::scoped_lock guard(mutex_);
    const bool first = countdown_-- == 0;
    if (first) call_ = call;
    // From a rename, EMFILE is no fault but a mount's limit, which mounts_test.cpp covers.
    if (first && call == "rename" && cause_ == EMFILE) cause_ = ENFILE;
    const bool lasts =
        span_ == Span::every_call_for_good || (span_ == Span::that_call_for_good && call == call_);
    if (!first && (call_.empty() || !lasts)) return;
    paths_.push_back(path);
    throw_errno(cause_);
  }

  [[nodiscard]] bool has_struck() const { return !call_.empty(); }
  /// Whether stepkeep may neither repeat the call nor go on without it.
  [[nodiscard]] bool must_be_thrown() const {
    // A command that frees space does without these two on a full disk.
    const auto name = Path(paths_.front()).filename();
    if ((cause_ == ENOSPC || cause_ == EDQUOT) && (name == "probe" || name == ".stepkeep-job"))
      return false;
    return call_ == "sync" || call_ == "close" || (call_ == "write" && !must_be_hidden());
  }
  [[nodiscard]] bool must_be_hidden() const {
    return cause_ == EINTR && span_ == Span::once && !call_.starts_with("sync") && call_ != "close";
  }
  /// Whether the calls that clean up still work, and it was none of them that failed.
  [[nodiscard]] bool allows_cleaning_up() const {
    return span_ != Span::every_call_for_good && (call_ == "write" || call_ == "close");
  }
  [[nodiscard]] bool is_named_by(const Error& error) const {
    const std::string_view message = error.what();
    const auto says = [&](const std::string& text) { return message.find(text) < message.size(); };
    return error.code() == ErrorCode::io && error.cause().value() == cause_ &&
           says(error.cause().message()) && std::ranges::any_of(paths_, says);
  }
  [[nodiscard]] std::string describe() const {
    return cat(call_, ' ', paths_.front(), " fails with errno ", cause_, ", span ",
               static_cast<int>(span_));
  }

 private:
  std::mutex mutex_;
  int countdown_;
  int cause_;
  Span span_;
  std::string call_;
  std::vector<std::string> paths_;
};

std::optional<Error> error_of(const std::function<void()>& work) {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  }
}

/// The same process goes on: it ends, which saves a step that has failed, and begins again.
void go_on(Process& process, const Fault& fault, bool step_first) {
  if (process.is_training() && step_first) {
    if (const auto refusal = error_of([&] { process.step(); })) {
      EXPECT_THAT(refusal->what(), HasSubstr("a restore failed half-way"));
      process.job.step = process.job.checkpoints.restore().step;
    }
  }
  if (const auto reminder = error_of([&] { process.end(); })) {
    // The end repeats a failure if it had no new step to save.
    EXPECT_TRUE(process.job.step == 1 && fault.is_named_by(*reminder)) << reminder->what();
  }
  carry_on(process);
}

void check_outcome(Process& process, const Fault& fault, const std::optional<Error>& error,
                   bool step_first) {
  SCOPED_TRACE(fault.describe());
  if (error) {
    EXPECT_TRUE(fault.is_named_by(*error)) << error->what();
    EXPECT_FALSE(fault.must_be_hidden()) << error->what();
  } else if (process.job.log().find("still share a file") == std::string::npos) {
    EXPECT_FALSE(fault.must_be_thrown());
  }
  auto world = process.world();
  EXPECT_NO_THROW(audit_checkpoints(world)) << listing(world.disk);
  if (fault.allows_cleaning_up() && world.mount != Mount::bucket) {
    EXPECT_NO_THROW(audit_tidiness(world));
  }
  ASSERT_NO_THROW(go_on(process, fault, step_first)) << listing(world.disk);
  EXPECT_EQ(process.disk.open_files(), 0);
  world = process.world();
  EXPECT_NO_THROW(audit_tidiness(world));
  world.disk = world.disk.only_synced();
  EXPECT_NO_THROW(EXPECT_EQ(audit_checkpoints(world), process.job.step));
}

/// Returns false if the scenario ends before the fault.
bool try_fault(const Scenario& scenario, const World& start, Fault fault, bool step_first) {
  Process process(start);
  process.files.before = std::ref(fault);
  const auto error = error_of([&] { scenario.act(process); });
  process.files.before = [](auto, const auto&) {};
  if (fault.has_struck()) check_outcome(process, fault, error, step_first);
  return fault.has_struck();
}

using FailingCall = ::testing::TestWithParam<Scenario>;

TEST_P(FailingCall, IsAClearErrorThatLeavesNoTrace) {
  const auto start = GetParam().prepare();
  constexpr auto variants = causes.size() * spans.size() * 2;
  std::mt19937 random(1);
  int faults = 0;
  for (int number = 0; !HasFailure(); number += by_effort(13, 1, 1)) {
    const std::size_t first = random();
    for (auto i = first; i < first + by_effort<std::size_t>(1, 1, variants); ++i, ++faults) {
      const auto cause = causes.at(i % causes.size());
      const auto span = spans.at(i / causes.size() % spans.size());
      if (try_fault(GetParam(), start, {number, cause, span}, i % variants < variants / 2))
        continue;
      EXPECT_GT(faults, 0);
      std::cout << number << " calls, " << faults << " faults\n";
      return;
    }
  }
}

TEST_P(FailingCall, ShortReadsAndWritesAreCompleted) {
  Process process(GetParam().prepare());
  process.disk.longest_transfer = 7;
  GetParam().act(process);
  audit_restart(process.world());
}

TEST(FailingRead, WhileApplyingBlocksSavesUntilARestoreSucceeds) {
  Process process({});
  process.begin();
  process.step();
  process.step();
  process.files.before = [&](auto call, const auto&) {
    if (call == "read" && process.job.weight() == 1) throw_errno(EIO);
  };
  auto& checkpoints = process.job.checkpoints;
  EXPECT_ERROR(checkpoints.restore(1), io, "optimizer.safetensors");
  process.files.before = [](auto, const auto&) {};
  EXPECT_ERROR(checkpoints.save(3), invalid_use, "a restore failed half-way");
  EXPECT_EQ(checkpoints.restore().step, 2);
  process.step();
  EXPECT_EQ(audit_checkpoints(process.world()), 3);
}

INSTANTIATE_TEST_SUITE_P(, FailingCall,
                         ::testing::ValuesIn(scenarios_on({Mount::local, Mount::bucket})),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace stepkeep::test
