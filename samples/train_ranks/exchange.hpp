#pragma once

#include <torch/types.h>

#include <chrono>
#include <stdexcept>
#include <stepkeep/world.hpp>
#include <string>
#include <thread>

/// Sums small tensors over the ranks, through their store. It stands in for a process group, as not
/// every LibTorch ships Gloo's headers.
class Exchange {
 public:
  /// Empties this rank's mailboxes of what a killed attempt left. The ranks must meet before the
  /// first sum, as they do in `on_train_begin`.
  explicit Exchange(stepkeep::World world) : world_(std::move(world)) {
    for (int from = 0; from < world_.size; ++from) {
      if (from == world_.rank) continue;
      for (const int round : {0, 1}) world_.store->remove(mailbox(from, world_.rank, round));
    }
  }

  /// Adds in the order of the ranks, so that all get the same bits.
  torch::Tensor sum(const torch::Tensor& own) {
    const std::string bytes(static_cast<const char*>(own.data_ptr()), own.nbytes());
    for (int to = 0; to < world_.size; ++to) {
      if (to != world_.rank) world_.store->set(mailbox(world_.rank, to, round_), bytes);
    }
    auto total = torch::zeros_like(own);
    for (int from = 0; from < world_.size; ++from) {
      auto part = from == world_.rank ? bytes : receive(from);
      total += torch::from_blob(part.data(), own.sizes(), own.options());
    }
    round_ = 1 - round_;  // No rank is more than one sum ahead of another.
    return total;
  }

 private:
  static std::string mailbox(int from, int to, int round) {
    return c10::str("train_ranks/", from, '/', to, '/', round);
  }

  std::string receive(int from) {
    using namespace std::chrono_literals;
    const auto key = mailbox(from, world_.rank, round_);
    const auto deadline = std::chrono::steady_clock::now() + 2min;
    while (std::chrono::steady_clock::now() < deadline) {
      if (auto bytes = world_.store->get(key)) {
        world_.store->remove(key);
        return std::move(*bytes);
      }
      std::this_thread::sleep_for(200us);
    }
    throw std::runtime_error(c10::str("rank ", from, " sent no gradients"));
  }

  stepkeep::World world_;
  int round_ = 0;
};
