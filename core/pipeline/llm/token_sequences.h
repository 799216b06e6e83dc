#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/common/corpus.h"
#include "core/tokenizer/tokenizer.h"

namespace espalier {

inline constexpr int kDefaultHeldOutCount = 16;

/// Token sequences of equal length, in row-major order.
struct TokenSequences {
  int sequence_length = 0;
  std::vector<TokenId> tokens;

  int get_count() const { return sequence_length == 0 ? 0 : static_cast<int>(tokens.size() / sequence_length); }
  std::span<const TokenId> operator[](std::size_t index) const {
    return std::span(tokens).subspan(index * sequence_length, sequence_length);
  }
};

struct EvaluationText {
  std::string name;
  bool is_sample_text = false;
  std::int64_t total_tokens = 0;
  TokenSequences sequences;
  std::vector<std::string> token_texts;             ///< Decoded tokens of the sequences that `EvaluationDetail` keeps.
  std::vector<std::vector<TokenId>> record_sample;  ///< Corpus records for boilerplate detection. Not stored.
};

struct SequenceRequest {
  int sequence_length = 0;
  std::optional<int> count;  ///< Unset: all available sequences.
};

/// A run's calibration tokens or their hashes, for overlap detection.
struct CalibrationContent {
  TokenSequences sequences;
  std::vector<std::int32_t> block_hashes;  ///< Replaces `sequences` in an archived run.
};

/// Splits the text into consecutive sequences from its start and drops the remainder, as in the papers. Sequences that
/// overlap `calibration` are excluded, since they would bias the metrics.
EvaluationText make_evaluation_text(const Tokenizer& tokenizer, const Corpus& corpus, SequenceRequest request,
                                    const CalibrationContent& calibration, const Job& job);

/// Drops the sequences that overlap `calibration`, for calibration data that is generated after `text` is split.
void drop_seen_sequences(EvaluationText& text, const Tokenizer& tokenizer, const TokenSequences& calibration,
                         const Job& job);

struct CalibrationText {
  TokenSequences sequences;
  std::optional<EvaluationText> held_out;
};

/// Samples `sequence_count` disjoint sequences. The `held_out` sequences (16 by default, at least one) come from the
/// end of the text for every `seed`. Calibration prefers sequences that do not overlap them. Held-out sequences that
/// still overlap are dropped, and the result's `held_out` is unset if none remains.
///
/// If the tokenizer prepends a BOS token, each calibration sequence starts with one, except those from token-id rows.
CalibrationText make_calibration_text(const Tokenizer& tokenizer, const Corpus& corpus, int sequence_count,
                                      int sequence_length, std::uint64_t seed, std::optional<SequenceRequest> held_out,
                                      const Job& job);

}  // namespace espalier
