#pragma once

#include <boost/json/value_from.hpp>
#include <boost/json/value_to.hpp>
#include <utility>

#include "stepkeep/stateful.hpp"

namespace stepkeep {

/// A variable as an item: a number, a string, a container, or any type that Boost.JSON converts.
template <class T>
class Value final : public Stateful {
 public:
  explicit Value(T& variable) : variable_(&variable) {}

  State capture() override { return {.value = boost::json::value_from(std::as_const(*variable_))}; }

  RestorePlan check(const State& saved) override {
    static_cast<void>(boost::json::value_to<T>(saved.value));
    return {};
  }

  void apply(const State& saved) override { *variable_ = boost::json::value_to<T>(saved.value); }

 private:
  T* variable_;
};

}  // namespace stepkeep
