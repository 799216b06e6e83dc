#include "core/tokenizer/tokenizer_files.h"

#include <algorithm>
#include <fstream>
#include <set>
#include <string>

#include "core/common/files.h"
#include "core/common/json.h"

namespace espalier::text {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::string_view kEndOfText = "<|endoftext|>";
constexpr std::string_view kQwenSplitPattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

json read_optional_json(const fs::path& file) {
  return fs::exists(file) ? read_json_file(file) : json::object();
}

json read_merge_lines(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) throw InputError("{} cannot be read", file.string());
  json merges = json::array();
  for (std::string line; std::getline(stream, line);) {
    if (line.ends_with('\r')) line.pop_back();
    const bool is_header = merges.empty() && line.contains("#version");
    if (!line.empty() && !is_header) merges.push_back(line);
  }
  return merges;
}

/// vocab.json and merges.txt do not specify the pre-tokenizer, so it is inferred from `tokenizer_class`.
bool uses_qwen_pre_tokenizer(const fs::path& directory, const json& config) {
  const auto name = get_field_or<std::string>(config, "tokenizer_class", "");
  if (name.empty()) {
    return get_field_or<std::string>(read_optional_json(directory / "config.json"), "model_type", "")
        .starts_with("qwen");
  }
  if (name.starts_with("Qwen2Tokenizer")) return true;
  if (name.starts_with("GPT2Tokenizer")) return false;
  throw InputError("the tokenizer class {} is supported only with a tokenizer.json, and {} has none", name,
                   directory.string());
}

json convert_vocab_and_merges(const fs::path& directory, const json& config) {
  json tokenizer_json;
  tokenizer_json["model"]["vocab"] = read_json_file(directory / "vocab.json");
  tokenizer_json["model"]["merges"] = read_merge_lines(directory / "merges.txt");
  json byte_level = {{"type", "ByteLevel"}, {"add_prefix_space", get_field_or(config, "add_prefix_space", false)}};
  if (uses_qwen_pre_tokenizer(directory, config)) {
    byte_level["use_regex"] = false;
    const json split = {{"type", "Split"}, {"pattern", {{"Regex", kQwenSplitPattern}}}, {"behavior", "Isolated"}};
    tokenizer_json["normalizer"] = {{"type", "NFC"}};
    tokenizer_json["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {split, byte_level}}};
  } else {
    tokenizer_json["pre_tokenizer"] = byte_level;
  }
  return tokenizer_json;
}

/// The config specifies a token as a content string, or as an object with flags.
json to_token_object(const json& entry) {
  return entry.is_string() ? json{{"content", entry}} : entry;
}

json find_token_id(const json& tokenizer_json, const json& token) {
  const std::string content = token.at("content");
  for (const json& added : get_field(tokenizer_json, "added_tokens")) {
    if (added.at("content") == content) return added.at("id");
  }
  return get_field(tokenizer_json.at("model").at("vocab"), content.c_str());
}

std::vector<json> list_special_tokens(const json& config) {
  std::vector<json> tokens;
  for (const char* key : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    if (!get_field(config, key).is_null()) tokens.push_back(to_token_object(config[key]));
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const json& entry : get_field(config, key)) tokens.push_back(to_token_object(entry));
  }
  return tokens;
}

/// Merges the other files' added tokens into `tokenizer_json`. For duplicate content, the first is kept.
void merge_added_tokens(const fs::path& directory, const json& config, json& tokenizer_json) {
  const std::vector<json> special_tokens = list_special_tokens(config);
  json& added = tokenizer_json["added_tokens"];
  for (const auto& entry : get_field(config, "added_tokens_decoder").items()) {
    added.push_back(entry.value());
    added.back()["id"] = json::parse(entry.key());
  }
  const json legacy_tokens = read_optional_json(directory / "added_tokens.json");
  for (const auto& entry : legacy_tokens.items()) {
    const auto has_same_content = [&](const json& token) { return token.at("content") == entry.key(); };
    added.push_back({{"content", entry.key()},
                     {"id", entry.value()},
                     {"special", std::ranges::any_of(special_tokens, has_same_content)}});
  }
  for (json token : special_tokens) {
    token["id"] = find_token_id(tokenizer_json, token);
    token["special"] = true;
    if (!token["id"].is_null()) added.push_back(std::move(token));
  }
  std::set<json> contents;
  for (json& token : std::exchange(added, json::array())) {
    if (contents.insert(token.at("content")).second) added.push_back(std::move(token));
  }
}

json make_post_processor(const json& config, const json& tokenizer_json) {
  json post_processor = {{"type", "TemplateProcessing"}};
  const auto add_if_enabled = [&](const char* flag, const char* key) {
    if (!get_field_or(config, flag, false)) return;
    const json id = find_token_id(tokenizer_json, to_token_object(config.at(key)));
    if (id.is_null()) throw InputError("the tokenizer sets {}, but its {} is not in the vocabulary", flag, key);
    post_processor["single"].push_back({{"SpecialToken", {{"id", key}}}});
    post_processor["special_tokens"][key]["ids"].push_back(id);
  };
  add_if_enabled("add_bos_token", "bos_token");
  post_processor["single"].push_back({{"Sequence", {{"id", "A"}}}});
  add_if_enabled("add_eos_token", "eos_token");
  return post_processor;
}

[[noreturn]] void throw_missing_tokenizer(const fs::path& directory) {
  if (fs::exists(directory / "tokenizer.model")) {
    throw InputError(
        "{} has its tokenizer only as SentencePiece's tokenizer.model. Write a tokenizer.json beside it, in Python: "
        "transformers.AutoTokenizer.from_pretrained(path).save_pretrained(path)",
        directory.string());
  }
  throw InputError("{} has no tokenizer. Copy the model's tokenizer.json, or its vocab.json and merges.txt, there",
                   directory.string());
}

}  // namespace

json read_tokenizer_config(const fs::path& directory) {
  json config = read_optional_json(directory / "tokenizer_config.json");
  if (!config.contains("added_tokens_decoder"))
    config.update(read_optional_json(directory / "special_tokens_map.json"));
  return config;
}

json read_generation_config(const fs::path& model_directory) {
  return read_optional_json(model_directory / "generation_config.json");
}

std::vector<TokenId> read_stop_tokens(const fs::path& model_directory) {
  json ids = get_field(read_generation_config(model_directory), "eos_token_id");
  if (ids.is_null()) ids = get_field(read_optional_json(model_directory / "config.json"), "eos_token_id");
  // Iterating over a JSON scalar yields the scalar once.
  std::vector<TokenId> tokens;
  for (const json& id : ids) {
    if (id.is_number_unsigned()) tokens.push_back(to_token_id(id));
  }
  return tokens;
}

std::map<std::string, std::string> read_special_tokens(const fs::path& model_directory) {
  json config = read_tokenizer_config(model_directory);
  if (const json extra = get_field(config, "extra_special_tokens"); extra.is_object()) config.update(extra);
  std::map<std::string, std::string> tokens;
  for (const auto& [key, value] : config.items()) {
    const json& content = value.is_object() ? get_field(value, "content") : value;
    if (key.ends_with("_token") && content.is_string()) tokens[key] = content;
  }
  return tokens;
}

std::map<std::string, std::string> read_chat_templates(const fs::path& directory) {
  std::map<std::string, std::string> templates;
  if (const fs::path file = directory / "chat_template.jinja"; fs::exists(file)) {
    templates[kDefaultTemplate] = MappedFile(file).get_text();
  }
  std::error_code ignored_error;
  for (const fs::path& file : fs::directory_iterator(directory / "additional_chat_templates", ignored_error)) {
    if (file.extension() == ".jinja") templates[file.stem()] = MappedFile(file).get_text();
  }
  if (!templates.empty()) return templates;
  json template_field = get_field(read_optional_json(directory / "chat_template.json"), "chat_template");
  if (template_field.is_null()) template_field = get_field(read_tokenizer_config(directory), "chat_template");
  if (template_field.is_string()) return {{kDefaultTemplate, template_field.get<std::string>()}};
  for (const json& entry : template_field) templates.emplace(entry.at("name"), entry.at("template"));
  return templates;
}

json read_tokenizer_json(const fs::path& directory) {
  json config = read_tokenizer_config(directory);
  if (fs::exists(directory / "tokenizer.json")) {
    json tokenizer_json = read_json_file(directory / "tokenizer.json");
    merge_added_tokens(directory, config, tokenizer_json);
    return tokenizer_json;
  }
  if (!fs::exists(directory / "vocab.json") || !fs::exists(directory / "merges.txt"))
    throw_missing_tokenizer(directory);
  for (const char* key : {"bos_token", "eos_token"}) config.emplace(key, kEndOfText);
  json tokenizer_json = convert_vocab_and_merges(directory, config);
  merge_added_tokens(directory, config, tokenizer_json);
  tokenizer_json["post_processor"] = make_post_processor(config, tokenizer_json);
  return tokenizer_json;
}

}  // namespace espalier::text
