#include "cli/page.hpp"

#include <algorithm>
#include <array>
#include <ctime>

#include "format/manifest.hpp"

namespace stepkeep::cli {
namespace {

/// Counts the bytes that begin a UTF-8 character.
std::size_t width_of(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xc0U) != 0x80; });
}

}  // namespace

void Page::paragraph() {
  if (!text_.empty()) text_ += '\n';
}

void Page::table(std::string_view alignment, std::vector<Row> rows) {
  if (rows.size() < 2) return;
  for (std::size_t column = 0; column < alignment.size(); ++column) {
    const auto is_blank = [&](const Row& row) { return row.at(column).empty(); };
    if (std::all_of(rows.begin() + 1, rows.end(), is_blank)) rows.front().at(column).clear();
  }
  columns(alignment, std::move(rows));
}

void Page::facts(std::vector<Row> rows) {
  std::erase_if(rows, [](const Row& row) { return row.back().empty(); });
  columns("<<", std::move(rows));
}

void Page::columns(std::string_view alignment, std::vector<Row> rows) {
  std::vector<std::size_t> widths(alignment.size());
  for (auto& row : rows) {
    for (std::size_t column = 0; column < widths.size(); ++column) {
      row.at(column) = printable(row.at(column));
      widths[column] = std::max(widths[column], width_of(row[column]));
    }
  }
  paragraph();
  for (const auto& row : rows) {
    std::string text;
    for (std::size_t column = 0; column < widths.size(); ++column) {
      if (widths[column] == 0) continue;
      const auto& cell = row[column];
      const std::string padding(widths[column] - width_of(cell), ' ');
      text += alignment[column] == '>' ? cat(padding, cell, "  ") : cat(cell, padding, "  ");
    }
    line(text.substr(0, text.find_last_not_of(' ') + 1));
  }
}

std::string format_metrics(const Metrics& metrics) {
  std::vector<std::string> parts;
  parts.reserve(metrics.size());
  for (const auto& [name, value] : metrics)
    parts.push_back(cat(name, '=', format_number(value, 5)));
  return join(parts, " ");
}

std::string format_age(const std::string& created_at) {
  const auto created = seconds_of(created_at);
  if (!created) return "";
  const auto seconds = std::time(nullptr) - static_cast<std::time_t>(*created);
  constexpr std::array units{std::pair(86'400, 'd'), std::pair(3'600, 'h'), std::pair(60, 'm')};
  for (const auto& [length, letter] : units) {
    if (seconds >= length) return cat(seconds / length, letter);
  }
  return cat(std::max<std::time_t>(seconds, 0), 's');  // The writer's clock may be ahead.
}

std::string format_step(Step step) { return step < 0 ? "?" : cat(step); }

}  // namespace stepkeep::cli
