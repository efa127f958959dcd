#pragma once

#include <array>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "format/layout.hpp"
#include "io/disk.hpp"
#include "items/frozen_weights.hpp"
#include "policy/contract.hpp"
#include "policy/division.hpp"
#include "policy/resume.hpp"
#include "ranks/coordinator.hpp"
#include "stepkeep/checkpointer.hpp"

namespace stepkeep {

/// What `skip` calls an `UntrackedOrder`.
inline constexpr const char* untracked_loader = "loader";

/// Everything that a Checkpointer tracks, in the order it was added.
class Items {
 public:
  struct Writer {
    FileWriter write;
    Sharing sharing;
  };

  /// Also notes what the item starts with, for a program that calls no hook. One that does may
  /// still load its weights before the start. If this throws, the item is not tracked.
  void add(const std::string& name, std::shared_ptr<Stateful> state, std::optional<Sharing> sharing,
           const Scope& scope, std::size_t threads);
  void add_writer(const std::string& name, FileWriter writer, Sharing sharing);

  [[nodiscard]] bool contains(const std::string& name) const { return find(name) != nullptr; }
  /// Throws Error{invalid_use} unless `name` is a tracked Stateful.
  [[nodiscard]] Stateful& at(const std::string& name) const;
  /// Throws Error{invalid_use} if `scope` leaves nothing.
  void require_some(const Scope& scope) const;
  /// As `require_some`. Also throws Error{invalid_setting} if `scope` skips a name that is neither
  /// tracked, nor given up, nor known to the checkpoint `source`.
  void require_valid(const Scope& scope, const Manifest& source = {}) const;
  /// The labels of the items of `source` that are neither tracked nor skipped.
  [[nodiscard]] std::vector<std::string> dropped(const Scope& scope, const Manifest& source) const;
  /// After a restore: the program has given up what `scope` skips and nothing tracks.
  void give_up_untracked(const Scope& scope);
  /// What a save records as skipped. It has the given-up names, so that skipping them stays valid.
  [[nodiscard]] std::vector<std::string> skipped(const Scope& scope) const;

  [[nodiscard]] std::vector<CapturedItem> capture(const Scope& scope,
                                                  const RankInfo& rank_info) const;
  /// What the items have to say at `stage`, each under its name.
  [[nodiscard]] std::vector<std::string> warnings(const Scope& scope, Stage stage) const;
  /// Tells every item of `stage`, even one that is skipped, and returns the first answer.
  [[nodiscard]] std::optional<UntrackedOrder> untracked_order(Stage stage) const;
  [[nodiscard]] bool holds_data_place(const Scope& scope) const;
  /// The names of the Statefuls, in order.
  [[nodiscard]] std::vector<std::string> names(const Scope& scope) const;
  [[nodiscard]] std::vector<Writer> writers(const Scope& scope) const;
  /// How each Stateful is shared among the ranks.
  [[nodiscard]] std::map<std::string, Sharing> sharing(const Scope& scope) const;
  [[nodiscard]] Sharing sharing_of(const std::string& name) const { return find(name)->sharing; }
  [[nodiscard]] Needs needs(const Scope& scope) const;
  [[nodiscard]] std::map<std::string, Json> contracts(const Scope& scope) const;
  [[nodiscard]] std::map<std::string, Json> identities(const Scope& scope) const;
  [[nodiscard]] bool is_optional(const std::string& name) const { return find(name)->is_optional; }

  /// The options that the program has given each Stateful.
  [[nodiscard]] std::map<std::string, ItemOptions> options() const;
  /// Later saves record `values`, which a restore has put in place of the program's.
  void note_restored_options(const std::string& name, Json values);

  /// Takes what is not finite in the item's weights now for no divergence.
  void note_non_finite(const std::string& name, std::size_t threads);

  // For `trainable_only`. See `FrozenWeights`.

  void note_starting_weights(const std::string& name, std::size_t threads);
  /// Notes those of every item.
  void note_starting_weights(std::size_t threads);
  /// Takes the weights that are left out of the `captured` items. Empty if `keep_changed_weights`
  /// has work to do whatever their values are.
  [[nodiscard]] std::optional<LeftOutWeights> take_left_out(
      std::vector<CapturedItem>& captured) const;
  /// Collective: from now on, saves hold the frozen weights that have changed on any rank. An item
  /// whose starting weights have not been noted starts now.
  void keep_changed_weights(const Scope& scope, Coordinator& ranks);
  /// Stands for the item's weights that are `left_out`. It reads them only if they
  /// `may_have_changed`.
  [[nodiscard]] Fingerprint fingerprint(const std::string& name,
                                        const std::vector<std::string>& left_out,
                                        const RankInfo& rank_info, bool may_have_changed,
                                        std::size_t threads) const;

 private:
  struct Item {
    std::string name;
    std::shared_ptr<Stateful> state;  ///< Either this or `writer` is set.
    FileWriter writer;
    Sharing sharing;
    bool is_companion = false;  ///< See `Stateful::companion_items`.
    bool is_optional = false;
    ItemOptions options{};
    Json options_in_effect{};
    NonFiniteByName non_finite_at_start{};
  };

  using WeightNames = std::set<std::array<std::string, 2>>;  ///< An item's, and its tensor's.

  void insert(Item item);
  WeightNames changed_weights(const Scope& scope, std::size_t threads);
  [[nodiscard]] const Item* find(const std::string& name) const;
  [[nodiscard]] Item& existing(const std::string& name) { return items_[places_.at(name)]; }
  [[nodiscard]] std::string list_names() const;

  std::vector<Item> items_;
  std::map<std::string, std::size_t> places_;  ///< In `items_`, by name.
  std::set<std::string> given_up_;
  std::map<std::string, FrozenWeights> frozen_;  ///< By item.
};

/// What the settings say to save and restore, unless a call has options of its own.
inline Scope scope_of(const Settings& settings,
                      const std::optional<std::vector<std::string>>& skip = {},
                      std::optional<bool> trainable_only = {}) {
  return {skip.value_or(settings.skip), trainable_only.value_or(settings.trainable_only)};
}

/// Throws, naming the tensor, unless each can be stored and reached, and has a name of its own.
void require_usable(const std::vector<Tensor>& tensors);

}  // namespace stepkeep
