#pragma once

// A model and a training loop without a framework.

#include <algorithm>
#include <deque>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "support/basics.hpp"

namespace stepkeep::test {

/// Named float tensors and a JSON value.
class Toy : public Stateful {
 public:
  struct Part {
    std::string name;
    Shape shape;
    Role role;
    std::shared_ptr<std::vector<float>> values;
    std::optional<Slice> slice{};
  };

  std::deque<Part> parts;
  Json value;

  std::vector<float>& add(std::string name, Shape shape, Role role = Role::parameter,
                          float fill = 0) {
    const auto count = std::accumulate(shape.begin(), shape.end(), Step{1}, std::multiplies{});
    parts.push_back({std::move(name), std::move(shape), role,
                     std::make_shared<std::vector<float>>(count, fill)});
    return *parts.back().values;
  }

  /// Gives the tensor `original` a second name.
  void tie(std::string name, const std::string& original) {
    parts.push_back(part(original));
    parts.back().name = std::move(name);
  }

  Part& part(const std::string& name) {
    for (auto& each : parts) {
      if (each.name == name) return each;
    }
    throw std::out_of_range(name);
  }
  std::vector<float>& operator[](const std::string& name) { return *part(name).values; }

  State capture() override {
    State state{.value = value};
    for (const auto& [name, shape, role, values, slice] : parts) {
      state.tensors.push_back({.name = name,
                               .shape = shape,
                               .data = values->data(),
                               .role = role,
                               .slice = slice,
                               .owner = values});
    }
    return state;
  }
  void apply(const State& saved) override { value = saved.value; }
};

/// One process's life: a model whose weights always equal the step, an optimizer, and a
/// Checkpointer whose events are recorded.
struct Job {
  Toy model;
  Toy optimizer;
  std::vector<Event> events;
  Checkpointer checkpoints;
  Step step = 0;

  template <class... Outside>
  explicit Job(Settings settings, const Outside&... environment)
      : checkpoints((settings.quiet = true, std::move(settings)), environment...) {
    model.add("weight", {2, 3});
    optimizer.add("weight.moment", {2, 3}, Role::optimizer_state);
    checkpoints.track("model", model);
    checkpoints.track("optimizer", optimizer);
    checkpoints.add_listener([this](const Event& event) { events.push_back(event); });
  }

  float& weight() { return model["weight"][0]; }

  Step begin() { return step = checkpoints.on_train_begin().step; }

  Control update() {
    checkpoints.on_before_optimizer_step();
    for (auto& each : model["weight"]) each += 1;
    for (auto& each : optimizer["weight.moment"]) each -= 1;
    return checkpoints.on_step_end(++step);
  }

  /// Trains until `last`, or until it is told to stop.
  Job& train_to(Step last) {
    while (step < last && !update().stop) {
    }
    return *this;
  }

  /// A whole run, from its start to its end.
  Job& run_to(Step last) {
    begin();
    train_to(last).checkpoints.on_train_end();
    return *this;
  }

  /// The steps of the events of one kind, once all in flight is done.
  std::vector<Step> steps_of(Event::Kind kind) {
    checkpoints.wait();
    std::vector<Step> steps;
    for (const auto& event : events) {
      if (event.kind == kind) steps.push_back(event.step);
    }
    return steps;
  }
  std::vector<Step> committed() { return steps_of(Event::Kind::committed); }
  /// The steps that the run folder holds, once all in flight is done.
  std::vector<Step> kept() {
    checkpoints.wait();
    return steps_in(checkpoints);
  }
  std::vector<Step> set_aside() const {
    std::vector<Step> steps;
    for (const auto& info : checkpoints.list()) {
      if (info.set_aside) steps.push_back(info.step);
    }
    return steps;
  }
  /// Every event so far, a line each.
  std::string log() const {
    std::string text;
    for (const auto& event : events) text += to_string(event) + "\n";
    return text;
  }
};

/// Changes one bit of a file's last byte.
inline void flip_a_bit(const fs::path& path) {
  auto text = read_file(path);
  text.back() = static_cast<char>(text.back() ^ 1);
  write_file(path, text);
}

/// The names in a folder, sorted.
inline std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

}  // namespace stepkeep::test
