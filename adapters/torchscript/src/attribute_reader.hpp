#pragma once

#include <map>
#include <string>

#include "slots.hpp"

namespace stepkeep::torchscript {

/// Builds new values from what AttributeWriter wrote, in the order in which it did.
/// It changes nothing live, and leaves the new tensors for the core to fill.
class AttributeReader {
 public:
  /// `saved` must outlive the reader.
  AttributeReader(const State& saved, const libtorch::NamedTensors& weights);

  /// Throws Error{state_mismatch}, with `name`, if `form` is no value of `type`.
  c10::IValue read(const std::string& name, const c10::TypePtr& type, const Json& form);

  /// The new tensors, and the saved ones that no value has asked for.
  [[nodiscard]] RestorePlan plan() const;

 private:
  c10::IValue read_as(const std::string& name, const c10::TypePtr& type, const Json& form);
  c10::IValue read_same(const c10::Type& type, const std::string& first_name);
  at::Tensor read_tensor(const Json& form);
  c10::IValue read_union(const std::string& name, const c10::Type& type, const Json& form);
  c10::IValue read_list(const std::string& name, const c10::Type& type, const Json& form);
  c10::IValue read_dict(const std::string& name, const c10::Type& type, const Json& form);
  c10::IValue read_object(const std::string& name, const c10::ClassTypePtr& type, const Json& form);
  /// One value for each of the types inside `type`.
  std::vector<c10::IValue> read_members(const std::string& name, const c10::Type& type,
                                        const Json& form);

  std::map<std::string, const Tensor*> unclaimed_;
  std::map<std::string, c10::IValue> by_name_;  ///< The weights, and the mutable values so far.
  c10::Device module_device_ = c10::kCPU;
  std::vector<Tensor> targets_;
};

}  // namespace stepkeep::torchscript
