#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/common/job.h"
#include "core/tokenizer/token_id.h"

namespace espalier::text {

struct StringHash {
  using is_transparent = void;
  std::size_t operator()(std::string_view text) const { return std::hash<std::string_view>{}(text); }
};

/// A map with heterogeneous lookup: a string_view key is not copied.
template <typename Value>
using StringMap = std::unordered_map<std::string, Value, StringHash, std::equal_to<>>;

/// U+2581, SentencePiece's replacement for a space.
inline constexpr std::string_view kMetaspace = "▁";

/// Byte-pair encoding: a vocabulary and ranked merges of adjacent tokens.
class Bpe {
 public:
  /// Caches the token ids of each word while one text is encoded.
  using WordCache = StringMap<std::vector<TokenId>>;

  /// `model` is the "model" entry of tokenizer.json.
  explicit Bpe(const nlohmann::json& model);

  /// Appends the tokens of `piece`, which may be a whole text, to `ids`.
  void encode(std::string_view piece, WordCache& cache, std::vector<TokenId>& ids, const Job& job) const;

  const StringMap<TokenId>& get_vocabulary() const { return vocabulary_; }

 private:
  struct Merge {
    std::int32_t rank;
    TokenId merged_id;
  };

  void read_merges(const nlohmann::json& merges);
  std::optional<TokenId> find_token_id(std::string_view token) const;
  TokenId get_token_id(std::string_view token) const;
  const Merge* find_merge(TokenId left, TokenId right) const;

  std::string_view get_first_word(std::string_view piece) const;
  std::vector<TokenId> encode_word(std::string_view word, const Job& job) const;
  std::vector<TokenId> encode_characters(std::string_view word, const Job& job) const;
  bool append_byte_tokens(std::string_view character, std::vector<TokenId>& tokens) const;
  void apply_merges(std::vector<TokenId>& tokens, const Job& job) const;

  StringMap<TokenId> vocabulary_;
  std::unordered_map<std::uint64_t, Merge> merges_;
  std::optional<TokenId> unk_id_;
  bool fuse_unk_;
  bool byte_fallback_;
  bool ignore_merges_;
  bool can_split_at_metaspace_ = false;  ///< No merge joins a word to the space after it.
};

}  // namespace espalier::text
