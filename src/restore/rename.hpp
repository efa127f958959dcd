#pragma once

#include "format/manifest.hpp"
#include "policy/renaming.hpp"
#include "stepkeep/stateful.hpp"

namespace stepkeep {

using Warn = std::function<void(std::string message)>;

/// See `renamed` for `used`. Throws Error{invalid_use} if two tensors get one name.
void rename_tensors(std::vector<Tensor>& tensors, const Renames& rules,
                    std::set<std::string>& used);
/// Renames the tensors of weights, or the parameters of an optimizer.
void rename_item(State& saved, const ItemRecord& record, const Renames& rules,
                 std::set<std::string>& used);
void warn_of_unused(const Renames& rules, const std::set<std::string>& used, const Warn& warn);

}  // namespace stepkeep
