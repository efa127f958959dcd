#include "mirror/mirror.hpp"

#include "fail.hpp"
#include "mirror/parts.hpp"
#include "run/interrupt.hpp"
#include "run/reporter.hpp"

namespace stepkeep {
namespace {

/// For each rank: the checkpoint, its folder in the bucket, and a share of its files.
Team::Answers share_out(const Planner::Upload& upload, std::size_t ranks) {
  const auto files = files_to_move(upload.entry);
  const boost::json::object blank{{"from", upload.entry.path.filename().native()},
                                  {"to", upload.folder},
                                  {"files", boost::json::object()}};
  Team::Answers shares(ranks, blank);
  for (std::size_t i = 0; i < files.size(); ++i) {
    shares[i % ranks].at("files").as_object()[files[i].name] = files[i].bytes;
  }
  return shares;
}

std::vector<SizedFile> files_of(const Json& share) {
  std::vector<SizedFile> files;
  for (const auto& file : share.at("files").as_object()) {
    files.push_back({file.key(), file.value().to_number<std::uint64_t>()});
  }
  return files;
}

}  // namespace

Mirror::Mirror(const Settings& settings, const Environment& environment, Team& team,
               Listener report)
    : settings_(settings),
      environment_(environment),
      team_(team),
      report_(std::move(report)),
      bucket_(environment.open_bucket(settings.mirror)),
      planner_(settings, environment.disk, *bucket_, report_) {}

Mirror::~Mirror() {
  thread_.request_stop();
  bucket_->cancel();
}

void Mirror::catch_up() {
  const std::scoped_lock guard(mutex_);
  if (!thread_.joinable())
    thread_ = std::jthread([this](const std::stop_token& stop) { take_turns(stop); });
  ++turns_left_;
  changed_.notify_all();
}

void Mirror::finish(const std::function<void()>& interrupt) {
  const auto end = steady_seconds() + settings_.timeout_seconds;
  std::unique_lock lock(mutex_);
  if (std::exchange(has_waited_in_vain_, true)) return;
  while (!changed_.wait_for(lock, Interrupt::interval, [&] { return turns_left_ == 0; })) {
    if (steady_seconds() >= end) {
      report_(
          {.kind = Event::Kind::upload_failed,
           .path = settings_.dir,
           .message = cat("the upload to ", settings_.mirror, " did not finish within ",
                          format_number(settings_.timeout_seconds, 6), " s (timeout_seconds)")});
      return;
    }
    lock.unlock();
    interrupt();
    lock.lock();
  }
  has_waited_in_vain_ = false;
}

void Mirror::take_turns(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return turns_left_ > 0; }) && !stop.stop_requested()) {
    const bool is_last_turn = turns_left_ == 1;
    lock.unlock();
    // No later turn may follow, so one failure does not end this one.
    for (int failures = 0; failures < 2 && !stop.stop_requested();) {
      const auto outcome = upload_one(is_last_turn, stop);
      if (outcome == Outcome::nothing_left) break;
      if (outcome == Outcome::failed) ++failures;
    }
    lock.lock();
    if (--turns_left_ == 0) has_waited_in_vain_ = false;
    changed_.notify_all();
  }
}

Mirror::Outcome Mirror::upload_one(bool is_last_turn, const std::stop_token& stop) {
  const auto disk = environment_.disk;
  const auto began = environment_.now();
  std::optional<Planner::Upload> upload;
  Event event{.kind = Event::Kind::uploaded, .path = settings_.dir};

  const auto plan = [&](const std::vector<Json>& ranks) {
    // Turns that have queued up behind a slow one would each find the same to do.
    if (is_last_turn) upload = planner_.next_upload();
    if (!upload) return Team::to_all();
    event.step = upload->entry.step();
    event.path = upload->entry.path;
    return share_out(*upload, ranks.size());
  };
  const auto commit = [&](const auto&) {
    planner_.commit(upload.value());
    event.message = cat("to ", settings_.mirror, '/', upload.value().folder);
    event.bytes = upload.value().entry.manifest.bytes();
    event.seconds = environment_.now() - began;
    slowest_seconds_ = std::max<double>(slowest_seconds_, event.seconds);
    report_(event);
    return Team::to_all();
  };
  auto outcome = Outcome::failed;
  try {
    const auto share =
        team_.meet_until(stop, Line::mirror, "an upload", [] { return Team::Report{}; }, plan);
    const auto send = [&] {
      upload_files(disk, settings_.dir / std::string_view(share.at("from").as_string()),
                   files_of(share), *bucket_, std::string(share.at("to").as_string()));
      return Team::Report{};
    };
    if (!share.is_null()) team_.meet_until(stop, Line::mirror, "an upload", send, commit);
    outcome = share.is_null() ? Outcome::nothing_left : Outcome::uploaded;
  } catch (...) {
    // What has been rolled back or replaced meanwhile needs no copy, and a later turn follows.
    bool is_wanted = true;
    if (upload) best_effort([&] { is_wanted = is_still_there(disk, upload->entry); });
    if (team_.is_main() && is_wanted && !stop.stop_requested()) {
      report_({Event::Kind::upload_failed, event.step, event.path,
               message_of(std::current_exception())});
    }
  }
  planner_.end_upload();
  return outcome;
}

void Mirror::download(const Entry& entry, const Path& staged, const Progress& progress) {
  download_files(*bucket_, entry, environment_.disk, staged, progress);
}

}  // namespace stepkeep
