#include "stepkeep/reader.hpp"

#include "boundary.hpp"
#include "item.hpp"
#include "options.hpp"
#include "results.hpp"

struct stepkeep_reader {
  stepkeep::Reader core;
  stepkeep::Reader::Follower next{};
  std::string list{};
};

struct stepkeep_checkpoint {
  explicit stepkeep_checkpoint(stepkeep::Checkpoint opened)
      : core(std::move(opened)), info(stepkeep::dump_json(to_json(core.info()))) {}

  stepkeep::Checkpoint core;
  std::string info;
  // What the caller has last read.
  stepkeep::State state;
  std::optional<stepkeep_saved> saved;
};

using namespace stepkeep;
using namespace stepkeep::c;

stepkeep_error* stepkeep_reader_create(const char* path, stepkeep_reader** reader) {
  return guarded([&] {
    *required(reader, "place for the reader") = nullptr;
    *reader = new stepkeep_reader{Reader(required(path, "path"))};
  });
}

void stepkeep_reader_destroy(stepkeep_reader* reader) { delete reader; }

stepkeep_error* stepkeep_reader_set_interrupt(stepkeep_reader* reader,
                                              stepkeep_error* (*check)(void* user), void* user) {
  return guarded([&] {
    required(check, "check");
    required(reader, "reader")->core.set_interrupt([check, user] { throw_if_error(check(user)); });
  });
}

stepkeep_error* stepkeep_reader_list(stepkeep_reader* reader, const char** json) {
  return guarded([&] {
    reader->list = list_as_json(required(reader, "reader")->core.list());
    if (json != nullptr) *json = reader->list.c_str();
  });
}

stepkeep_error* stepkeep_reader_open(stepkeep_reader* reader, const char* which,
                                     stepkeep_checkpoint** checkpoint) {
  return guarded([&] {
    *required(checkpoint, "place for the checkpoint") = nullptr;
    *checkpoint =
        new stepkeep_checkpoint(required(reader, "reader")->core.open(required(which, "which")));
  });
}

stepkeep_error* stepkeep_reader_follow(stepkeep_reader* reader, const char* options) {
  return guarded(
      [&] { reader->next = required(reader, "reader")->core.follow(follow_options(options)); });
}

stepkeep_error* stepkeep_reader_next(stepkeep_reader* reader, stepkeep_checkpoint** checkpoint) {
  return guarded([&] {
    *required(checkpoint, "place for the checkpoint") = nullptr;
    if (!required(reader, "reader")->next) refuse("call", "stepkeep_reader_follow must come first");
    if (auto next = reader->next()) *checkpoint = new stepkeep_checkpoint(std::move(*next));
  });
}

const char* stepkeep_checkpoint_info(const stepkeep_checkpoint* checkpoint) {
  return checkpoint != nullptr ? checkpoint->info.c_str() : "null";
}

stepkeep_error* stepkeep_checkpoint_read(stepkeep_checkpoint* checkpoint, const char* item,
                                         const char* options, const stepkeep_saved** saved) {
  return guarded([&] {
    *required(saved, "place for the item") = nullptr;
    required(checkpoint, "checkpoint")->saved.reset();
    checkpoint->state = checkpoint->core.read(required(item, "item"), read_options(options));
    *saved = &checkpoint->saved.emplace(checkpoint->state);
  });
}

stepkeep_error* stepkeep_checkpoint_read_into(stepkeep_checkpoint* checkpoint, size_t count,
                                              const size_t* indices, void* const* places) {
  return guarded([&] {
    if (!required(checkpoint, "checkpoint")->saved)
      refuse("call", "stepkeep_checkpoint_read must come first");
    if (count == 0) return;
    std::vector<Tensor> tensors;
    tensors.reserve(count);
    for (const auto index : std::span(required(indices, "indices"), count))
      tensors.push_back(saved_tensor(&*checkpoint->saved, index));
    checkpoint->core.read_into(tensors, {required(places, "places"), count});
  });
}

void stepkeep_checkpoint_close(stepkeep_checkpoint* checkpoint) { delete checkpoint; }
