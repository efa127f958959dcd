#include "weights/model_files.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "base/fail.hpp"
#include "format/names.hpp"

namespace stepkeep {
namespace {

constexpr const char* export_plan_file = "export.plan.json";
/// At the top of a checkpoint: the files that tokenizers and processors have written.
constexpr const char* tokenizer_list_file = "export.files.json";
/// Without a plan, the names in the file of a sharded adapter.
constexpr const char* adapter_names_file = "adapter_names.json";

// Where no library has listed its files, as in a C++ program's checkpoint, these are taken.
constexpr std::array of_a_model{
    "config.json",           "generation_config.json",    "adapter_config.json",
    "*/adapter_config.json", "adapter_model.safetensors", "*/adapter_model.safetensors"};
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

class FileChooser {
 public:
  FileChooser(const std::vector<std::string>& files, const ReadText& read)
      : files_(files.begin(), files.end()), read_(read) {}

  /// Returns whether `folder` describes a model.
  bool add_model(const std::string& folder) {
    if (files_.contains(folder + export_plan_file)) {
      add_planned(folder);
    } else {
      add_matches(folder, of_a_model);
      if (!any_config([](const std::string&) { return true; })) {
        model.files.clear();
        return false;
      }
      add_unplanned_adapters(folder);
    }
    add_tokenizer(folder);
    return true;
  }

  ModelDescription model;

 private:
  void add_matches(const std::string& folder, const auto& patterns) {
    for (const auto& file : files_) {
      if (!file.starts_with(folder)) continue;
      const auto name = file.substr(folder.size());
      const auto fits = [&](const char* pattern) {
        return ::fnmatch(pattern, name.c_str(), FNM_PATHNAME) == 0;
      };
      if (std::ranges::any_of(patterns, fits)) model.files.emplace(name, file);
    }
  }

  [[nodiscard]] bool any_config(const auto& test) const {
    return std::ranges::any_of(model.files, [&](const auto& file) {
      return is_config_file(file.first) && test(file.second);
    });
  }

  void add_planned(const std::string& folder) {
    const auto file = folder + export_plan_file;
    model.recorded_plan = parse_json(read_(file), file);
    model.plan = parse_export_plan({model.recorded_plan, file});
    if (!model.plan.refusal.empty()) fail(ErrorCode::unsupported, printable(model.plan.refusal));
    for (const auto& name : model.plan.files) {
      if (files_.contains(folder + name)) model.files.emplace(name, folder + name);
    }
    for (const auto& [inner, names] : model.plan.adapters) {
      if (model.files.contains(inner + adapter_config_file)) continue;
      fail(ErrorCode::unsupported, "cannot export the adapter without its ", adapter_config_file,
           ", which could not be written");
    }
  }

  void add_unplanned_adapters(const std::string& folder) {
    const auto weights = names::tensor_file(adapter_item);
    for (const auto& [name, file] : model.files) {
      if (name.ends_with(weights)) model.plan.adapters[name.substr(0, name.rfind(weights))];
    }
    if (const auto file = folder + adapter_names_file; files_.contains(file)) {
      const auto document = parse_json(read_(file), file);
      model.plan.adapters[""] = parse_published_names({document, file});
    }
  }

  void add_tokenizer(const std::string& folder) {
    const bool is_listed = files_.contains(tokenizer_list_file);
    if (is_listed) {
      const auto list = parse_json(read_(tokenizer_list_file), tokenizer_list_file);
      for (const auto& file : parse_strings({list, tokenizer_list_file})) {
        if (files_.contains(file))
          model.files.emplace(file.starts_with(folder) ? file.substr(folder.size()) : file, file);
      }
    } else {
      add_matches("", of_a_tokenizer);
    }
    // Other code than what a config refers to is the run's own, such as its training script.
    const auto names_code = [&](const std::string& file) {
      const bool is_of_the_model = !model.recorded_plan.is_null() && file == folder + "config.json";
      return !is_of_the_model && read_(file).find("\"auto_map\"") != std::string::npos;
    };
    if ((!is_listed || model.recorded_plan.is_null()) && any_config(names_code))
      add_matches(folder, std::array{"*.py"});
  }

  std::set<std::string> files_;
  const ReadText& read_;
};

/// Where the JSON string ends that opens at `quote`: one past its closing quote.
std::size_t end_of_string(std::string_view text, std::size_t quote) {
  auto at = quote + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at + 1, text.size());
}

/// Both are JSON strings, with their quotes.
bool is_local_path(std::string_view key, std::string_view value) {
  if (key == R"("_name_or_path")" || key == R"("name_or_path")") return value != R"("")";
  return value.starts_with("\"/") &&
         (key.ends_with("path\"") || key.ends_with("file\"") || key.ends_with("dir\""));
}

}  // namespace

ModelDescription describe_model(const std::vector<std::string>& files,
                                const std::vector<std::string>& items, const ReadText& read) {
  constexpr std::array main_items{"model", "trainable"};
  const auto* const main = std::ranges::find_first_of(main_items, items);
  if (main == main_items.end() && items.size() != 1) return {};
  const std::string item = main == main_items.end() ? items[0] : *main;
  FileChooser chooser(files, read);
  if (!chooser.add_model(item + '/') && (main == main_items.end() || !chooser.add_model("")))
    return {};
  chooser.model.item = item;
  return std::move(chooser.model);
}

// It works on the text, as a config may hold what is no JSON, such as Infinity.
std::string without_local_paths(std::string config) {
  constexpr auto none = std::string::npos;
  for (auto key = config.find('"'); key != none;) {
    auto end = end_of_string(config, key);
    const auto colon = config.find_first_not_of(" \t\r\n", end);
    const auto value = colon != none && config[colon] == ':'
                           ? config.find_first_not_of(" \t\r\n", colon + 1)
                           : none;
    if (value != none && config[value] == '"') {
      const std::string_view text = config;
      const auto length = end_of_string(text, value) - value;
      const bool is_path = is_local_path(text.substr(key, end - key), text.substr(value, length));
      if (is_path) config.replace(value, length, "null");
      end = is_path ? value : value + length;
    }
    key = config.find('"', end);
  }
  return config;
}

}  // namespace stepkeep
