#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "slots.hpp"

namespace stepkeep::torchscript {

/// Whether AttributeWriter and AttributeReader know this type, leaving aside the types inside it.
bool is_storable(const c10::Type& type);

/// Turns attributes into JSON and tensors, in the forms that docs/reference/format.md lists.
class AttributeWriter {
 public:
  /// An attribute that is one of the `weights`, or a view of one, is written as a reference to it.
  explicit AttributeWriter(const libtorch::NamedTensors& weights);

  /// `name` is the attribute's, and inside it grows to the like of "history[2].loss".
  Json write(const std::string& name, const c10::Type& type, const c10::IValue& value);

  std::vector<Tensor> take_tensors() { return std::move(tensors_); }

 private:
  Json write_tensor(const std::string& name, const at::Tensor& tensor);
  Json write_union(const std::string& name, const c10::Type& type, const c10::IValue& value);
  Json write_dict(const std::string& name, const c10::Type& type, const c10::IValue& value);
  Json write_object(const std::string& name, const c10::ivalue::Object& object);
  Json write_sequence(const std::string& name, const c10::Type& type,
                      c10::ArrayRef<c10::IValue> elements);

  std::map<const void*, std::string> first_names_;  ///< Of the mutable values met so far.
  std::map<const void*, libtorch::NamedTensors::value_type> weights_by_storage_;
  std::vector<Tensor> tensors_;
};

}  // namespace stepkeep::torchscript
