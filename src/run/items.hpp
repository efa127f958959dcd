#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "format/layout.hpp"
#include "policy/contract.hpp"
#include "policy/resume.hpp"
#include "stepkeep/checkpointer.hpp"
#include "store/disk.hpp"

namespace stepkeep {

/// Everything that a Checkpointer tracks, in the order it was added.
class Items {
 public:
  struct Writer {
    FileWriter write;
    Sharing sharing;
  };

  void add(const std::string& name, std::shared_ptr<Stateful> state,
           std::optional<Sharing> sharing);
  void add_writer(const std::string& name, FileWriter writer, Sharing sharing);

  [[nodiscard]] bool contains(const std::string& name) const { return find(name) != nullptr; }
  /// Throws Error{invalid_use} unless `name` is a tracked Stateful.
  [[nodiscard]] Stateful& at(const std::string& name) const;
  /// Throws Error{invalid_setting} if `scope` skips a name that is not tracked, or leaves nothing.
  void require_valid(const Scope& scope) const;

  [[nodiscard]] std::vector<CapturedItem> capture(const Scope& scope);
  /// From now on, `trainable_only` keeps these tensors of the item even if they are frozen.
  void note_restored(const std::string& name, const State& saved);
  [[nodiscard]] std::vector<Writer> writers(const Scope& scope) const;
  /// Of each Stateful.
  [[nodiscard]] std::map<std::string, Sharing> sharing(const Scope& scope) const;
  [[nodiscard]] Needs needs(const Scope& scope) const;
  [[nodiscard]] std::map<std::string, Json> contracts(const Scope& scope) const;

 private:
  struct Item {
    std::string name;
    std::shared_ptr<Stateful> state;  ///< Either this or `writer` is set.
    FileWriter writer;
    Sharing sharing;
  };

  void insert(Item item);
  [[nodiscard]] const Item* find(const std::string& name) const;
  [[nodiscard]] std::string list_names() const;

  std::vector<Item> items_;
  /// By item, the tensors that a new process would not have by itself: once trained, or restored.
  std::map<std::string, std::set<std::string>> unique_;
};

/// Throws, naming the tensor, unless each can be stored and reached, and has a name of its own.
void require_usable(const std::vector<Tensor>& tensors);

}  // namespace stepkeep
