#pragma once

#include "cli/compare_values.hpp"
#include "policy/contract.hpp"

namespace stepkeep::cli {

/// Verified state to compare. A file of weights has tensors and nothing else.
struct Side {
  std::filesystem::path source;
  std::map<std::string, State> items{};
  Contract contract{};
  Json progress{};
  std::map<std::string, std::string> other_files{};  ///< From path to digest.
};

/// Verifies all of it.
Side read_checkpoint(const Entry& entry);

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

Comparison compare(const Side& left, const Side& right);

}  // namespace stepkeep::cli
