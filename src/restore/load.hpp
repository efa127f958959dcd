#pragma once

#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "policy/matching.hpp"
#include "stepkeep/stateful.hpp"
#include "tensor/staging_buffer.hpp"

namespace stepkeep {

/// Check, then touch: collects items that have passed every check, and then changes them all.
class Load {
 public:
  /// Runs the item's own check, and matches its tensors. Changes nothing. Throws
  /// Error{state_mismatch}, or the item's own error, with `source` in the message.
  LoadReport add(const std::string& name, Stateful& item, State saved, const Allowances& allowances,
                 const std::filesystem::path& source);

  // `add` in two steps, between which a rank can ask for the records of the parts that it needs.
  LoadReport match(const std::string& name, Stateful& item, State saved,
                   const Allowances& allowances, const std::filesystem::path& source);
  /// By item: the numbers of the saved parts that `open_slices` is going to open.
  [[nodiscard]] std::map<std::string, std::set<std::size_t>> needed_parts() const;
  /// Finds the saved slices for every item that has been matched since the last call.
  void open_slices();

  /// For an item that another count of ranks has saved.
  void add_resharded(const std::string& name, Stateful& item, State first, Resharding resharding);

  /// Fills the tensors, and lets each item apply the rest.
  void apply(std::size_t threads, StagingBuffer& buffer);
  /// After `apply`: the resharded items that start afresh.
  [[nodiscard]] const std::vector<std::string>& left_behind() const { return left_behind_; }

 private:
  struct Part {
    std::string name;
    Stateful* item;
    State saved;
    std::string misfit{};  ///< How the message of a mismatch starts.
    std::optional<Resharding> resharding{};
    bool has_windows = false;
    RestorePlan plan{};
    std::list<Tensor> windows{};  ///< The blocks of `saved` for the targets that are slices.
    Match match{};                ///< Points into `saved`, `plan` and `windows`.
  };

  static void check(Part& part, const Allowances& allowances);

  std::list<Part> parts_;
  std::vector<std::string> left_behind_;
};

}  // namespace stepkeep
