#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "core/backend/backend.h"
#include "core/common/job.h"
#include "core/models/llm/decoder.h"
#include "core/tokenizer/tokenizer.h"

namespace espalier {

/// Decodes one token per step with a KV cache. The whole model is resident on the device.
class IncrementalDecoder {
 public:
  /// Loads block `index` for incremental decoding with `state`.
  using BlockLoader = std::function<DecoderBlock(int index, const DecodeState* state)>;

  IncrementalDecoder(const Decoder& decoder, Embedding embedding, const BlockLoader& load_block, LmHead lm_head);
  IncrementalDecoder(const IncrementalDecoder&) = delete;
  IncrementalDecoder& operator=(const IncrementalDecoder&) = delete;

  /// Starts a new batch of sequences of up to `sequence_length` tokens.
  void reset_state(std::int64_t sequence_length) { state_ = {.capacity = sequence_length}; }
  /// `token_ids` is [sequences, 1].
  void decode_step(const at::Tensor& token_ids);
  /// The next-token logits after the last `decode_step`, [sequences, vocab_size].
  at::Tensor compute_logits() const { return lm_head_(hidden_states_.squeeze(1)); }

 private:
  Embedding embedding_;
  LmHead lm_head_;
  DecodeState state_;
  std::vector<DecoderBlock> blocks_;
  at::Tensor hidden_states_;
};

/// Inverse CDF sampling from softmax(`logits`), with one of `uniform_samples` in [0, 1) per row. Returns i32 [rows, 1].
at::Tensor sample_tokens(const at::Tensor& logits, const at::Tensor& uniform_samples);

/// The size of one sequence's KV cache and recurrent states.
std::int64_t compute_kv_cache_bytes(const ModelConfig& config, const Backend& backend, std::int64_t sequence_length);
/// The memory that the weights occupy in an IncrementalDecoder.
std::int64_t compute_resident_bytes(const Model& model, const Backend& backend);
std::int64_t compute_generation_batch_size(const Model& model, const Backend& backend, std::int64_t sequence_length);

/// Generation keeps the whole model on the device. With a `gpu_capacity` in bytes, returns whether the model fits;
/// without one, whether the model is small enough to generate quickly on the CPU.
bool can_generate(const Model& model, std::optional<std::int64_t> gpu_capacity, std::int64_t sequence_length);

/// The first token of an unprompted sequence: BOS, or else the EOS token that separates documents.
TokenId find_start_token(const Model& model, const Tokenizer& tokenizer);

/// Samples at temperature 1. With a chat template, the model generates both the user and the assistant messages;
/// otherwise each sequence begins with the start token. Returns i32 [sequence_count, sequence_length].
at::Tensor generate_sequences(const Model& model, const Backend& backend, std::int64_t sequence_count,
                              std::int64_t sequence_length, std::uint64_t seed, const Job& job);

}  // namespace espalier
