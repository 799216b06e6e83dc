#pragma once

#include <cstdint>
#include <span>
#include <unordered_set>
#include <vector>

#include "core/tokenizer/tokenizer.h"

namespace espalier {

/// Finds by content where a text repeats a reference text, at any offset and in any order of records.
///
/// It compares shingles: from each token, the shortest span that has at least 8 tokens and 32 bytes.
class OverlapDetector {
 public:
  /// `reference` is concatenated sequences of `sequence_length` tokens. `tokenizer` must outlive the object.
  OverlapDetector(const Tokenizer& tokenizer, std::span<const TokenId> reference, std::size_t sequence_length);
  /// For a reference of which only the hashes of `hash_token_blocks` are known.
  OverlapDetector(const Tokenizer& tokenizer, std::span<const std::int32_t> block_hashes);

  /// Marks as boilerplate the shingles that many distinct `records` share, such as a system prompt or a license.
  void find_boilerplate(std::span<const std::vector<TokenId>> records);

  /// Returns whether each consecutive sequence of `text` overlaps the reference: it intersects a shared run of 32
  /// tokens or is over 5% shared (both excluding boilerplate), or is over 90% shared including boilerplate.
  std::vector<bool> find_overlaps(std::span<const TokenId> text, std::size_t sequence_length, const Job& job) const;

 private:
  struct Shingle {
    std::size_t begin;
    std::size_t end;
    std::uint64_t hash;
  };
  template <typename Visitor>
  void for_each_shingle(std::span<const TokenId> text, const Visitor& visit) const;

  const Tokenizer* tokenizer_;
  std::size_t min_shingle_tokens_;
  std::size_t max_shingle_tokens_;
  std::size_t min_run_tokens_;
  std::uint64_t hash_mask_;
  std::unordered_set<std::uint64_t> reference_;
  std::unordered_set<std::uint64_t> boilerplate_;
};

}  // namespace espalier
