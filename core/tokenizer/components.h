#pragma once

#include <array>
#include <bitset>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/common/job.h"
#include "core/tokenizer/bpe.h"
#include "core/tokenizer/token_id.h"

namespace espalier::text {

/// A span of text passed between tokenizer components.
struct Piece {
  std::string_view text;
  bool is_text_start;  ///< The span begins at offset 0 of the input.

  /// `part` must be a view into `text`.
  Piece slice(std::string_view part) const { return {part, is_text_start && part.data() == text.data()}; }
};

using PieceSink = std::function<void(Piece)>;

struct AddedToken {
  TokenId id;
  bool single_word;  ///< Matches only at word boundaries.
  bool lstrip;       ///< Consumes the preceding whitespace.
  bool rstrip;
};

/// Tokens such as "</s>", which are matched literally before BPE.
class AddedTokens {
 public:
  /// For duplicate `content`, the first token takes precedence.
  void add(const std::string& content, const AddedToken& token);

  /// Calls `on_token` for each leftmost-longest match in `piece`, and `on_text` for the text between, in order.
  void split(Piece piece, const std::function<void(TokenId)>& on_token, const PieceSink& on_text) const;

 private:
  using Entry = StringMap<AddedToken>::value_type;

  const Entry* find_longest_prefix(std::string_view text) const;

  StringMap<AddedToken> tokens_;
  std::set<std::size_t, std::greater<>> lengths_;
  std::bitset<256> first_bytes_;
};

// The components before and after BPE, built from tokenizer.json. An unsupported type throws InputError that names it.

using Normalizer = std::function<std::string(std::string_view, const Job&)>;

/// Splits a piece into smaller pieces, and may transform their text.
using PreTokenizer = std::function<void(Piece, const PieceSink&)>;

/// The special tokens that the post-processor adds before and after every text.
struct SpecialTokenTemplate {
  std::vector<TokenId> prefix;
  std::vector<TokenId> suffix;
};

/// Returns the components of `entry` in order, with nested Sequences (listed under `list_key`) flattened.
std::vector<const nlohmann::json*> flatten_components(const nlohmann::json& entry, const char* list_key);

std::vector<Normalizer> read_normalizers(const nlohmann::json& entry);
std::vector<PreTokenizer> read_pre_tokenizers(const nlohmann::json& entry);
SpecialTokenTemplate read_post_processors(const nlohmann::json& entry);

/// Whether `pre_tokenizers` include ByteLevel, which maps each byte through `get_byte_alphabet`.
bool is_byte_level(const nlohmann::json& pre_tokenizers);
const std::array<std::string, 256>& get_byte_alphabet();

/// Maps a token id to its raw bytes, which may be incomplete UTF-8.
class TokenDecoder {
 public:
  /// `vocabulary` must outlive the object. It uses GPT-2's byte alphabet if `is_byte_level`, else SentencePiece's form.
  TokenDecoder(const StringMap<TokenId>& vocabulary, bool is_byte_level);

  /// Registers an added token. `content` is literal text, not encoded in the byte alphabet.
  void add_token(TokenId id, const std::string& content) { added_tokens_.emplace(id, content); }

  /// Returns an empty string for an unknown `id`, such as one in the padding of a model's vocabulary.
  std::string operator()(TokenId id) const;

 private:
  std::unordered_map<TokenId, std::string_view> tokens_;
  std::unordered_map<TokenId, std::string> added_tokens_;
  bool is_byte_level_;
};

}  // namespace espalier::text
