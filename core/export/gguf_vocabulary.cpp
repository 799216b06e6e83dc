#include "core/export/gguf_vocabulary.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <ranges>
#include <set>
#include <unordered_map>

#include "core/common/errors.h"
#include "core/io/model_directory.h"
#include "core/tokenizer/components.h"
#include "core/tokenizer/tokenizer_files.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using text::flatten_components;
using text::get_field;
using text::get_field_or;

enum TokenType : std::int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

/// Maps the pre-tokenizer's steps, formatted by `describe_step`, to llama.cpp's `tokenizer.ggml.pre` value.
const std::map<std::string, std::string>& get_pre_tokenizer_names() {
  static const std::map<std::string, std::string> names{
      {"words, bytes;", "gpt-2"},
      {"digits;words, bytes;", "smollm"},
      {R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|)"
       R"(\s*[\r\n]+|\s+(?!\S)|\s+;bytes;)",
       "llama-bpe"},
      {R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|)"
       R"(\s*[\r\n]+|\s+(?!\S)|\s+;bytes;)",
       "qwen2"},
      {R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
       R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
       R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+;bytes;)",
       "tekken"},
      {R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|)"
       R"(\s*[\r\n]+|\s+(?!\S)|\s+;bytes;)",
       "qwen35"},
      {R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
       R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
       R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+;bytes;)",
       "gpt-4o"},
      {R"( ?[^(\s|[.,!?…。，、।۔،])]+;bytes;)", "bloom"}};
  return names;
}

std::string describe_step(const json& step) {
  const auto& type = step.at("type").get_ref<const std::string&>();
  if (type == "Split") return get_field_or<std::string>(step.at("pattern"), "Regex", type);
  if (type == "Digits" && get_field_or(step, "individual_digits", false)) return "digits";
  if (type == "ByteLevel" && !get_field_or(step, "add_prefix_space", true)) {
    return get_field_or(step, "use_regex", true) ? "words, bytes" : "bytes";
  }
  return type;
}

std::string get_pre_tokenizer_name(const json& tokenizer_json) {
  std::string steps;
  for (const json* step : flatten_components(get_field(tokenizer_json, "pre_tokenizer"), "pretokenizers")) {
    steps += fmt::format("{};", describe_step(*step));
  }
  if (get_pre_tokenizer_names().contains(steps)) return get_pre_tokenizer_names().at(steps);
  throw InputError(
      "GGUF export does not support this pre-tokenizer; it supports those of GPT-2, SmolLM, "
      "Llama 2 and 3, Mistral, Qwen, Gemma, gpt-oss and BLOOM");
}

/// Returns where the tokenizer prepends a space: "always", "first" or "never". Rejects steps that llama.cpp's
/// SentencePiece does not have, which only replaces spaces with U+2581.
std::string read_prepend_scheme(const json& tokenizer_json) {
  constexpr const char* kMetaspace = "\u2581";
  std::string scheme = "never";
  auto steps = flatten_components(get_field(tokenizer_json, "normalizer"), "normalizers");
  steps.append_range(flatten_components(get_field(tokenizer_json, "pre_tokenizer"), "pretokenizers"));
  bool replaces_spaces = false;
  for (const json* step : steps) {
    const auto& type = step->at("type").get_ref<const std::string&>();
    if (type == "Prepend" && step->at("prepend") == kMetaspace) {
      scheme = "always";
    } else if (type == "Replace" && step->at("pattern") == json{{"String", " "}} && step->at("content") == kMetaspace) {
      replaces_spaces = true;
    } else if (type == "Metaspace" && step->at("replacement") == kMetaspace) {
      replaces_spaces = true;
      if (get_field_or(*step, "add_prefix_space", true))
        scheme = get_field_or<std::string>(*step, "prepend_scheme", "always");
    } else if (type == "Split" && step->at("pattern") == json{{"String", " "}} && replaces_spaces) {
      // Gemma splits at spaces, of which none is left.
      continue;
    } else {
      throw InputError("this tokenizer has byte_fallback and the step {}, which llama.cpp's SentencePiece lacks", type);
    }
  }
  if (!replaces_spaces) throw InputError("this tokenizer has byte_fallback, but no Metaspace step as llama.cpp's has");
  return scheme;
}

/// llama.cpp applies no normalizer. NFC is accepted, since nearly all text is already in that form.
void reject_normalizers(const json& tokenizer_json) {
  for (const json* step : flatten_components(get_field(tokenizer_json, "normalizer"), "normalizers")) {
    if (step->at("type") == "NFC") continue;
    throw InputError("this tokenizer has the normalizer {}, which llama.cpp lacks", step->at("type").dump());
  }
}

/// Returns each BPE merge as "left right".
std::vector<std::string> read_merges(const json& model) {
  std::vector<std::string> merges;
  for (const json& merge : model.at("merges")) {
    merges.push_back(merge.is_array() ? merge.at(0).get<std::string>() + ' ' + merge.at(1).get<std::string>()
                                      : merge.get<std::string>());
  }
  return merges;
}

/// llama.cpp merges the pair with the highest token score and tokenizers the lowest-ranked merge, so score = -rank.
std::vector<float> compute_merge_scores(const std::vector<std::string>& tokens,
                                        const std::vector<std::string>& merges) {
  std::unordered_map<std::string, std::size_t> ranks;
  for (std::string merge : merges) {
    std::erase(merge, ' ');
    ranks.emplace(std::move(merge), ranks.size());
  }
  std::vector<float> scores;
  for (const std::string& token : tokens) {
    const auto found = ranks.find(token);
    scores.push_back(-static_cast<float>(found == ranks.end() ? ranks.size() : found->second));
  }
  return scores;
}

class VocabularyWriter {
 public:
  VocabularyWriter(const fs::path& directory, const json& config, std::int64_t vocab_size)
      : directory_(directory),
        config_(config),
        tokenizer_json_(text::read_tokenizer_json(directory)),
        tokenizer_config_(text::read_tokenizer_config(directory)),
        tokens_(vocab_size),
        types_(vocab_size, kUnused) {}

  gguf::Metadata make_metadata() {
    const json& model = tokenizer_json_.at("model");
    const bool is_sentencepiece = get_field_or(model, "byte_fallback", false);
    add_tokens(is_sentencepiece);
    if (is_sentencepiece) {
      set_key("model", std::string("llama"));
      set_key("scores", compute_merge_scores(tokens_, read_merges(model)));
      const std::string scheme = read_prepend_scheme(tokenizer_json_);
      set_key("add_space_prefix", scheme != "never");
      set_key("metaspace_prepend_scheme", scheme);
    } else {
      reject_normalizers(tokenizer_json_);
      set_key("model", std::string("gpt2"));
      set_key("pre", get_pre_tokenizer_name(tokenizer_json_));
      set_key("merges", read_merges(model));
    }
    if (const auto unknown = find_token_id(get_field(model, "unk_token"))) {
      types_[*unknown] = kUnknown;
      set_key("unknown_token_id", *unknown);
    }
    add_special_tokens();
    add_chat_templates();
    set_key("tokens", std::move(tokens_));
    set_key("token_type", std::move(types_));
    return std::move(metadata_);
  }

 private:
  void set_key(const std::string& key, gguf::Value value) { metadata_["tokenizer.ggml." + key] = std::move(value); }

  void add_tokens(bool has_byte_tokens) {
    // Skip ids >= vocab_size, which have no embedding. Skip tokens that contain NUL: llama.cpp truncates them there,
    // and aborts on the resulting duplicates.
    const auto set_token = [&](const json& id, const std::string& token, TokenType type) {
      const auto index = static_cast<std::size_t>(text::to_token_id(id));
      if (index >= tokens_.size() || token.contains('\0')) return;
      tokens_[index] = token;
      types_[index] = type;
    };
    for (std::size_t id = 0; id < tokens_.size(); ++id) tokens_[id] = fmt::format("[PAD{}]", id);
    for (const auto& [token, id] : tokenizer_json_.at("model").at("vocab").get_ref<const json::object_t&>()) {
      const bool is_byte = has_byte_tokens && token.size() == 6 && token.starts_with("<0x") && token.ends_with('>');
      set_token(id, token, is_byte ? kByte : kNormal);
    }
    for (const json& added : get_field(tokenizer_json_, "added_tokens")) {
      set_token(added.at("id"), added.at("content"), get_field_or(added, "special", false) ? kControl : kUserDefined);
    }
  }

  std::optional<std::uint32_t> find_token_id(const json& token_json) const {
    if (token_json.is_null()) return std::nullopt;
    const auto found =
        std::ranges::find(tokens_, (token_json.is_object() ? token_json.at("content") : token_json).get<std::string>());
    return found == tokens_.end() ? std::nullopt : std::optional<std::uint32_t>(found - tokens_.begin());
  }

  /// `name` is "bos" or "eos". Precedence: the post-processor's `added`, tokenizer_config.json, then config.json.
  std::optional<std::uint32_t> find_boundary_token(const std::string& name, const std::vector<TokenId>& added) const {
    if (added.size() > 1) throw InputError("llama.cpp adds at most one token at each end of a text");
    if (!added.empty()) return added[0];
    if (const auto id = find_token_id(get_field(tokenizer_config_, (name + "_token").c_str()))) return id;
    const json& token_ids = get_field(config_, (name + "_token_id").c_str());
    return token_ids.empty() ? std::nullopt : std::optional(token_ids.front().get<std::uint32_t>());
  }

  void add_special_tokens() {
    const text::SpecialTokenTemplate special_tokens =
        text::read_post_processors(get_field(tokenizer_json_, "post_processor"));
    const auto bos_id = find_boundary_token("bos", special_tokens.prefix);
    const auto eos_id = find_boundary_token("eos", special_tokens.suffix);
    if (!eos_id) throw InputError("llama.cpp needs an EOS token. Set eos_token in tokenizer_config.json");
    set_key("bos_token_id", bos_id.value_or(*eos_id));
    set_key("eos_token_id", *eos_id);
    set_key("add_bos_token", !special_tokens.prefix.empty());
    // A tokenizer appends EOS only for training. llama.cpp would append it to every prompt, and rejects that setting.
    set_key("add_eos_token", false);
    if (const auto pad = find_token_id(get_field(tokenizer_config_, "pad_token"))) set_key("padding_token_id", *pad);
    add_stop_tokens(*eos_id);
  }

  /// llama.cpp stops at the eos, eot and eom token ids, and at tokens whose text is in `known_texts`.
  void add_stop_tokens(std::uint32_t eos) {
    constexpr std::array kKeys{"eot_token_id", "eom_token_id"};
    const std::set<std::string> known_texts{"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>",
                                            "<turn|>",    "<|end|>",    "<|return|>", "<|call|>"};
    std::vector<std::uint32_t> stop_ids;
    for (const auto id : text::read_stop_tokens(directory_)) {
      const auto index = static_cast<std::uint32_t>(id);
      if (index != eos && index < tokens_.size() && !std::ranges::contains(stop_ids, index)) stop_ids.push_back(index);
    }
    const auto known =
        std::ranges::stable_partition(stop_ids, [&](auto id) { return !known_texts.contains(tokens_[id]); });
    if (stop_ids.size() - known.size() > kKeys.size()) {
      throw InputError("eos_token_id has {} stop tokens, and GGUF holds {}", stop_ids.size() + 1, kKeys.size() + 1);
    }
    for (const auto& [key, id] : std::views::zip(kKeys, stop_ids)) set_key(key, id);
  }

  void add_chat_templates() {
    for (const auto& [name, source] : text::read_chat_templates(directory_)) {
      metadata_["tokenizer.chat_template" + (name == text::kDefaultTemplate ? "" : '.' + name)] = source;
    }
  }

  fs::path directory_;
  const json& config_;
  json tokenizer_json_;
  json tokenizer_config_;
  std::vector<std::string> tokens_;
  std::vector<std::int32_t> types_;
  gguf::Metadata metadata_;
};

}  // namespace

gguf::Metadata make_gguf_vocabulary(const fs::path& directory, const json& config, std::int64_t vocab_size) try {
  for (const fs::path& name : list_companion_files(directory)) require_inside_directory(directory / name, directory);
  return VocabularyWriter(directory, config, vocab_size).make_metadata();
} catch (const json::exception& error) {
  throw InputError("the tokenizer's files in {} are malformed: {}", directory.string(), error.what());
}

}  // namespace espalier
