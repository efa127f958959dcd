#include "stepkeep/dispatch.hpp"

#include <exception>

namespace stepkeep {
namespace {

/// Lets every call run, and keeps the first failure for afterwards.
class FirstFailure {
 public:
  /// Returns whether `work` has succeeded.
  template <class Work>
  bool attempt(const Work& work) {
    try {
      work();
      return true;
    } catch (...) {
      if (!first_) first_ = std::current_exception();
      return false;
    }
  }

  void throw_first() const {
    if (first_) std::rethrow_exception(first_);
  }

 private:
  std::exception_ptr first_;
};

}  // namespace

std::optional<std::size_t> dispatch_begin(std::span<const ListMember> members) {
  std::optional<std::size_t> chosen;
  HookAnswer start;
  for (const bool has_state : {true, false}) {
    for (std::size_t i = 0; i < members.size(); ++i) {
      if (members[i].has_state != has_state) continue;
      const auto answer = members[i].hook();
      if (start.has_resumed || (!answer.has_resumed && answer.step <= start.step)) continue;
      start = answer;
      chosen = i;
    }
  }
  return chosen;
}

Control dispatch_in_training(std::span<const ListMember> members) {
  FirstFailure failures;
  for (const auto& member : members) {
    if (!member.hold_saves) continue;
    failures.attempt([&] {
      member.hold_saves();
      member.hook();
    });
  }
  bool failed = false;
  bool stopped = false;
  for (const auto& member : members) {
    if (!member.hold_saves) failed |= !failures.attempt([&] { stopped |= member.hook().stop; });
  }
  Control answer{stopped};
  for (const auto& member : members) {
    if (!member.hold_saves) continue;
    failures.attempt([&] { answer.stop |= member.release_saves(failed, stopped).stop; });
  }
  failures.throw_first();
  return answer;
}

void dispatch_end(std::span<const ListMember> members) {
  FirstFailure failures;
  for (const bool has_state : {false, true}) {
    for (const auto& member : members) {
      if (member.has_state == has_state) failures.attempt(member.hook);
    }
  }
  failures.throw_first();
}

}  // namespace stepkeep
