// Writes the runs that test_stock_tools.py reads, into the working directory.

#include <iostream>

#include "examples.hpp"

namespace stepkeep::test {
namespace {

void write_model(Settings settings, Bag model) {
  Checkpointer checkpoints(std::move(settings));
  libtorch::track(checkpoints, model);
  checkpoints.save(1);
  checkpoints.wait();
}

/// Saves after 3 updates and after 5.
void write_descent(const std::string& name, const MakeOptimizer& make) {
  Bag model({{"a", torch::linspace(-1, 0.5, 6).view({2, 3})}, {"b", torch::linspace(2, 3, 4)}});
  const auto optimizer = make(model.parameters());
  Checkpointer checkpoints({.dir = "optimizers/" + name});
  libtorch::track(checkpoints, model, *optimizer);
  descend(*optimizer, model.parameters(), 3);
  checkpoints.save(3);
  descend(*optimizer, model.parameters(), 2);
  checkpoints.save(5);
  checkpoints.wait();
}

void write_all() {
  const auto table = torch::arange(12.0).view({3, 4});
  write_model({.dir = "dtypes"}, Bag({}, every_dtype(37)));
  write_model({.dir = "layouts"}, Bag({}, every_layout(1)));
  write_model({.dir = "shards", .max_shard_bytes = 1000}, Bag({}, every_layout(1)));
  write_model({.dir = "ties"}, Bag({{"wte", table}, {"head", table}}));
  for (const auto& [name, make] : stock_optimizers()) write_descent(name, make);
}

}  // namespace
}  // namespace stepkeep::test

int main() try {
  stepkeep::test::write_all();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
