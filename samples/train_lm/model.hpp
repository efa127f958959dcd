#pragma once

// A small causal transformer over bytes.

#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

struct ModelSize {
  std::int64_t context = 64;
  std::int64_t width = 64;
  std::int64_t heads = 4;
  std::int64_t layers = 2;
  double dropout = 0.1;
};

class Block : public torch::nn::Module {
 public:
  explicit Block(const ModelSize& size)
      : size_(size),
        attention_norm_(register_module("attention_norm", norm(size))),
        qkv_(register_module("qkv", torch::nn::Linear(size.width, 3 * size.width))),
        mix_(register_module("mix", torch::nn::Linear(size.width, size.width))),
        mlp_norm_(register_module("mlp_norm", norm(size))),
        up_(register_module("up", torch::nn::Linear(size.width, 4 * size.width))),
        down_(register_module("down", torch::nn::Linear(4 * size.width, size.width))) {}

  static torch::nn::LayerNorm norm(const ModelSize& size) {
    return torch::nn::LayerNorm(torch::nn::LayerNormOptions({size.width}));
  }

  torch::Tensor forward(torch::Tensor x) {
    x = x + drop(attend(attention_norm_(x)));
    return x + drop(down_(torch::gelu(up_(mlp_norm_(x)))));
  }

 private:
  torch::Tensor attend(const torch::Tensor& x) {
    const auto qkv = qkv_(x).unflatten(-1, {3 * size_.heads, -1}).transpose(1, 2).chunk(3, 1);
    const auto heads = torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {},
                                                           /*dropout_p=*/0, /*is_causal=*/true);
    return mix_(heads.transpose(1, 2).flatten(2));
  }

  torch::Tensor drop(const torch::Tensor& x) {
    return torch::dropout(x, size_.dropout, is_training());
  }

  ModelSize size_;
  torch::nn::LayerNorm attention_norm_;
  torch::nn::Linear qkv_;
  torch::nn::Linear mix_;
  torch::nn::LayerNorm mlp_norm_;
  torch::nn::Linear up_;
  torch::nn::Linear down_;
};

class LanguageModel : public torch::nn::Module {
 public:
  explicit LanguageModel(const ModelSize& size)
      : tokens_(register_parameter("tokens", 0.2 * torch::randn({256, size.width}))),
        positions_(register_parameter("positions", 0.2 * torch::randn({size.context, size.width}))),
        norm_(register_module("norm", Block::norm(size))) {
    for (std::int64_t i = 0; i < size.layers; ++i) {
      blocks_.push_back(
          register_module("block" + std::to_string(i), std::make_shared<Block>(size)));
    }
  }

  /// The mean cross-entropy of each byte of `rows`, given those before it.
  torch::Tensor loss(const torch::Tensor& rows) {
    const auto bytes = rows.to(torch::kLong);
    auto x = torch::embedding(tokens_, bytes.slice(1, 0, -1)) + positions_;
    for (const auto& block : blocks_) x = block->forward(x);
    const auto logits = torch::linear(norm_(x), tokens_);  // The head is tied to the embedding.
    return torch::cross_entropy_loss(logits.flatten(0, 1), bytes.slice(1, 1).flatten());
  }

 private:
  torch::Tensor tokens_;
  torch::Tensor positions_;
  torch::nn::LayerNorm norm_;
  std::vector<std::shared_ptr<Block>> blocks_;
};
