#pragma once

// Says from raw files where a run must resume. It reads no lineage: each state tells its own past.

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "reliability/cluster.hpp"

namespace stepkeep::test {

/// A state of the model, which holds this as its JSON value.
struct Mark {
  Step step = 0;
  std::vector<std::int64_t> jobs{};   ///< Which has made each change so far. Later ones are higher.
  std::set<std::string> rollbacks{};  ///< The ids of those that the training has followed.

  bool operator==(const Mark&) const = default;
  [[nodiscard]] bool leads_to(const Mark& other) const;
  [[nodiscard]] Json to_json() const;
  static Mark from(const Json& value);
};

std::ostream& operator<<(std::ostream& out, const Mark& mark);

/// What a test writes over the end of a file.
inline constexpr std::string_view ruined = "ruined";

/// What a job on that disk and with that bucket can know.
class Oracle {
 public:
  /// A committed checkpoint's folder, in either tier.
  struct Copy {
    std::string folder;
    Mark mark;
    bool is_damaged = false;
    bool is_shed = false;
  };
  using Targets = std::map<std::string, Mark>;  ///< By the rollback's id.

  Oracle(const Storage& storage, Targets targets);

  std::vector<Copy> copies;
  std::vector<Copy> set_aside;
  /// The ids in the journals, oldest first, and whether each is undone.
  std::vector<std::pair<std::string, bool>> rollbacks;

  /// The copies on the way to the last job's last save that no rollback has abandoned.
  [[nodiscard]] std::vector<Copy> on_the_line() const;
  /// The last of those that is neither damaged nor shed.
  [[nodiscard]] std::optional<Mark> start() const;
  /// Whether that is `mark`, or would be if an undo brought back what lies in set-aside/.
  [[nodiscard]] bool allows_start_at(const Mark& mark) const;

 private:
  template <class Files>
  void read(const Files& files);
  [[nodiscard]] bool is_abandoned(const Mark& mark) const;

  Targets targets_;
};

}  // namespace stepkeep::test
