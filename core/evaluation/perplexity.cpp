#include "core/evaluation/perplexity.h"

#include <ATen/ATen.h>

#include <cmath>

#include "core/backend/tensor_transfer.h"
#include "core/common/job.h"
#include "core/models/llm/decoder.h"

namespace espalier {
namespace {

at::Tensor compute_losses(const at::Tensor& log_probabilities, const at::Tensor& targets) {
  return -log_probabilities.gather(1, targets.unsqueeze(1)).squeeze(1);
}

double count_lm_head_macs(const LmHead& head, const at::Tensor& targets) {
  return static_cast<double>(head.output.get_weight().numel() * targets.numel());
}

BlockState copy_first_tokens(const BlockState& state) {
  return state
      .transform(
          [](const at::Tensor& tensor) { return tensor.slice(0, 0, 1).slice(1, 0, OutputErrorTracker::kTokenCount); })
      .clone();
}

/// Normalized per token, since a few tokens' outputs are thousands of times larger than the others'.
at::Tensor compute_relative_error(const at::Tensor& output, const at::Tensor& reference_output) {
  const at::Tensor reference = reference_output.to(at::kFloat);
  return ((output - reference).square_().sum(2) / reference.square().sum(2).clamp_min_(1e-20)).mean();
}

constexpr std::int64_t kMaxCacheBytes = std::int64_t{4} << 30;

/// One chunk's state in both models. Unset for a model that does not need to run.
struct StatePair {
  std::optional<BlockState> reference;
  std::optional<BlockState> compressed;
};

struct BlockPair {
  DecoderBlock reference;
  DecoderBlock compressed;
};

class Evaluator {
 public:
  Evaluator(const Model& model, const Backend& backend, const at::Tensor& sequences,
            const std::optional<CompressedModel>& compressed, const Job& job, ReferenceCache* reference_cache)
      : decoder_(model, backend, sequences.size(1)),
        chunks_(sequences.split(get_sequences_per_chunk(backend, sequences.size(1)))),
        compressed_(compressed),
        predictions_(reference_cache != nullptr ? reference_cache->chunks : local_predictions_),
        is_caching_(reference_cache != nullptr && get_hidden_state_bytes(sequences) < get_free_memory(at::kCPU) / 8),
        // On a GPU, recomputing log-probabilities is faster than copying them from the host.
        available_bytes_(is_caching_ && !backend.is_gpu() ? std::min(kMaxCacheBytes, get_free_memory(at::kCPU) / 4)
                                                          : 0),
        meter_(job, static_cast<double>(sequences.numel()) *
                        (static_cast<double>(get_config().get_macs_per_token()) + get_lm_head_macs())) {
    if (reference_cache != nullptr &&
        std::exchange(reference_cache->compute_dtype, backend.compute_dtype) != backend.compute_dtype) {
      predictions_.clear();
    }
  }

  /// Runs one pass over the model per `chunks_per_pass` chunks, so that memory use is independent of the text length.
  EvaluationResult evaluate_all() {
    const std::size_t chunks_per_pass =
        std::max<std::int64_t>(1, get_free_memory(get_backend().device) / 8 / get_hidden_state_bytes(chunks_.front()));
    std::vector<at::Tensor> chunk_metrics;
    for (std::size_t first_chunk = 0; first_chunk < chunks_.size(); first_chunk += chunks_per_pass) {
      std::vector<StatePair> state_pairs =
          embed_chunks(first_chunk, std::min(first_chunk + chunks_per_pass, chunks_.size()));
      run_blocks(state_pairs, first_chunk == 0);
      compute_chunk_metrics(state_pairs, first_chunk, chunk_metrics);
    }
    return {.token_metrics =
                at::cat(chunk_metrics, 1).to(at::kCPU, at::kDouble).unflatten(1, {-1, chunks_.front().size(1) - 1}),
            .output_errors = output_errors_ ? output_errors_->get_errors_by_layer() : std::map<std::string, double>(),
            .router_change = output_errors_ ? output_errors_->get_router_change() : std::nullopt};
  }

 private:
  const ModelConfig& get_config() const { return decoder_.get_config(); }
  const Backend& get_backend() const { return decoder_.get_backend(); }
  double get_lm_head_macs() const { return static_cast<double>(get_config().vocab_size * get_config().embedding_dim); }
  double get_block_macs(int index) const {
    return static_cast<double>(get_config().blocks[index].get_macs_per_token());
  }
  std::int64_t get_hidden_state_bytes(const at::Tensor& token_ids) const {
    return token_ids.numel() * get_config().get_state_width() * std::int64_t{sizeof(float)};
  }

  std::vector<StatePair> embed_chunks(std::size_t first_chunk, std::size_t end_chunk) {
    const Embedding reference = decoder_.load_embedding();
    const Embedding compressed = compressed_ ? compressed_->make_compressed(reference, decoder_) : reference;
    std::vector<StatePair> state_pairs;
    for (std::size_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
      get_backend().throw_if_stopped();
      StatePair& states = state_pairs.emplace_back();
      if (!predictions_.contains(chunk)) states.reference = reference(chunks_[chunk]);
      if (compressed_) states.compressed = compressed(chunks_[chunk]);
    }
    if (compressed_ && first_chunk == 0)
      output_errors_.emplace(decoder_.get_model(), reference(chunks_[0]), state_pairs[0].compressed.value());
    return state_pairs;
  }

  void run_blocks(std::vector<StatePair>& state_pairs, bool compares_outputs) {
    BlockPrefetcher<BlockPair> queue(decoder_, [this](int index) {
      const DecoderBlock reference = decoder_.load_block(index);
      return BlockPair{reference,
                       compressed_ ? compressed_->make_compressed(reference, get_config(), index) : DecoderBlock()};
    });
    for (int index = 0; index < get_config().get_block_count(); ++index) {
      meter_.begin_step(fmt::format("evaluating, block {} of {}", index + 1, get_config().get_block_count()));
      const BlockPair blocks = queue.get_next();
      if (compares_outputs && output_errors_) output_errors_->forward_block(index, blocks.reference, blocks.compressed);
      for (auto& [reference, compressed] : state_pairs) {
        if (reference) blocks.reference.forward(*reference);
        if (compressed) blocks.compressed.forward(*compressed);
        const BlockState& state = reference ? *reference : compressed.value();
        meter_.advance_progress(get_block_macs(index) * static_cast<double>(state[BlockState::kTokenIds].numel()));
      }
    }
  }

  void compute_chunk_metrics(const std::vector<StatePair>& state_pairs, std::size_t chunk,
                             std::vector<at::Tensor>& chunk_metrics) {
    meter_.begin_step("evaluating, lm_head");
    const LmHead reference_head = decoder_.load_lm_head();
    const LmHead head = compressed_ ? compressed_->make_compressed(reference_head, decoder_) : reference_head;
    for (const auto& [reference, compressed] : state_pairs) {
      if (reference) {
        const at::Tensor hidden_states =
            is_caching_ ? reference->get_hidden_states().cpu() : reference->get_hidden_states();
        available_bytes_ =
            predictions_.try_emplace(chunk, get_backend(), chunks_[chunk], hidden_states, get_config().vocab_size)
                .first->second.reserve_cache(available_bytes_);
      }
      ReferencePredictions& predictions = predictions_.at(chunk);
      chunk_metrics.push_back(
          compressed ? predictions.compute_metrics(reference_head, head, compressed->get_hidden_states(), meter_)
                     : predictions.compute_metrics(reference_head, meter_));
      if (!is_caching_) predictions_.erase(chunk);
      ++chunk;
    }
  }

  Decoder decoder_;
  std::vector<at::Tensor> chunks_;
  const std::optional<CompressedModel>& compressed_;
  std::map<std::size_t, ReferencePredictions> local_predictions_;
  std::map<std::size_t, ReferencePredictions>& predictions_;
  bool is_caching_;
  std::int64_t available_bytes_;
  ProgressMeter meter_;
  std::optional<OutputErrorTracker> output_errors_;
};

/// Tokens within a sequence are correlated, so each sequence is one sample.
std::optional<double> compute_standard_error(const at::Tensor& token_metrics) {
  const std::int64_t sequence_count = token_metrics.size(0);
  if (sequence_count == 1) return std::nullopt;
  return token_metrics.mean(1).std().item<double>() / std::sqrt(sequence_count);
}

Evaluation summarize_metrics(const at::Tensor& token_metrics) {
  const bool has_compressed = token_metrics.size(0) > 1;
  const auto mean = [&](TokenMetric metric) { return token_metrics[metric].mean().item<double>(); };
  const TokenMetric loss = has_compressed ? kLoss : kReferenceLoss;
  Evaluation evaluation{.sample_count = static_cast<int>(token_metrics.size(1)),
                        .sequence_length = static_cast<int>(token_metrics.size(2) + 1)};
  MetricValue& perplexity = evaluation.metrics[&metrics::kPerplexity];
  perplexity = {std::exp(mean(loss)), compute_standard_error(token_metrics[loss])};
  if (has_compressed) {
    const at::Tensor divergences = token_metrics[kDivergence].flatten();
    const auto rank = static_cast<std::int64_t>(std::ceil(0.99 * static_cast<double>(divergences.numel())));
    perplexity.reference = std::exp(mean(kReferenceLoss));
    evaluation.metrics[&metrics::kKl] = {.value = mean(kDivergence),
                                         .standard_error = compute_standard_error(token_metrics[kDivergence]),
                                         .tail = std::get<0>(divergences.kthvalue(rank)).item<double>()};
    evaluation.metrics[&metrics::kTop1Agreement] = {mean(kAgreement)};
  }
  return evaluation;
}

}  // namespace

ReferencePredictions::ReferencePredictions(const Backend& backend, const at::Tensor& token_ids,
                                           const at::Tensor& hidden_states, std::int64_t vocab_size)
    : device_(backend.device),
      vocab_size_(vocab_size),
      batch_tokens_(get_logits_chunk_size(backend, vocab_size)),
      hidden_state_batches_(split_batches(hidden_states)),
      targets_(token_ids.slice(1, 1).flatten().to(device_, at::kLong).split(batch_tokens_)) {}

std::int64_t ReferencePredictions::reserve_cache(std::int64_t available_bytes) {
  const std::int64_t bytes =
      std::ssize(targets_) * targets_.front().numel() * vocab_size_ * std::int64_t{sizeof(float)};
  if (bytes > available_bytes) return available_bytes;
  cache_.resize(targets_.size());
  return available_bytes - bytes;
}

at::Tensor ReferencePredictions::compute_metrics(const LmHead& reference_head, ProgressMeter& meter) const {
  std::vector<at::Tensor> losses;
  for (std::size_t batch_index = 0; batch_index < targets_.size(); ++batch_index) {
    losses.push_back(compute_losses(compute_log_probabilities(reference_head, batch_index), targets_[batch_index]));
    meter.advance_progress(count_lm_head_macs(reference_head, targets_[batch_index]));
  }
  return at::cat(losses).unsqueeze(0);
}

at::Tensor ReferencePredictions::compute_metrics(const LmHead& reference_head, const LmHead& head,
                                                 const at::Tensor& hidden_states, ProgressMeter& meter) {
  const std::vector<at::Tensor> hidden_state_batches = split_batches(hidden_states);
  std::vector<at::Tensor> batch_metrics;
  for (std::size_t batch_index = 0; batch_index < targets_.size(); ++batch_index) {
    const BatchPrediction reference = get_prediction(reference_head, batch_index);
    const at::Tensor compressed = at::log_softmax(head(hidden_state_batches[batch_index]), 1);
    const at::Tensor losses = compute_losses(compressed, targets_[batch_index]);
    const at::Tensor agreement = compressed.gather(1, reference.top_tokens).squeeze(1) == compressed.amax(1);
    const at::Tensor divergence = compressed.sub_(reference.log_probabilities)
                                      .mul_(reference.log_probabilities.exp())
                                      .sum(1)
                                      .neg_()
                                      .clamp_min_(0);
    batch_metrics.push_back(at::stack({compute_losses(reference.log_probabilities, targets_[batch_index]), losses,
                                       divergence, agreement.to(at::kFloat)}));
    meter.advance_progress(count_lm_head_macs(head, targets_[batch_index]));
  }
  return at::cat(batch_metrics, 1);
}

at::Tensor ReferencePredictions::compute_log_probabilities(const LmHead& reference_head,
                                                           std::size_t batch_index) const {
  return at::log_softmax(reference_head(hidden_state_batches_[batch_index].to(device_)), 1);
}

ReferencePredictions::BatchPrediction ReferencePredictions::get_prediction(const LmHead& reference_head,
                                                                           std::size_t batch_index) {
  if (!cache_.empty() && cache_[batch_index].top_tokens.defined()) return cache_[batch_index];
  BatchPrediction computed{compute_log_probabilities(reference_head, batch_index)};
  computed.top_tokens = computed.log_probabilities.argmax(1, true);
  if (!cache_.empty()) cache_[batch_index] = computed;
  return computed;
}

std::vector<at::Tensor> ReferencePredictions::split_batches(const at::Tensor& hidden_states) const {
  return hidden_states.slice(1, 0, -1).flatten(0, 1).split(batch_tokens_);
}

OutputErrorTracker::OutputErrorTracker(const Model& model, const BlockState& reference_state, const BlockState& state)
    : model_(model), reference_state_(copy_first_tokens(reference_state)), state_(copy_first_tokens(state)) {}

void OutputErrorTracker::forward_block(int index, const DecoderBlock& reference, const DecoderBlock& compressed) {
  std::vector<BlockState> reference_outputs;
  reference.forward(reference_state_, [&](std::size_t /*group_index*/, const BlockState& state) {
    reference_outputs.push_back(state.clone());
  });
  const BlockSpec& spec = model_.get_config().blocks[index];
  compressed.forward(state_, [&](std::size_t group_index, const BlockState& state) {
    const BlockState& reference_state = reference_outputs[group_index];
    const auto add_layers = [&](std::size_t layers_group_index, const auto& compute_error) {
      for (const GroupLayer& layer : spec.get_group(layers_group_index).list_layers()) {
        layer_names_.push_back(model_.get_module_name(index, layer.get_module_name()));
        errors_.push_back(compute_error(layer));
      }
    };
    const LinearGroup& group = compressed.linear_groups[group_index];
    if (group.is_output) {
      // The two models select different experts, so all layers of experts get the error of their sum.
      at::Tensor error = compute_relative_error(state.get_hidden_states(), reference_state.get_hidden_states());
      const auto get_error = [&](const GroupLayer& /*layer*/) { return error; };
      if (group.has_experts()) add_layers(group_index - 1, get_error);
      add_layers(group_index, get_error);
    } else if (group.has_experts()) {
      const at::Tensor is_match =
          state[BlockState::kExpertIndices].unsqueeze(2) == reference_state[BlockState::kExpertIndices].unsqueeze(1);
      router_changes_.push_back(is_match.any(2).logical_not_().mean(at::kDouble));
    } else {
      add_layers(group_index, [&](const GroupLayer& layer) {
        const auto slice_outputs = [&](const BlockState& source) {
          return source[BlockState::kActivations].narrow(2, layer.first_row, layer.projection->out_features);
        };
        return compute_relative_error(slice_outputs(state), slice_outputs(reference_state));
      });
    }
  });
}

std::optional<double> OutputErrorTracker::get_router_change() const {
  return router_changes_.empty() ? std::nullopt : std::optional(at::stack(router_changes_).mean().item<double>());
}

std::map<std::string, double> OutputErrorTracker::get_errors_by_layer() const {
  const at::Tensor errors = at::stack(errors_).to(at::kCPU, at::kDouble);
  std::map<std::string, double> errors_by_name;
  for (std::size_t layer = 0; layer < layer_names_.size(); ++layer)
    errors_by_name[layer_names_[layer]] = errors.const_data_ptr<double>()[layer];
  return errors_by_name;
}

EvaluationResult evaluate_sequences(const Model& model, const Backend& backend, const at::Tensor& sequences,
                                    const std::optional<CompressedModel>& compressed, const Job& job,
                                    ReferenceCache* reference_cache) {
  const Stopwatch stopwatch;
  const auto evaluate_in_dtype = [&](at::ScalarType dtype) {
    return Evaluator(model, backend.with_compute_dtype(dtype), sequences, compressed, job,
                     compressed ? reference_cache : nullptr)
        .evaluate_all();
  };
  const auto is_finite = [](const EvaluationResult& result) {
    return result.token_metrics.isfinite().all().item<bool>();
  };

  // A GPU evaluates in the model's dtype, as in deployment, and falls back to fp32 if fp16 overflows.
  const at::ScalarType dtype = backend.is_gpu() ? to_scalar_type(model.get_dtype()) : at::kFloat;
  EvaluationResult result = evaluate_in_dtype(dtype);
  if (dtype == at::kHalf && !is_finite(result)) result = evaluate_in_dtype(at::kFloat);
  if (!is_finite(result)) throw std::runtime_error("the model's outputs are not finite, so it has no perplexity");

  result.evaluation = summarize_metrics(result.token_metrics);
  if (result.router_change) result.evaluation.metrics[&metrics::kRouterChange] = {*result.router_change};
  result.evaluation.seconds = stopwatch.get_elapsed_seconds();
  return result;
}

}  // namespace espalier
