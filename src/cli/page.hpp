#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.hpp"
#include "stepkeep/callback.hpp"

namespace stepkeep::cli {

using Row = std::vector<std::string>;

/// Text for a person. All of it passes through `printable`, so none can steer the terminal.
class Page {
 public:
  template <class... Parts>
  void line(const Parts&... parts) {
    text_ += printable(cat(parts...)) + '\n';
  }

  /// Starts a paragraph of aligned columns. `alignment` has '<' or '>' for each. The first row is
  /// the heading: a column that is empty below it is left out, as is a table without other rows.
  void table(std::string_view alignment, std::vector<Row> rows);
  /// Starts a paragraph of labels with their values. Those without a value are left out.
  void facts(std::vector<Row> rows);
  /// Leaves a blank line, unless the page is empty.
  void paragraph();

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  void columns(std::string_view alignment, std::vector<Row> rows);

  std::string text_;
};

/// Such as "accuracy=0.91 loss=0.2534".
std::string format_metrics(const Metrics& metrics);
/// Since a manifest's `created_at`, in the largest unit that fits, such as "5m". Empty if unknown.
std::string format_age(const std::string& created_at);
/// A step, or "?" where it is unknown.
std::string format_step(Step step);

}  // namespace stepkeep::cli
