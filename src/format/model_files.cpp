#include "format/model_files.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <array>

namespace stepkeep {
namespace {

constexpr std::array of_a_model{"config.json",
                                "generation_config.json",
                                "*.py",
                                "adapter_config.json",
                                adapter_names_file,
                                "*/adapter_config.json",
                                "adapter_model.safetensors",
                                "*/adapter_model.safetensors"};
constexpr std::array of_a_tokenizer{"tokenizer*",
                                    "*processor_config.json",
                                    "special_tokens_map.json",
                                    "added_tokens.json",
                                    "*vocab*",
                                    "merges.txt",
                                    "*.model",
                                    "*.tiktoken",
                                    "chat_template.*",
                                    "additional_chat_templates/*"};

void add_matches(const std::vector<std::string>& files, const std::string& folder,
                 const auto& patterns, ModelFiles& chosen) {
  for (const auto& file : files) {
    if (!file.starts_with(folder)) continue;
    const auto name = file.substr(folder.size());
    const auto fits = [&](const char* pattern) {
      return ::fnmatch(pattern, name.c_str(), FNM_PATHNAME) == 0;
    };
    if (std::ranges::any_of(patterns, fits)) chosen.emplace(name, file);
  }
}

}  // namespace

ModelFiles choose_model_files(const std::vector<std::string>& files,
                              const std::vector<std::string>& items) {
  const auto is_main = [](const std::string& item) {
    return item == "model" || item == "trainable" || item == adapter_item;
  };
  ModelFiles chosen;
  const bool has_main = std::ranges::any_of(items, is_main);
  if (items.size() == 1) add_matches(files, items[0] + '/', of_a_model, chosen);
  if (has_main && chosen.empty()) add_matches(files, "", of_a_model, chosen);
  const auto is_config = [](const auto& file) { return file.first.ends_with("config.json"); };
  if (std::ranges::none_of(chosen, is_config)) return {};
  add_matches(files, "", of_a_tokenizer, chosen);
  return chosen;
}

}  // namespace stepkeep
