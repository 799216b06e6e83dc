#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/common/corpus.h"
#include "core/common/job.h"
#include "core/tokenizer/token_id.h"

namespace espalier {

/// A model's BPE tokenizer, byte-level or SentencePiece-style. Its ids equal those of Hugging Face's `tokenizers`.
class Tokenizer {
 public:
  /// Reads tokenizer.json, or vocab.json with merges.txt. Throws InputError that names any unsupported component.
  explicit Tokenizer(const std::filesystem::path& model_directory);
  ~Tokenizer();

  /// Encodes UTF-8 text, with the special tokens that the tokenizer adds by default. Thread-safe.
  std::vector<TokenId> encode(std::string_view text, const Job& job = {}) const;
  /// The ids of transformers' apply_chat_template, for each chat.
  std::vector<std::vector<TokenId>> encode(std::span<const Conversation> chats, const Job& job = {}) const;

  /// The token that `encode` prepends to plain text, if any.
  std::optional<TokenId> get_bos_token() const;
  /// The id of a named special token, such as "pad_token".
  std::optional<TokenId> find_special_token(const std::string& key) const;
  bool is_added_token(TokenId id) const;
  /// The length of the token's text in UTF-8.
  std::size_t get_byte_count(TokenId id) const;

  /// Returns each token's text as valid UTF-8, including special tokens and leading spaces. A character that spans
  /// several tokens is assigned to the last one, and omitted if it is incomplete at the end of `ids`.
  std::vector<std::string> decode(std::span<const TokenId> ids) const;

 private:
  struct Pipeline;
  std::filesystem::path directory_;
  std::unique_ptr<const Pipeline> pipeline_;
};

}  // namespace espalier
