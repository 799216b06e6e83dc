#include "core/pipeline/llm/fisher.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include <cmath>
#include <ranges>

#include "core/backend/allocator.h"
#include "core/backend/cpu_threads.h"
#include "core/backend/tensor_transfer.h"
#include "core/common/hash.h"
#include "core/common/job.h"
#include "core/models/fingerprint.h"
#include "core/models/llm/decoder.h"
#include "core/pipeline/llm/calibration.h"
#include "core/pipeline/llm/memory_plan.h"
#include "core/project/statistics_cache.h"
#include "core/solvers/refined.h"

namespace espalier {
namespace {

constexpr const char* kSaliencyKeyPrefix = "saliency_counts";

std::string get_saliency_key(std::size_t group_index) {
  return fmt::format("{}.{}", kSaliencyKeyPrefix, group_index);
}

std::string get_input_moments_key(std::size_t group_index) {
  return fmt::format("input_moments.{}", group_index);
}

std::string get_row_weights_key(std::size_t group_index, std::size_t layer_index) {
  return fmt::format("row_weights.{}.{}", group_index, layer_index);
}
std::string get_inverse_fisher_key(std::size_t group_index, std::size_t layer_index, std::size_t diagonal_index) {
  return fmt::format("coupling.{}.{}.{}", group_index, layer_index, diagonal_index);
}

std::string get_hessian_key(const std::string& label) {
  return label + ".hessian";
}
std::string get_row_weights_key(const std::string& label) {
  return label + ".row_weights";
}

constexpr std::int64_t kBinsPerLog2 = 8;
constexpr std::int64_t kLog2Offset = 120;

/// The Fisher matrix G is O(rows^2) in time, memory and disk, so larger layers use a block-diagonal approximation.
constexpr std::int64_t kMaxFisherBlockSize = 6144;
constexpr std::int64_t kFisherBlockAlignment = 64;

at::Tensor sum_column_squares(const at::Tensor& matrix) {
  // The norm is one fused pass on a GPU, but on the CPU it is not vectorized across rows.
  if (matrix.is_cpu()) return matrix.square().sum(0, false, at::kFloat);
  return at::linalg_vector_norm(matrix, 2, 0, false, at::kFloat).square_();
}

/// `rows` has one row per token if `sums` has one row, and otherwise those of `ExpertRouting`.
void accumulate_column_squares(const BlockState& state, const at::Tensor& rows, const at::Tensor& sums) {
  if (sums.size(0) == 1) {
    sums.add_(sum_column_squares(rows));
    return;
  }
  const ExpertRouting routing(state, sums.size(0));
  for (std::int64_t index = 0; index < sums.size(0); ++index)
    sums[index].add_(sum_column_squares(routing.slice_rows(rows, index)));
}

/// Blends each expert's row with the mean of all, since an expert that calibration seldom uses may matter on other
/// data.
at::Tensor shrink_expert_moments(const at::Tensor& moments) {
  constexpr double kMeanWeight = 0.25;
  return moments.size(0) == 1 ? moments : moments.lerp(moments.mean(), kMeanWeight);
}

/// Samples logit gradients with covariance diag(p) - p p^T, the Hessian of the KL divergence with respect to the
/// logits. Sampling a label gives the same covariance, but with much higher variance in magnitude.
class LogitGradientSampler {
 public:
  LogitGradientSampler(std::int64_t vocab_size, at::Device device)
      : signs_((at::randint(2, {vocab_size + kSignRowCount - 1}, generator_, at::kFloat) * 2 - 1)
                   .to(device)
                   .unfold(0, vocab_size, 1)) {}

  at::Tensor operator()(const at::Tensor& logits) {
    const at::Tensor row_indices = at::randint(kSignRowCount, {logits.size(0)}, generator_).to(logits.device());
    const at::Tensor probabilities = at::softmax(logits, 1);
    const at::Tensor noise = signs_.index_select(0, row_indices).mul_(probabilities.sqrt());
    return noise.addcmul_(probabilities, noise.sum(1, true), -1);
  }

 private:
  /// Row i of `signs_` is row i - 1 shifted by one element, which avoids sampling a sign for every logit.
  static constexpr std::int64_t kSignRowCount = 1 << 16;

  at::Generator generator_ = at::make_generator<at::CPUGeneratorImpl>(0);
  at::Tensor signs_;
};

/// Uses activation checkpointing: stores each block's input and recomputes the block during the backward pass.
class FisherEstimator {
 public:
  FisherEstimator(const Decoder& decoder, const at::Tensor& sequences, const Job& job)
      : decoder_(decoder),
        config_(decoder.get_config()),
        backend_(decoder.get_backend()),
        chunks_(sequences.split(get_sequences_per_chunk(backend_, sequences.size(1)))),
        distinct_fraction_(compute_distinct_fraction(sequences)),
        block_inputs_(backend_.device, chunks_.size() * config_.get_block_count(),
                      backend_.is_gpu() ? get_free_memory(backend_.device) / 3 : 0),
        meter_(job,
               static_cast<double>(sequences.numel()) *
                   (static_cast<double>(config_.get_macs_per_token()) * (1 + kBackwardCost) + get_lm_head_macs())) {}

  void estimate(const StatisticsCache& cache) {
    final_states_ = run_forward();
    std::vector<BlockState> gradients;
    gradients.reserve(final_states_.size());
    for (BlockState& state : final_states_) gradients.push_back({{state.take_tensor(BlockState::kHiddenStates)}});
    compute_output_gradients(gradients);
    run_backward(gradients, cache);
    add_embedding_fisher(gradients);
    cache.write_block(config_.get_block_count(), embedding_tensors_);
  }

 private:
  static constexpr double kBackwardCost = 4;

  double get_block_macs(int index) const { return static_cast<double>(config_.blocks[index].get_macs_per_token()); }
  double get_lm_head_macs() const { return static_cast<double>(3 * config_.vocab_size * config_.embedding_dim); }

  std::vector<BlockState> run_forward() {
    BlockPrefetcher<DecoderBlock> blocks(decoder_, [&](int index) { return decoder_.load_block(index); });
    std::vector<BlockState> states;
    std::ranges::transform(chunks_, std::back_inserter(states), decoder_.load_embedding());
    for (int index = 0; index < config_.get_block_count(); ++index) {
      meter_.begin_step(
          fmt::format("estimating Fisher, forward, block {} of {}", index + 1, config_.get_block_count()));
      const DecoderBlock block = blocks.get_next();
      for (std::size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
        block_inputs_.put_chunk(index * chunks_.size() + chunk, states[chunk].get_hidden_states().to(at::kBFloat16));
        block.forward(states[chunk]);
        meter_.advance_progress(get_block_macs(index) * static_cast<double>(chunks_[chunk].numel()));
      }
    }
    return states;
  }

  /// Overwrites the last block's hidden states with their gradients.
  void compute_output_gradients(const std::vector<BlockState>& states) {
    meter_.begin_step("estimating Fisher, lm_head");
    const LmHead head = decoder_.load_lm_head();
    LogitGradientSampler sampler(config_.vocab_size, backend_.device);
    HessianAccumulator hessian(backend_, config_.embedding_dim);
    const at::Tensor row_sums = at::zeros({config_.vocab_size}, backend_.get_float_options());
    std::int64_t row_sum_count = 0;
    const auto sample_gradient = [&](const at::Tensor& logits) {
      // The row weights only rank rows for sampling, so a part of the tokens is enough.
      constexpr std::int64_t kTokenStep = 8;
      at::Tensor gradient = sampler(logits);
      const at::Tensor rows = gradient.slice(0, 0, std::nullopt, kTokenStep);
      row_sums.add_(sum_column_squares(rows));
      row_sum_count += rows.size(0);
      return gradient;
    };
    for (const BlockState& state : states) {
      for (const at::Tensor& tokens : state.get_hidden_states()
                                          .view({-1, config_.get_residual_width()})
                                          .split(get_logits_chunk_size(backend_, config_.vocab_size))) {
        hessian.add_batch(head.compute_features(tokens).to(backend_.compute_dtype));
        tokens.copy_(backpropagate(head, tokens, sample_gradient));
        meter_.advance_progress(get_lm_head_macs() * static_cast<double>(tokens.size(0)));
      }
    }
    const double factor = head.logit_scale * head.logit_scale / static_cast<double>(row_sum_count);
    add_embedding_tensors(kLmHeadLabel, std::move(hessian).finalize().mul_(row_sums.sum() * factor), row_sums);
  }

  void add_embedding_fisher(const std::vector<BlockState>& gradients) {
    const Embedding embedding = decoder_.load_embedding();
    HessianAccumulator hessian(backend_, config_.embedding_dim);
    for (const auto& [tokens, gradient] : std::views::zip(chunks_, gradients))
      hessian.add_batch(embedding.backward(tokens, gradient.get_hidden_states()).to(backend_.compute_dtype));
    add_embedding_tensors(kEmbeddingLabel, std::move(hessian).finalize(),
                          at::bincount(at::cat(chunks_).flatten(), {}, config_.vocab_size).to(at::kFloat));
  }

  void add_embedding_tensors(const char* label, const at::Tensor& hessian, const at::Tensor& row_sums) {
    embedding_tensors_[get_hessian_key(label)] = to_view(hessian);
    // A token that calibration lacks may occur in other text.
    const at::Tensor row_weights = row_sums + 0.25 * row_sums.mean() + 1e-30;
    embedding_tensors_[get_row_weights_key(label)] = to_view(row_weights / row_weights.sum());
  }

  void run_backward(std::vector<BlockState>& gradients, const StatisticsCache& cache) {
    const int last_block = config_.get_block_count() - 1;
    BlockPrefetcher<DecoderBlock> blocks(decoder_, [&](int step) { return decoder_.load_block(last_block - step); });
    std::future<void> pending_write;
    for (int index = last_block; index >= 0; --index) {
      meter_.begin_step(fmt::format("estimating Fisher, backward, block {} of {}", index + 1, last_block + 1));
      BlockFisher fisher = backward_block(blocks.get_next(), index, gradients);
      if (pending_write.valid()) pending_write.get();
      pending_write = std::async(std::launch::async, store_fisher, std::cref(cache), index, std::move(fisher));
    }
    pending_write.get();
  }

  BlockFisher backward_block(const DecoderBlock& block, int index, std::vector<BlockState>& gradients) {
    std::vector<FisherAccumulator> accumulators;
    accumulators.reserve(block.linear_groups.size());
    for (std::size_t group_index = 0; group_index < block.linear_groups.size(); ++group_index)
      accumulators.emplace_back(backend_, config_.blocks[index], group_index);
    const auto accumulate = [&](std::size_t group_index, const BlockState& input, const at::Tensor& gradient) {
      accumulators[group_index].add_chunk(input, gradient);
    };
    for (std::size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
      BlockState input = final_states_[chunk];
      input[BlockState::kHiddenStates] = block_inputs_.take_chunk(index * chunks_.size() + chunk).to(at::kFloat);
      backpropagate(block, std::move(input), gradients[chunk], accumulate);
      meter_.advance_progress(kBackwardCost * get_block_macs(index) * static_cast<double>(chunks_[chunk].numel()));
    }

    BlockFisher fisher(accumulators.size());
    for (std::size_t group_index = 0; group_index < fisher.size(); ++group_index) {
      fisher[group_index] = std::move(accumulators[group_index])
                                .finalize(block.linear_groups[group_index].linear.get_weight(), distinct_fraction_);
    }
    return fisher;
  }

  const Decoder& decoder_;
  const ModelConfig& config_;
  const Backend& backend_;
  std::vector<at::Tensor> chunks_;
  double distinct_fraction_;
  ChunkStore block_inputs_;
  std::vector<BlockState> final_states_;  ///< Without hidden states. The tensors that blocks share are written once.
  NamedTensors embedding_tensors_;        ///< Cached as the block after the last.
  ProgressMeter meter_;
};

}  // namespace

void store_fisher(const StatisticsCache& cache, int block, const BlockFisher& fisher) {
  NamedTensors tensors;
  for (std::size_t group_index = 0; group_index < fisher.size(); ++group_index) {
    tensors[get_saliency_key(group_index)] = to_view(fisher[group_index].saliency_histograms);
    tensors[get_input_moments_key(group_index)] = to_view(fisher[group_index].input_moments);
    for (std::size_t layer_index = 0; layer_index < fisher[group_index].layers.size(); ++layer_index) {
      const OutputFisher& layer_fisher = fisher[group_index].layers[layer_index];
      tensors[get_row_weights_key(group_index, layer_index)] = to_view(layer_fisher.row_weights);
      for (std::size_t diagonal_index = 0; diagonal_index < layer_fisher.inverse_fisher_blocks.size();
           ++diagonal_index) {
        tensors[get_inverse_fisher_key(group_index, layer_index, diagonal_index)] =
            to_view(layer_fisher.inverse_fisher_blocks[diagonal_index]);
      }
    }
  }
  cache.write_block(block, tensors);
}

BlockFisher load_fisher(const StatisticsCache& cache, int block, at::Device device) {
  const NamedTensors tensors = cache.read_block(block, "");
  const auto load_tensor = [&](const std::string& name) { return copy_to_device(to_tensor(tensors.at(name)), device); };
  BlockFisher fisher;
  for (std::size_t group_index = 0; tensors.contains(get_saliency_key(group_index)); ++group_index) {
    GroupFisher& group_fisher = fisher.emplace_back();
    group_fisher.input_moments = load_tensor(get_input_moments_key(group_index));
    for (std::size_t layer_index = 0; tensors.contains(get_row_weights_key(group_index, layer_index)); ++layer_index) {
      OutputFisher& layer_fisher = group_fisher.layers.emplace_back();
      layer_fisher.row_weights = load_tensor(get_row_weights_key(group_index, layer_index));
      for (std::size_t diagonal_index = 0;
           tensors.contains(get_inverse_fisher_key(group_index, layer_index, diagonal_index)); ++diagonal_index) {
        layer_fisher.inverse_fisher_blocks.push_back(
            load_tensor(get_inverse_fisher_key(group_index, layer_index, diagonal_index)));
      }
    }
  }
  return fisher;
}

EmbeddingFisher load_embedding_fisher(const StatisticsCache& cache, const Model& model, const std::string& label,
                                      at::Device device) {
  const NamedTensors tensors = cache.read_block(model.get_config().get_block_count(), "");
  const auto load_role = [&](const std::string& role) {
    return EmbeddingFisher{copy_to_device(to_tensor(tensors.at(get_hessian_key(role))), device),
                           copy_to_device(to_tensor(tensors.at(get_row_weights_key(role))), device)};
  };
  if (!model.has_tied_lm_head()) return load_role(label);
  const EmbeddingFisher input = load_role(kEmbeddingLabel);
  const EmbeddingFisher output = load_role(kLmHeadLabel);
  return {input.hessian + output.hessian, (input.row_weights + output.row_weights) / 2};
}

at::Tensor load_saliency_histograms(const StatisticsCache& cache, int block_count) {
  std::vector<at::Tensor> histograms;
  for (int block = 0; block < block_count; ++block) {
    const NamedTensors tensors = cache.read_block(block, kSaliencyKeyPrefix);
    for (std::size_t group_index = 0; tensors.contains(get_saliency_key(group_index)); ++group_index)
      histograms.push_back(to_tensor(tensors.at(get_saliency_key(group_index))));
  }
  return at::cat(histograms);
}

at::Tensor compute_saliency_histogram(const at::Tensor& weights, const at::Tensor& row_weights,
                                      const at::Tensor& input_second_moment) {
  const at::Tensor saliencies =
      weights.to(at::kFloat).square().mul_(input_second_moment).mul_(row_weights.unsqueeze(1));
  const at::Tensor log2_saliencies = saliencies.clamp_min_(std::exp2(-kLog2Offset)).log2_().add_(kLog2Offset);
  return at::bincount(log2_saliencies.mul_(kBinsPerLog2).to(at::kInt).clamp_(0, kSaliencyBins - 1).flatten(), {},
                      kSaliencyBins);
}

void allocate_sparsity(CompressionPlan& plan, const Recipe& recipe, const at::Tensor& saliency_histograms) {
  // Saliency ignores error compensation by the remaining weights, so it is blended with the uniform allocation.
  constexpr double kSaliencyBlendFactor = 0.7;

  std::vector<std::int64_t> layer_indices;
  for (std::size_t index = 0; index < plan.layers.size(); ++index) {
    const std::optional<Sparsity>& sparsity = plan.layers[index].config.sparsity;
    if (sparsity && sparsity->fraction > 0 && !sparsity->is_structured() &&
        !apply_layer_rules(recipe, plan.layers[index].module).has_rule)
      layer_indices.push_back(static_cast<std::int64_t>(index));
  }
  if (layer_indices.empty()) return;
  const double uniform_sparsity = plan.layers[layer_indices.front()].config.sparsity->fraction;

  // One global saliency threshold, interpolated within its bin so that the total pruned count is exact.
  const at::Tensor counts = saliency_histograms.index_select(0, at::tensor(layer_indices)).to(at::kDouble);
  const at::Tensor bin_sizes = counts.sum(0);
  const at::Tensor counts_below = bin_sizes.cumsum(0) - bin_sizes;
  const at::Tensor pruned_fractions =
      ((uniform_sparsity * bin_sizes.sum() - counts_below) / bin_sizes.clamp_min(1)).clamp_(0, 1);
  const at::Tensor saliency_prune_counts = counts.mv(pruned_fractions);

  // Round each layer's count to an integer, and carry the rounding error to the next layer.
  double remainder = 0;
  for (std::int64_t position = 0; position < std::ssize(layer_indices); ++position) {
    PlannedLayer& layer = plan.layers[layer_indices[position]];
    const auto weight_count = static_cast<double>(layer.rows * layer.columns);
    remainder += std::lerp(uniform_sparsity * weight_count, saliency_prune_counts[position].item<double>(),
                           kSaliencyBlendFactor);
    const double prune_count = std::clamp(std::round(remainder), 0.0, weight_count);
    layer.config.sparsity->fraction = prune_count / weight_count;
    remainder -= prune_count;
  }
}

std::vector<std::int64_t> get_fisher_block_sizes(const BlockSpec& block, std::size_t group_index,
                                                 const Projection& projection) {
  // A matrix per expert would be estimated from few tokens, and be larger than the model.
  if (block.get_group(group_index).expert_count > 0 && group_index % 2 == 0) return {};
  // Each gate_proj gradient is scaled by a different up_proj output of either sign, so they are uncorrelated.
  if (projection.is_gate) return {};
  const std::int64_t rows = projection.out_features;
  const std::int64_t block_size =
      ceil_div(rows, ceil_div(rows, kMaxFisherBlockSize) * kFisherBlockAlignment) * kFisherBlockAlignment;
  std::vector<std::int64_t> block_sizes;
  for (std::int64_t row_offset = 0; row_offset < rows; row_offset += block_size)
    block_sizes.push_back(std::min(block_size, rows - row_offset));
  return block_sizes;
}

FisherAccumulator::FisherAccumulator(const Backend& backend, const BlockSpec& block, std::size_t group_index)
    : backend_(backend), layout_(block.get_group(group_index)) {
  const bool is_output = group_index % 2 == 1;
  const std::int64_t expert_count = std::max(1, layout_.expert_count);
  input_square_sum_ = at::zeros({is_output ? expert_count : 1, layout_.in_features}, backend.get_float_options());
  gradient_square_sum_ =
      at::zeros({is_output ? 1 : expert_count, layout_.get_out_features()}, backend.get_float_options());
  std::int64_t layer_offset = 0;
  for (std::size_t layer_index = 0; layer_index < layout_.projections.size();
       layer_offset += layout_.projections[layer_index++].out_features) {
    std::int64_t row_offset = layer_offset;
    for (const std::int64_t rows : get_fisher_block_sizes(block, group_index, layout_.projections[layer_index])) {
      diagonal_blocks_.push_back({layer_index, row_offset, rows, HessianAccumulator(backend, rows)});
      row_offset += rows;
    }
  }
}

void FisherAccumulator::add_chunk(const BlockState& input, const at::Tensor& gradient) {
  const at::Tensor gradient_rows = gradient.flatten(0, -2).to(backend_.compute_dtype);
  for (DiagonalBlock& block : diagonal_blocks_)
    block.covariance.add_batch(gradient_rows.narrow(1, block.first_row, block.row_count));
  accumulate_column_squares(input, input[BlockState::kActivations].flatten(0, -2), input_square_sum_);
  accumulate_column_squares(input, gradient_rows, gradient_square_sum_);
  token_count_ += input[BlockState::kTokenIds].numel();
}

GroupFisher FisherAccumulator::finalize(const at::Tensor& weights, double distinct_fraction) && {
  GroupFisher fisher;
  std::vector<at::Tensor> histograms;
  const at::Tensor input_moments = shrink_expert_moments(input_square_sum_ / token_count_);
  std::map<const Projection*, at::Tensor> gradient_moments;
  for (const GroupLayer& layer : layout_.list_layers()) {
    const int expert_index = layer.expert_index.value_or(0);
    const std::int64_t row_count = layer.projection->out_features;
    at::Tensor& moments = gradient_moments[layer.projection];
    if (expert_index == 0)
      moments = shrink_expert_moments(gradient_square_sum_.narrow(1, layer.first_row, row_count) / token_count_);
    const at::Tensor row_weights = moments[expert_index % moments.size(0)];
    if (expert_index < moments.size(0)) fisher.layers.push_back({.row_weights = row_weights});
    histograms.push_back(compute_saliency_histogram(weights.narrow(0, layer.first_row, row_count), row_weights,
                                                    input_moments[expert_index % input_moments.size(0)]));
  }
  fisher.saliency_histograms = at::stack(histograms);
  fisher.input_moments = input_moments;
  for (DiagonalBlock& block : diagonal_blocks_) {
    fisher.layers[block.layer_index].inverse_fisher_blocks.push_back(compute_inverse_fisher_block(
        backend_, std::move(block.covariance).finalize(), distinct_fraction * static_cast<double>(token_count_)));
  }
  return fisher;
}

std::string make_statistics_key(const Decoder& decoder, const at::Tensor& sequences, const RunRecord& run) {
  // Changes whenever the cached tensors do.
  constexpr int kLayoutVersion = 2;
  return fmt::format("{} {} {} {} {} {}", kLayoutVersion, run.model.hash, compute_hash(to_view(sequences).bytes),
                     sequences.size(1), get_backend_key(decoder.get_backend()), run.versions);
}

StatisticsCache estimate_fisher(const Decoder& decoder, const at::Tensor& calibration, const Project& project,
                                const RunRecord& run, const Job& job) {
  const at::Tensor sequences = calibration.slice(
      0, 0,
      get_fisher_sequence_count(decoder.get_config(), decoder.get_backend(), calibration.size(0), calibration.size(1)));
  const std::string cache_key = make_statistics_key(decoder, sequences, run);
  StatisticsCache cache(project, compute_hash(cache_key));
  const FileDescriptor cache_lock = acquire_cache_lock(cache_key, project, job);
  for (int block = 0; block <= decoder.get_config().get_block_count(); ++block) {
    if (cache.has_block(block)) continue;
    const AllocatorGuard allocator_guard(decoder.get_backend());
    FisherEstimator(decoder, sequences, job).estimate(cache);
  }
  return cache;
}

}  // namespace espalier
