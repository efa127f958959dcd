#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <memory>
#include <string_view>

#include "stepkeep.h"
#include "stepkeep/stateful.hpp"

struct stepkeep_saved {
  /// `saved` must outlive it.
  explicit stepkeep_saved(const stepkeep::State& saved)
      : tensors(&saved.tensors), value(stepkeep::dump_json(saved.value)) {}

  const std::vector<stepkeep::Tensor>* tensors;
  std::string value;
  /// Filled when it is needed.
  mutable boost::unordered_flat_map<const void*, std::size_t> first_with_access;
};

namespace stepkeep::c {

/// Refuses a null `saved`, and an index past its tensors.
const Tensor& saved_tensor(const stepkeep_saved* saved, std::size_t index);

/// The item whose state the callbacks of `given` supply.
std::shared_ptr<Stateful> make_item(const stepkeep_item* given, std::string_view argument);

}  // namespace stepkeep::c
