#include "core/pipeline/llm/token_sequences.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>
#include <ranges>

#include "core/tokenizer/overlap.h"

namespace espalier {
namespace {

/// Several times the typical bytes per token, so that `sample_corpus` returns enough tokens.
constexpr std::size_t kMaxBytesPerToken = 24;
constexpr std::size_t kChunkBytes = 1 << 16;

template <typename Strings>
std::string join_documents(const Strings& documents) {
  return fmt::to_string(fmt::join(documents, "\n\n"));
}

/// The standard specifies mt19937_64's output but not std::shuffle's, and `seed` must give one order on all platforms.
std::vector<std::size_t> make_permutation(std::size_t count, std::uint64_t seed) {
  std::vector<std::size_t> indices(count);
  std::ranges::iota(indices, 0);
  std::mt19937_64 generator(seed);
  for (std::size_t i = count; i > 1; --i) std::swap(indices[i - 1], indices[generator() % i]);
  return indices;
}

/// Returns the documents, with those longer than `kChunkBytes` split at newlines.
std::vector<std::string_view> split_documents(const Corpus& corpus) {
  std::vector<std::string_view> chunks;
  for (std::string_view remaining : corpus.documents) {
    for (std::size_t end = remaining.find('\n', kChunkBytes); end != std::string_view::npos;
         end = remaining.find('\n', kChunkBytes)) {
      chunks.push_back(remaining.substr(0, end));
      remaining.remove_prefix(end + 1);
    }
    chunks.push_back(remaining);
  }
  return chunks;
}

/// Returns random chunks of a large corpus followed by its tail, to avoid tokenizing gigabytes for a few sequences.
std::string sample_corpus(const Corpus& corpus, std::size_t random_bytes, std::size_t tail_bytes, std::uint64_t seed) {
  const std::vector<std::string_view> chunks = split_documents(corpus);
  std::size_t tail_start = chunks.size();
  for (std::size_t bytes = 0; bytes < tail_bytes && tail_start > 0;) bytes += chunks[--tail_start].size();

  std::vector<std::string_view> selected;
  std::size_t bytes = 0;
  for (const std::size_t index : make_permutation(tail_start, seed)) {
    if (bytes >= std::max(random_bytes, 16 * kChunkBytes)) break;
    bytes += selected.emplace_back(chunks[index]).size();
  }
  if (selected.size() == tail_start) return join_documents(corpus.documents);
  selected.insert(selected.end(), chunks.begin() + static_cast<std::ptrdiff_t>(tail_start), chunks.end());
  return join_documents(selected);
}

/// Removes runs of the padding token from both ends. If that is also the EOS token, one stays at the end.
std::span<const TokenId> strip_padding(std::span<const TokenId> row, std::optional<TokenId> pad,
                                       std::optional<TokenId> eos) {
  const auto count_padding = [&](auto tokens) {
    const auto count = std::ranges::distance(tokens | std::views::take_while([&](TokenId id) { return id == pad; }));
    return static_cast<std::size_t>(count > 1 ? count : 0);
  };
  row = row.subspan(count_padding(row));
  const std::size_t trailing_count = count_padding(row | std::views::reverse);
  return row.first(row.size() - trailing_count + (trailing_count > 0 && pad == eos ? 1 : 0));
}

struct TokenizedCorpus {
  std::vector<TokenId> tokens;
  std::size_t bos_end = 0;  ///< Sequences that start before this index are of text that normally begins with BOS.
  std::vector<std::vector<TokenId>> record_sample;  ///< Evenly spaced records, for boilerplate detection.
};

/// Evenly spaced elements of `records`.
auto sample_records(const auto& records) {
  constexpr std::size_t kMaxRecords = 256;
  return records | std::views::stride(records.size() / kMaxRecords + 1);
}

/// Tokenizes `documents` instead of `corpus.documents`, followed by the corpus's chats and token rows.
TokenizedCorpus tokenize_corpus(const Tokenizer& tokenizer, const Corpus& corpus, const std::string& documents,
                                const Job& job) {
  constexpr std::size_t kMaxRecordBytes = 4096;
  TokenizedCorpus text;
  if (!corpus.documents.empty()) text.tokens = tokenizer.encode(documents, job);
  text.bos_end = text.tokens.size();
  for (std::string_view document : sample_records(corpus.documents)) {
    // Truncating at a space or a newline keeps the UTF-8 valid.
    if (document.size() > kMaxRecordBytes)
      document = document.substr(0, document.find_last_of(" \n", kMaxRecordBytes) + 1);
    text.record_sample.push_back(tokenizer.encode(document, job));
  }

  const std::vector<std::vector<TokenId>> chats = tokenizer.encode(corpus.conversations, job);
  for (const std::vector<TokenId>& chat : chats) text.tokens.append_range(chat);
  if (!chats.empty() && !chats[0].empty() && chats[0][0] == tokenizer.get_bos_token())
    text.bos_end = text.tokens.size();
  text.record_sample.append_range(sample_records(chats));

  if (corpus.token_sequences.empty()) return text;
  const std::optional<TokenId> pad = tokenizer.find_special_token("pad_token");
  const std::optional<TokenId> eos = tokenizer.find_special_token("eos_token");
  for (const std::vector<TokenId>& row : corpus.token_sequences)
    text.tokens.append_range(strip_padding(row, pad ? pad : eos, eos));
  text.record_sample.append_range(sample_records(corpus.token_sequences));
  return text;
}

/// The first `request.count` sequences of `tokens` that do not overlap `calibration`. Increments `skipped_count` for
/// each overlapping one.
TokenSequences extract_unseen_sequences(const Tokenizer& tokenizer, std::span<const TokenId> tokens,
                                        std::span<const std::vector<TokenId>> record_sample, SequenceRequest request,
                                        const CalibrationContent& calibration, int& skipped_count, const Job& job) {
  OverlapDetector detector = calibration.block_hashes.empty() ? OverlapDetector(tokenizer, calibration.sequences.tokens,
                                                                                calibration.sequences.sequence_length)
                                                              : OverlapDetector(tokenizer, calibration.block_hashes);
  detector.find_boilerplate(record_sample);
  const std::vector<bool> overlaps = detector.find_overlaps(tokens, request.sequence_length, job);
  TokenSequences sequences{.sequence_length = request.sequence_length};
  for (std::size_t index = 0; index < overlaps.size() && sequences.get_count() != request.count; ++index) {
    if (overlaps[index]) {
      ++skipped_count;
    } else {
      sequences.tokens.append_range(tokens.subspan(index * request.sequence_length, request.sequence_length));
    }
  }
  return sequences;
}

/// Sets `text.sequences` to those of `tokens` that do not overlap `calibration`. Throws InputError if there are none.
void select_unseen_sequences(EvaluationText& text, const Tokenizer& tokenizer, std::span<const TokenId> tokens,
                             SequenceRequest request, const CalibrationContent& calibration, const Job& job) {
  int skipped_count = 0;
  text.sequences =
      extract_unseen_sequences(tokenizer, tokens, text.record_sample, request, calibration, skipped_count, job);
  if (text.sequences.get_count() == 0) {
    throw InputError("every sequence of {} overlaps the calibration data; evaluate on other text", text.name);
  }
  if (skipped_count > 0) text.name += " (less the calibration windows)";
}

/// Appends the sequence at `begin`. After an inserted BOS token, its last token is dropped.
void append_calibration_sequence(TokenSequences& sequences, const TokenizedCorpus& text, std::size_t begin,
                                 std::optional<TokenId> bos) {
  const auto tokens = std::span(text.tokens).subspan(begin, sequences.sequence_length);
  const bool inserts_bos = bos && begin < text.bos_end && tokens.front() != bos;
  if (inserts_bos) sequences.tokens.push_back(*bos);
  sequences.tokens.append_range(tokens.first(tokens.size() - (inserts_bos ? 1 : 0)));
}

}  // namespace

EvaluationText make_evaluation_text(const Tokenizer& tokenizer, const Corpus& corpus, SequenceRequest request,
                                    const CalibrationContent& calibration, const Job& job) {
  const TokenizedCorpus tokenized = tokenize_corpus(tokenizer, corpus, join_documents(corpus.documents), job);
  const std::vector<TokenId>& tokens = tokenized.tokens;
  if (std::ssize(tokens) < request.sequence_length) {
    throw InputError("{} has {} tokens, and one evaluation sequence needs {}; give more text or a shorter length",
                     corpus.name, tokens.size(), request.sequence_length);
  }

  EvaluationText text{.name = corpus.name,
                      .is_sample_text = corpus.is_sample_text,
                      .total_tokens = std::ssize(tokens),
                      .record_sample = tokenized.record_sample};
  select_unseen_sequences(text, tokenizer, tokens, request, calibration, job);
  return text;
}

void drop_seen_sequences(EvaluationText& text, const Tokenizer& tokenizer, const TokenSequences& calibration,
                         const Job& job) {
  select_unseen_sequences(text, tokenizer, text.sequences.tokens, {text.sequences.sequence_length}, {calibration}, job);
}

CalibrationText make_calibration_text(const Tokenizer& tokenizer, const Corpus& corpus, int sequence_count,
                                      int sequence_length, std::uint64_t seed, std::optional<SequenceRequest> held_out,
                                      const Job& job) {
  const std::size_t required_tokens = static_cast<std::size_t>(sequence_count) * sequence_length;
  const std::size_t held_out_length = held_out ? held_out->sequence_length : 0;
  const std::size_t requested_held_out_count = held_out ? held_out->count.value_or(kDefaultHeldOutCount) : 0;
  const TokenizedCorpus tokenized =
      tokenize_corpus(tokenizer, corpus,
                      sample_corpus(corpus, required_tokens * kMaxBytesPerToken,
                                    requested_held_out_count * held_out_length * kMaxBytesPerToken, seed),
                      job);
  const std::span<const TokenId> tokens = tokenized.tokens;
  if (tokens.size() < required_tokens + held_out_length) {
    throw InputError(
        "{} has {} tokens, and {} sequences of {} need {}{}; give more text, or fewer or shorter sequences",
        corpus.name, tokens.size(), sequence_count, sequence_length, required_tokens,
        held_out ? fmt::format(", with {} more held out for evaluation", held_out_length) : "");
  }

  const std::size_t held_out_count =
      held_out ? std::min(requested_held_out_count, (tokens.size() - required_tokens) / held_out_length) : 0;
  const auto held_out_tokens = tokens.last(held_out_count * held_out_length);
  const auto candidates = tokens.first(tokens.size() - held_out_tokens.size());
  OverlapDetector detector(tokenizer, held_out_tokens, held_out_tokens.size());
  detector.find_boilerplate(tokenized.record_sample);
  const std::vector<bool> overlaps = detector.find_overlaps(candidates, sequence_length, job);
  std::vector<std::size_t> order = make_permutation(overlaps.size(), seed);
  std::ranges::stable_partition(order, [&](std::size_t index) { return !overlaps[index]; });

  CalibrationText text{.sequences = {.sequence_length = sequence_length}};
  for (const std::size_t index : std::span(order).first(sequence_count)) {
    append_calibration_sequence(text.sequences, tokenized, index * sequence_length, tokenizer.get_bos_token());
  }
  if (!held_out) return text;
  int skipped_count = 0;
  TokenSequences unseen = extract_unseen_sequences(tokenizer, held_out_tokens, tokenized.record_sample,
                                                   {held_out->sequence_length}, {text.sequences}, skipped_count, job);
  if (unseen.get_count() > 0) {
    text.held_out = {corpus.name + " (held-out part)", false, std::ssize(held_out_tokens), std::move(unseen)};
  }
  return text;
}

}  // namespace espalier
