#pragma once

#include "cli/compare_values.hpp"
#include "policy/contract.hpp"
#include "store/checkpoint/checkpoint_reader.hpp"

namespace stepkeep::cli {

/// State to compare. A file of weights has tensors and nothing else.
struct Side {
  std::filesystem::path source;
  std::map<std::string, State> items{};
  Contract contract{};
  Json progress{};
  std::map<std::string, std::string> other_files{};  ///< From path to digest.
  /// Tensors are verified as they are compared. This verifies the bytes that are left after that.
  std::function<void()> verify_rest = [] {};
};

Side read_checkpoint(const Entry& entry);
/// Verifies those of the reader's `files` whose reads would not, and returns a `Side::verify_rest`.
std::function<void()> verify_ahead(const CheckpointReader& reader, std::vector<std::string> files);

struct Comparison {
  struct Field {
    std::string kind;  ///< "contract", "value", "item", "tensor" or "file".
    std::string item;  ///< Or "progress". Empty for the contract and for files.
    Difference difference;
  };
  struct TensorPair {
    std::string item;
    std::string name;  ///< With the item's before it.
    Tensor left;
    Tensor right;
    ValueChange change{};
  };

  std::vector<Field> fields;        ///< Only those that differ.
  std::vector<TensorPair> tensors;  ///< All that could be compared.
};

/// Throws for damage on either side.
Comparison compare(const Side& left, const Side& right);

}  // namespace stepkeep::cli
