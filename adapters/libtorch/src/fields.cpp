#include "stepkeep/libtorch/fields.hpp"

#include "field_reader.hpp"
#include "field_writer.hpp"

namespace stepkeep::libtorch {
namespace {

class VisitedState final : public Stateful {
 public:
  VisitedState(std::function<void(Fields&)> visit, Json contract)
      : visit_(std::move(visit)), contract_(std::move(contract)) {}

  State capture() override {
    NamedTensors tensors;
    auto value = write(tensors);
    return {.tensors = view_all(tensors, Role::other), .value = std::move(value)};
  }

  Json contract() override { return contract_; }

  RestorePlan check(const State& saved) override {
    NamedTensors live;
    write(live);
    staging_ = std::make_unique<Staging>(saved, live);
    read(saved, FieldReader::Pass::check);
    return staging_->plan(Role::other);
  }

  void apply(const State& saved) override {
    read(saved, FieldReader::Pass::assign);
    staging_.reset();
  }

 private:
  boost::json::object write(NamedTensors& tensors) const {
    FieldWriter writer(tensors, "");
    visit_(writer);
    return std::move(writer).take();
  }

  void read(const State& saved, FieldReader::Pass pass) {
    FieldReader reader(saved.value, "the saved state", *staging_, pass);
    visit_(reader);
    reader.check_all_visited();
  }

  std::function<void(Fields&)> visit_;
  Json contract_;
  std::unique_ptr<Staging> staging_;
};

}  // namespace

void Fields::operator()(std::string_view name, at::Tensor& field) {
  visit_tensor(name, field, Form::required);
}

void Fields::optional(std::string_view name, at::Tensor& field) {
  visit_tensor(name, field, Form::optional);
}

void Fields::any_shape(std::string_view name, at::Tensor& field) {
  visit_tensor(name, field, Form::any_shape);
}

void Fields::any_shape(std::string_view name, std::optional<std::vector<at::Tensor>>& field) {
  visit_list(name, field);
}

void Fields::any_shape(std::string_view name, std::vector<at::Tensor>& field) {
  std::optional list = field;
  visit_list(name, list);
  field = std::move(list).value_or(std::vector<at::Tensor>());
}

void Fields::any_shape(std::string_view name, std::deque<at::Tensor>& field) {
  std::vector<at::Tensor> list(field.begin(), field.end());
  any_shape(name, list);
  field.assign(list.begin(), list.end());
}

std::shared_ptr<Stateful> fields_state(std::function<void(Fields&)> visit, Json contract) {
  return std::make_shared<VisitedState>(std::move(visit), std::move(contract));
}

}  // namespace stepkeep::libtorch
