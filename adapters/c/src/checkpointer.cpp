#include "stepkeep/checkpointer.hpp"

#include <atomic>
#include <vector>

#include "boundary.hpp"
#include "item.hpp"
#include "options.hpp"
#include "world.hpp"

struct stepkeep_checkpointer {
  stepkeep::Checkpointer core;
  std::atomic_flag in_use{};
  std::vector<std::string> results{};  ///< The strings that the caller was last given.
};

using namespace stepkeep;
using namespace stepkeep::c;

namespace {

static_assert(STEPKEEP_EVENT_COMMITTED == static_cast<int>(Event::Kind::committed) &&
              STEPKEEP_EVENT_DOWNLOADED == static_cast<int>(Event::Kind::downloaded));

/// Runs `work` with the Checkpointer to itself.
template <class Work>
stepkeep_error* with(stepkeep_checkpointer* handle, const Work& work) {
  return guarded([&] {
    if (required(handle, "checkpointer")->in_use.test_and_set()) {
      refuse("call", "the checkpointer is in use, by another thread or around this callback");
    }
    const auto leave = [](stepkeep_checkpointer* entered) { entered->in_use.clear(); };
    const std::unique_ptr<stepkeep_checkpointer, decltype(leave)> entered(handle, leave);
    work(handle->core);
  });
}

template <class Hook>
stepkeep_error* with_stop(stepkeep_checkpointer* handle, bool* stop, const Hook& hook) {
  return with(handle, [&](Checkpointer& core) {
    const Control control = hook(core);
    if (stop != nullptr) *stop = control.stop;
  });
}

template <class Call>
stepkeep_error* with_text(stepkeep_checkpointer* handle, const char** text, const Call& call) {
  return with(handle, [&](Checkpointer& core) {
    handle->results = {call(core)};
    if (text != nullptr) *text = handle->results[0].c_str();
  });
}

template <class Call>
stepkeep_error* with_start(stepkeep_checkpointer* handle, stepkeep_start* out, const Call& call) {
  return with(handle, [&](Checkpointer& core) {
    if (out != nullptr) required_struct(out, "start");
    const Start start = call(core);
    handle->results = {start.path, dump_json(start.progress), dump_json(start.metadata),
                       dump_json(boost::json::value_from(start.left_behind))};
    if (out == nullptr) return;
    *out = {.struct_size = out->struct_size,
            .step = start.step,
            .epoch = start.epoch,
            .path = handle->results[0].c_str(),
            .progress = handle->results[1].c_str(),
            .metadata = handle->results[2].c_str(),
            .left_behind = handle->results[3].c_str()};
  });
}

}  // namespace

stepkeep_error* stepkeep_create(const char* settings_file, const char* settings,
                                stepkeep_checkpointer** checkpoints) {
  return guarded([&] {
    *required(checkpoints, "place for the checkpointer") = nullptr;
    Settings merged;
    if (settings_file != nullptr) merged.read(settings_file);
    if (settings != nullptr)
      merged.merge(json_argument(settings, "settings", ErrorCode::invalid_setting));
    *checkpoints = new stepkeep_checkpointer{Checkpointer(std::move(merged))};
  });
}

void stepkeep_destroy(stepkeep_checkpointer* checkpoints) { delete checkpoints; }

stepkeep_error* stepkeep_join(stepkeep_checkpointer* checkpoints, const stepkeep_world* world) {
  return with(checkpoints,
              [&](auto& core) { core.join(world_of(required_struct(world, "world"))); });
}

stepkeep_error* stepkeep_track(stepkeep_checkpointer* checkpoints, const char* name,
                               const stepkeep_item* item) {
  return with(checkpoints, [&](Checkpointer& core) {
    core.track(required(name, "name"), make_item(required_struct(item, "item")));
  });
}

stepkeep_error* stepkeep_track_files(stepkeep_checkpointer* checkpoints, const char* name,
                                     const char* path) {
  return with(checkpoints, [&](Checkpointer& core) {
    core.track_files(required(name, "name"), required(path, "path"));
  });
}

stepkeep_error* stepkeep_track_writer(stepkeep_checkpointer* checkpoints, const char* name,
                                      stepkeep_error* (*writer)(void* user, const char* folder),
                                      void* user, int32_t sharing) {
  return with(checkpoints, [&](Checkpointer& core) {
    required(writer, "writer");
    const auto write = [writer, user](const std::filesystem::path& folder) {
      throw_if_error(writer(user, folder.c_str()));
    };
    core.track_writer(required(name, "name"), write, sharing_of(sharing));
  });
}

stepkeep_error* stepkeep_pin_contract(stepkeep_checkpointer* checkpoints, const char* json) {
  return with(checkpoints, [&](auto& core) { core.pin_contract(json_argument(json, "contract")); });
}

stepkeep_error* stepkeep_set_metadata(stepkeep_checkpointer* checkpoints, const char* json) {
  return with(checkpoints, [&](auto& core) { core.set_metadata(json_argument(json, "metadata")); });
}

stepkeep_error* stepkeep_set_progress(stepkeep_checkpointer* checkpoints, const char* json) {
  return with(checkpoints, [&](auto& core) { core.set_progress(json_argument(json, "progress")); });
}

stepkeep_error* stepkeep_add_listener(stepkeep_checkpointer* checkpoints,
                                      stepkeep_listener listener, void* user) {
  return with(checkpoints, [&](Checkpointer& core) {
    required(listener, "listener");
    core.add_listener([listener, user](const Event& event) {
      const auto line = to_string(event);
      const stepkeep_event translated{.struct_size = sizeof translated,
                                      .kind = static_cast<int32_t>(event.kind),
                                      .step = event.step,
                                      .path = event.path.c_str(),
                                      .message = event.message.c_str(),
                                      .line = line.c_str(),
                                      .bytes = event.bytes,
                                      .seconds = event.seconds};
      throw_if_error(listener(user, &translated));
    });
  });
}

stepkeep_error* stepkeep_set_interrupt(stepkeep_checkpointer* checkpoints,
                                       stepkeep_error* (*check)(void* user), void* user) {
  return with(checkpoints, [&](Checkpointer& core) {
    required(check, "check");
    core.set_interrupt([check, user] { throw_if_error(check(user)); });
  });
}

stepkeep_error* stepkeep_on_train_begin(stepkeep_checkpointer* checkpoints, stepkeep_start* start) {
  return with_start(checkpoints, start, [](auto& core) { return core.on_train_begin(); });
}

stepkeep_error* stepkeep_on_before_optimizer_step(stepkeep_checkpointer* checkpoints) {
  return with(checkpoints, [](auto& core) { core.on_before_optimizer_step(); });
}

stepkeep_error* stepkeep_on_step_end(stepkeep_checkpointer* checkpoints, int64_t step, bool* stop) {
  return with_stop(checkpoints, stop, [&](auto& core) { return core.on_step_end(step); });
}

stepkeep_error* stepkeep_on_evaluation(stepkeep_checkpointer* checkpoints, int64_t step,
                                       const char* const* names, const double* values, size_t count,
                                       bool* stop) {
  return with_stop(checkpoints, stop, [&](Checkpointer& core) {
    Metrics metrics;
    for (size_t i = 0; i < count; ++i) {
      metrics[required(required(names, "names")[i], "metric name")] = required(values, "values")[i];
    }
    return core.on_evaluation(step, metrics);
  });
}

stepkeep_error* stepkeep_on_epoch_end(stepkeep_checkpointer* checkpoints, bool* stop) {
  return with_stop(checkpoints, stop, [](auto& core) { return core.on_epoch_end(); });
}

stepkeep_error* stepkeep_poll(stepkeep_checkpointer* checkpoints, bool* stop) {
  return with_stop(checkpoints, stop, [](auto& core) { return core.poll(); });
}

stepkeep_error* stepkeep_on_train_end(stepkeep_checkpointer* checkpoints) {
  return with(checkpoints, [](auto& core) { core.on_train_end(); });
}

stepkeep_error* stepkeep_on_failure(stepkeep_checkpointer* checkpoints) {
  return with(checkpoints, [](auto& core) { core.on_failure(); });
}

stepkeep_error* stepkeep_save(stepkeep_checkpointer* checkpoints, int64_t step, const char* options,
                              const char** path) {
  return with_text(checkpoints, path,
                   [&](auto& core) { return core.save(step, save_options(options)); });
}

stepkeep_error* stepkeep_request_save(stepkeep_checkpointer* checkpoints) {
  return guarded([&] { required(checkpoints, "checkpointer")->core.request_save(); });
}

stepkeep_error* stepkeep_wait(stepkeep_checkpointer* checkpoints) {
  return with(checkpoints, [](auto& core) { core.wait(); });
}

stepkeep_error* stepkeep_restore(stepkeep_checkpointer* checkpoints, const char* which,
                                 const char* options, stepkeep_start* start) {
  return with_start(checkpoints, start, [&](Checkpointer& core) {
    return core.restore(required(which, "which"), restore_options(options));
  });
}

stepkeep_error* stepkeep_rollback(stepkeep_checkpointer* checkpoints, const char* which,
                                  stepkeep_start* start) {
  return with_start(checkpoints, start,
                    [&](auto& core) { return core.rollback(required(which, "which")); });
}

stepkeep_error* stepkeep_load_weights(stepkeep_checkpointer* checkpoints, const char* which,
                                      const char* options, const char** report) {
  return with_text(checkpoints, report, [&](Checkpointer& core) {
    const auto left = core.load_weights(required(which, "which"), load_options(options));
    return dump_json({{"missing", boost::json::value_from(left.missing)},
                      {"unused", boost::json::value_from(left.unused)}});
  });
}

stepkeep_error* stepkeep_export_weights(stepkeep_checkpointer* checkpoints, const char* options,
                                        const char** path) {
  return with_text(checkpoints, path,
                   [&](auto& core) { return core.export_weights(export_options(options)); });
}

stepkeep_error* stepkeep_list(stepkeep_checkpointer* checkpoints, const char** json) {
  return with_text(checkpoints, json, [](const Checkpointer& core) {
    boost::json::array infos;
    for (const auto& info : core.list()) infos.push_back(to_json(info));
    return dump_json(std::move(infos));
  });
}

stepkeep_error* stepkeep_verify(stepkeep_checkpointer* checkpoints, const char* which) {
  return with(checkpoints, [&](auto& core) { core.verify(required(which, "which")); });
}
