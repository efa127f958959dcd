#include "item.hpp"

#include <cstddef>
#include <exception>
#include <utility>

#include "boundary.hpp"
#include "tensor.hpp"
#include "world.hpp"

struct stepkeep_state {
  stepkeep::State state;
  std::vector<std::string> ignored;
  /// Kept, so that a callback which drops an error cannot save a checkpoint with a tensor missing.
  std::exception_ptr first_failure;
};

namespace stepkeep::c {
namespace {

template <class Callback>
stepkeep_state collect(const Callback& callback) {
  stepkeep_state collected;
  throw_if_error(callback(&collected));
  if (collected.first_failure) std::rethrow_exception(collected.first_failure);
  return collected;
}

class CallbackItem final : public Stateful {
 public:
  explicit CallbackItem(const stepkeep_item& item) : item_(item) {
    required(item.capture, "item's capture");
    if (item.contract != nullptr) contract_ = json_argument(item.contract, "the item's contract");
    if (item.identity != nullptr) identity_ = json_argument(item.identity, "the item's identity");
    if (item.options == nullptr) return;
    const auto options = json_argument(item.options, "the item's options");
    if (!options.is_object()) refuse("the item's options", "they are no JSON object");
    options_ = options.get_object();
  }

  State capture() override {
    auto collected = collect([&](stepkeep_state* state) {
      state->state.tensors.reserve(last_count_);
      return item_.capture(item_.user, state);
    });
    last_count_ = collected.state.tensors.size();
    return std::move(collected.state);
  }

  Sharing sharing() override { return sharing_of(item_.sharing); }
  Json contract() override { return contract_; }
  Json identity() override { return identity_; }
  bool is_optional() override { return item_.is_optional; }
  bool holds_data_place() override { return item_.holds_data_place; }
  ItemOptions options() override { return {.values = options_, .optimizer = item_.optimizer}; }

  void keep_live(const std::set<std::string>& options) override {
    if (item_.keep_live == nullptr) return;
    const auto text = dump_json(boost::json::array(options.begin(), options.end()));
    throw_if_error(item_.keep_live(item_.user, text.c_str()));
  }

  RestorePlan check(const State& saved) override {
    // It changes nothing, so a value that nobody can take is refused before anything is filled.
    if (item_.check == nullptr && item_.apply == nullptr) Stateful::apply(saved);
    if (item_.check == nullptr) return Stateful::check(saved);
    const stepkeep_saved view(saved);
    auto plan =
        collect([&](stepkeep_state* targets) { return item_.check(item_.user, &view, targets); });
    return {.targets = std::move(plan.state.tensors), .ignored = std::move(plan.ignored)};
  }

  void apply(const State& saved) override {
    if (item_.apply == nullptr) {
      Stateful::apply(saved);
      return;
    }
    const stepkeep_saved view(saved);
    throw_if_error(item_.apply(item_.user, &view));
  }

  bool reshard(const State& first, const Resharding& resharding) override {
    const stepkeep_saved view(first);
    stepkeep_resharding given{sizeof given, &view, resharding.saved_ranks, resharding.seed, false};
    if (item_.reshard != nullptr) throw_if_error(item_.reshard(item_.user, &given));
    return given.goes_on;
  }

  std::string warning_at(Stage stage) override {
    if (stage != Stage::start || item_.apply != nullptr || capture().value.is_null()) return "";
    return "it has a value and no `apply`, so it cannot be resumed once that value has changed";
  }

 private:
  stepkeep_item item_;
  Json contract_;
  Json identity_;
  boost::json::object options_;
  std::size_t last_count_ = 0;  ///< Of tensors in a capture.
};

template <class Work>
stepkeep_error* update_state(stepkeep_state* state, const Work& work) {
  return guarded([&] {
    try {
      work();
    } catch (...) {
      if (state != nullptr && !state->first_failure)
        state->first_failure = std::current_exception();
      throw;
    }
  });
}

}  // namespace

const Tensor& saved_tensor(const stepkeep_saved* saved, std::size_t index) {
  const auto& tensors = *required(saved, "saved")->tensors;
  if (index >= tensors.size()) refuse("index", "it is past the last saved tensor");
  return tensors[index];
}

std::shared_ptr<Stateful> make_item(const stepkeep_item* given, std::string_view argument) {
  return std::make_shared<CallbackItem>(read_struct(given, argument));
}

}  // namespace stepkeep::c

using namespace stepkeep::c;

stepkeep_error* stepkeep_state_add(stepkeep_state* state, const stepkeep_tensor* tensor) {
  return update_state(state, [&] {
    auto borrowed = borrow(read_struct(tensor, "tensor"));
    required(state, "state")->state.tensors.push_back(std::move(borrowed));
  });
}

stepkeep_error* stepkeep_state_add_flat(stepkeep_state* state, const stepkeep_tensor* tensor,
                                        const int64_t* whole, size_t ndim, int64_t offset) {
  return update_state(state, [&] {
    auto borrowed = borrow(read_struct(tensor, "tensor"));
    if (ndim > 0) required(whole, "whole");
    borrowed.slice = {.whole = stepkeep::Shape(whole, whole + ndim), .offset = {offset}};
    required(state, "state")->state.tensors.push_back(std::move(borrowed));
  });
}

stepkeep_error* stepkeep_state_set_value(stepkeep_state* state, const char* json) {
  return update_state(
      state, [&] { required(state, "state")->state.value = json_argument(json, "the value"); });
}

stepkeep_error* stepkeep_state_ignore(stepkeep_state* state, const char* name) {
  return update_state(
      state, [&] { required(state, "state")->ignored.emplace_back(required(name, "name")); });
}

const char* stepkeep_saved_value(const stepkeep_saved* saved) {
  return saved != nullptr ? saved->value.c_str() : "null";
}

size_t stepkeep_saved_count(const stepkeep_saved* saved) {
  return saved != nullptr ? saved->tensors->size() : 0;
}

size_t stepkeep_saved_tie(const stepkeep_saved* saved, size_t index) {
  size_t first = index;
  stepkeep_error_destroy(guarded([&] {
    const auto* access = saved_tensor(saved, index).access.get();
    if (saved->first_with_access.empty()) {
      for (size_t i = 0; const auto& each : *saved->tensors)
        saved->first_with_access.emplace(each.access.get(), i++);
    }
    if (access != nullptr) first = saved->first_with_access.at(access);
  }));
  return first;
}

stepkeep_error* stepkeep_saved_describe(const stepkeep_saved* saved, size_t index,
                                        stepkeep_tensor* tensor) {
  return guarded([&] { write_struct(describe(saved_tensor(saved, index)), tensor, "tensor"); });
}

stepkeep_error* stepkeep_saved_read(const stepkeep_saved* saved, size_t index, size_t offset,
                                    void* out, size_t bytes) {
  return guarded([&] {
    if (bytes > 0) required(out, "out");
    saved_tensor(saved, index).read(offset, {static_cast<std::byte*>(out), bytes});
  });
}
