#include "reliability/oracle.hpp"

#include <algorithm>
#include <ranges>

#include "format/names.hpp"

namespace stepkeep::test {
namespace {

auto rank_of(const Oracle::Copy& copy) {
  return std::pair(copy.mark.jobs.back(), copy.mark.jobs.size());
}

}  // namespace

bool Mark::leads_to(const Mark& other) const {
  return std::ranges::mismatch(jobs, other.jobs).in1 == jobs.end();
}

Json Mark::to_json() const {
  return {step, boost::json::value_from(jobs), boost::json::value_from(rollbacks)};
}

Mark Mark::from(const Json& value) {
  if (value.is_null()) return {};
  return {value.at(0).as_int64(), boost::json::value_to<std::vector<std::int64_t>>(value.at(1)),
          boost::json::value_to<std::set<std::string>>(value.at(2))};
}

std::ostream& operator<<(std::ostream& out, const Mark& mark) {
  return out << dump_json(mark.to_json());
}

template <class Files>
void Oracle::read(const Files& files) {
  for (const auto& [path, text] : files) {
    if (Path(path).filename() == names::journal) {
      const auto journal = parse_json(text, path);
      for (const auto& each : journal.at("content").at("rollbacks").as_array()) {
        const std::string id(each.at("id").as_string());
        auto known = std::ranges::find(rollbacks, id, [](const auto& one) { return one.first; });
        if (known == rollbacks.end()) known = rollbacks.emplace(known, id, false);
        known->second |= each.at("undone").as_bool();
      }
    }
    if (!path.ends_with("/XXH128SUMS") || text == names::closed_mark) continue;
    const auto folder = path.substr(0, path.rfind('/') + 1);
    if (names::is_scratch(Path(folder).parent_path().filename().native())) continue;
    (path.find("set-aside") == std::string::npos ? copies : set_aside)
        .push_back({folder, Mark::from(parse_json(files.at(folder + "model.json"), folder)),
                    files.at(folder + "model.safetensors").ends_with(ruined) ||
                        files.at(folder + "base.safetensors").ends_with(ruined),
                    files.at(folder + "manifest.json").find("\"shed\"") != std::string::npos});
  }
}

Oracle::Oracle(const Storage& storage, Targets targets) : targets_(std::move(targets)) {
  read(storage.objects);
  read(storage.disk.contents());
}

bool Oracle::is_abandoned(const Mark& mark) const {
  for (const auto& [id, is_undone] : std::views::reverse(rollbacks)) {
    if (mark.rollbacks.contains(id)) return is_undone;
    if (!is_undone) return !mark.leads_to(targets_.at(id));
  }
  return false;
}

std::vector<Oracle::Copy> Oracle::on_the_line() const {
  auto line = copies;
  std::erase_if(line, [&](const Copy& copy) { return is_abandoned(copy.mark); });
  if (line.empty()) return line;
  const auto end = std::ranges::max(line, {}, rank_of).mark;
  std::erase_if(line, [&](const Copy& copy) { return !copy.mark.leads_to(end); });
  return line;
}

std::optional<Mark> Oracle::start() const {
  auto line = on_the_line();
  std::erase_if(line, [](const Copy& copy) { return copy.is_damaged || copy.is_shed; });
  if (line.empty()) return std::nullopt;
  return std::ranges::max(line, {}, rank_of).mark;
}

bool Oracle::allows_start_at(const Mark& mark) const {
  if (start() == mark) return true;
  if (std::ranges::none_of(rollbacks, [](const auto& each) { return each.second; })) return false;
  return std::ranges::any_of(set_aside, [&](const Copy& last) {
    auto undone = *this;
    std::ranges::copy_if(set_aside, std::back_inserter(undone.copies),
                         [&](const Copy& copy) { return copy.mark.leads_to(last.mark); });
    return undone.start() == mark;
  });
}

}  // namespace stepkeep::test
