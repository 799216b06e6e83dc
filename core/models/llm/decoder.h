#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <future>
#include <optional>
#include <utility>
#include <vector>

#include "core/backend/backend.h"
#include "core/models/llm/block.h"
#include "core/models/llm/model.h"

namespace espalier {

struct Embedding {
  at::Tensor token_table;
  at::Tensor position_table;  ///< Optional.
  std::optional<Linear> projection;
  double scale = 1;
  std::optional<Norm> norm;
  std::int64_t stream_count = 1;
  bool keeps_embeddings = false;  ///< Blocks read them from the state.

  /// Maps `token_ids`, [sequences, tokens], to the first block's input.
  BlockState operator()(const at::Tensor& token_ids, std::int64_t first_position = 0) const;
  /// Maps the gradient with respect to the first block's hidden states to that with respect to the table's rows.
  at::Tensor backward(const at::Tensor& token_ids, const at::Tensor& gradient) const;
};

/// Loads a model's modules onto a device one at a time, for sequences of up to `sequence_length` tokens.
class Decoder {
 public:
  Decoder(const Model& model, Backend backend, std::int64_t sequence_length)
      : model_(model), backend_(std::move(backend)), sequence_length_(sequence_length) {}

  const Model& get_model() const { return model_; }
  const ModelConfig& get_config() const { return model_.get_config(); }
  const Backend& get_backend() const { return backend_; }

  /// `compressed` replaces the checkpoint's table, here and in `load_lm_head`.
  Embedding load_embedding(const std::optional<CompressedLayer>& compressed = {}) const;
  /// Thread-safe, so that the next block can be prefetched while the current one runs.
  DecoderBlock load_block(int block_index, const DecodeState* decode_state = nullptr) const;
  LmHead load_lm_head(const std::optional<CompressedLayer>& compressed = {}) const;

 private:
  at::Tensor load_embedding_weights(const std::string& module_name,
                                    const std::optional<CompressedLayer>& compressed) const;

  const Model& model_;
  Backend backend_;
  std::int64_t sequence_length_;
};

/// Loads one `Value` per block, in order. With a GPU, the next one is prefetched on another thread, unless two
/// blocks would take much of its memory.
template <typename Value>
class BlockPrefetcher {
 public:
  static constexpr std::int64_t kMaxPrefetchedWeights = std::int64_t{1} << 31;

  BlockPrefetcher(const Decoder& decoder, std::function<Value(int)> load_block)
      : policy_(decoder.get_backend().is_gpu() &&
                        decoder.get_config().get_max_block_weight_count() <= kMaxPrefetchedWeights
                    ? std::launch::async
                    : std::launch::deferred),
        block_count_(decoder.get_config().get_block_count()),
        load_block_(std::move(load_block)),
        prefetched_(std::async(policy_, load_block_, 0)) {}

  Value get_next() {
    Value value = prefetched_.get();
    if (++index_ < block_count_) prefetched_ = std::async(policy_, load_block_, index_);
    return value;
  }

 private:
  std::launch policy_;
  int block_count_;
  int index_ = 0;
  std::function<Value(int)> load_block_;
  std::future<Value> prefetched_;
};

}  // namespace espalier
