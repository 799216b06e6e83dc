#include "core/tokenizer/tokenizer.h"

#include <ranges>
#include <set>
#include <string>

#include "core/tokenizer/bpe.h"
#include "core/tokenizer/chat.h"
#include "core/tokenizer/components.h"
#include "core/tokenizer/tokenizer_files.h"
#include "core/tokenizer/unicode.h"

namespace espalier {

using text::get_field;
using text::get_field_or;
using text::Piece;
using text::PieceSink;

/// The members are declared in processing order.
struct Tokenizer::Pipeline {
  text::AddedTokens raw_tokens;
  std::vector<text::Normalizer> normalizers;
  text::AddedTokens normalized_tokens;
  std::vector<text::PreTokenizer> pre_tokenizers;
  text::Bpe bpe;
  text::SpecialTokenTemplate token_template;
  text::TokenDecoder decode_token;
  std::set<TokenId> added_ids;

  explicit Pipeline(const nlohmann::json& tokenizer_json)
      : normalizers(text::read_normalizers(get_field(tokenizer_json, "normalizer"))),
        pre_tokenizers(text::read_pre_tokenizers(get_field(tokenizer_json, "pre_tokenizer"))),
        bpe(tokenizer_json.at("model")),
        token_template(text::read_post_processors(get_field(tokenizer_json, "post_processor"))),
        decode_token(bpe.get_vocabulary(), text::is_byte_level(get_field(tokenizer_json, "pre_tokenizer"))) {
    std::set<std::string> contents;
    for (const nlohmann::json& entry : get_field(tokenizer_json, "added_tokens")) {
      const std::string content = entry.at("content");
      if (contents.insert(content).second) add_token(content, entry);
    }
  }

  void add_token(const std::string& content, const nlohmann::json& entry) {
    const text::AddedToken token{.id = text::to_token_id(entry.at("id")),
                                 .single_word = get_field_or(entry, "single_word", false),
                                 .lstrip = get_field_or(entry, "lstrip", false),
                                 .rstrip = get_field_or(entry, "rstrip", false)};
    const bool is_normalized = get_field_or(entry, "normalized", !get_field_or(entry, "special", false));
    const std::string match_text = is_normalized ? normalize(content, {}) : content;
    decode_token.add_token(token.id, match_text);
    added_ids.insert(token.id);
    (is_normalized ? normalized_tokens : raw_tokens).add(match_text, token);
  }

  std::string normalize(std::string_view raw, const Job& job) const {
    std::string result(raw);
    for (const text::Normalizer& normalizer : normalizers) result = normalizer(result, job);
    return result;
  }

  /// Returns a sink that passes each piece through every pre-tokenizer, and then to `sink`.
  PieceSink chain_pre_tokenizers(PieceSink sink) const {
    for (const text::PreTokenizer& pre_tokenizer : std::views::reverse(pre_tokenizers)) {
      sink = [&pre_tokenizer, next = std::move(sink)](Piece piece) { pre_tokenizer(piece, next); };
    }
    return sink;
  }

  /// Appends the ids of `text` to `ids`, without the post-processor's special tokens.
  void encode(std::string_view text, text::Bpe::WordCache& cache, std::vector<TokenId>& ids, const Job& job) const {
    text::require_utf8(text, job);
    const std::function<void(TokenId)> on_token = [&](TokenId id) {
      job.throw_if_stopped();
      ids.push_back(id);
    };
    const PieceSink on_text = chain_pre_tokenizers([&](Piece piece) { bpe.encode(piece.text, cache, ids, job); });
    raw_tokens.split({.text = text, .is_text_start = true}, on_token, [&](Piece raw) {
      normalized_tokens.split({normalize(raw.text, job), raw.is_text_start}, on_token, on_text);
    });
  }
};

namespace {

auto read_tokenizer_files(const std::filesystem::path& directory, const auto& read) {
  try {
    return read(directory);
  } catch (const nlohmann::json::exception& error) {
    throw InputError("the tokenizer's files in {} are malformed: {}", directory.string(), error.what());
  }
}

}  // namespace

Tokenizer::Tokenizer(const std::filesystem::path& model_directory)
    : directory_(model_directory),
      pipeline_(read_tokenizer_files(model_directory, [](const std::filesystem::path& directory) {
        return std::make_unique<const Pipeline>(text::read_tokenizer_json(directory));
      })) {}

Tokenizer::~Tokenizer() = default;

std::vector<TokenId> Tokenizer::encode(std::string_view text, const Job& job) const {
  std::vector<TokenId> ids = pipeline_->token_template.prefix;
  text::Bpe::WordCache cache;
  pipeline_->encode(text, cache, ids, job);
  ids.insert(ids.end(), pipeline_->token_template.suffix.begin(), pipeline_->token_template.suffix.end());
  return ids;
}

std::vector<std::vector<TokenId>> Tokenizer::encode(std::span<const Conversation> chats, const Job& job) const {
  if (chats.empty()) return {};
  const auto render = [&](const std::filesystem::path& directory) { return text::render_chats(directory, chats, job); };
  std::vector<std::vector<TokenId>> rows;
  text::Bpe::WordCache cache;
  for (const std::string& chat : read_tokenizer_files(directory_, render))
    pipeline_->encode(chat, cache, rows.emplace_back(), job);
  return rows;
}

std::optional<TokenId> Tokenizer::get_bos_token() const {
  const std::vector<TokenId>& prefix = pipeline_->token_template.prefix;
  return prefix.empty() ? std::nullopt : std::optional(prefix.front());
}

std::optional<TokenId> Tokenizer::find_special_token(const std::string& key) const {
  const auto tokens = read_tokenizer_files(directory_, text::read_special_tokens);
  if (!tokens.contains(key)) return std::nullopt;
  std::vector<TokenId> ids;
  text::Bpe::WordCache cache;
  pipeline_->encode(tokens.at(key), cache, ids, {});
  return ids.size() == 1 ? std::optional(ids.front()) : std::nullopt;
}

bool Tokenizer::is_added_token(TokenId id) const {
  return pipeline_->added_ids.contains(id);
}

std::size_t Tokenizer::get_byte_count(TokenId id) const {
  return pipeline_->decode_token(id).size();
}

std::vector<std::string> Tokenizer::decode(std::span<const TokenId> ids) const {
  std::vector<std::string> texts;
  std::string pending;
  for (const TokenId id : ids) {
    pending += pipeline_->decode_token(id);
    texts.push_back(text::take_complete_characters(pending));
  }
  return texts;
}

}  // namespace espalier
