#include "core/pipeline/llm/calibration.h"

#include <ATen/ATen.h>

#include <ranges>
#include <unordered_set>

#include "core/common/token_hashes.h"
#include "core/solvers/hessian.h"

namespace espalier {
namespace {

/// Converts the mean of d x^T, where d is the reference model's input minus x, to the error of the output.
at::Tensor propagate_input_error(const Backend& backend, const at::Tensor& covariance, const at::Tensor& weights) {
  return PackedMatrix(backend, covariance).matmul(weights);
}

class DenseCalibrator final : public GroupCalibrator {
 public:
  DenseCalibrator(const Backend& backend, const LinearGroup& group, double distinct_fraction)
      : backend_(backend),
        group_(group),
        distinct_fraction_(distinct_fraction),
        hessian_(backend, group.linear.get_weight().size(1)) {}

  void add_chunk(const GroupInputs& compressed, const GroupInputs* reference) override {
    const at::Tensor& inputs = compressed.get_activations();
    hessian_.add_batch(inputs);
    if (reference == nullptr) return;
    at::Tensor error = reference->get_activations() - inputs;
    if (group_.adds_residual) {
      // These layers add to the residual stream, so they can also correct its accumulated error.
      const at::Tensor input_error =
          std::exchange(error, reference->state.get_hidden_states() - compressed.state.get_hidden_states());
      group_.linear.accumulate_output(error, input_error, Linear::BiasMode::exclude);
    }
    if (!error_input_sum_.defined())
      error_input_sum_ = at::zeros({error.size(2), inputs.size(2)}, backend_.get_float_options());
    accumulate_transposed_matmul(backend_, error.flatten(0, 1), inputs.flatten(0, 1), error_input_sum_);
  }

  SolverProblem make_problem(int /*expert_index*/) override {
    const std::int64_t token_count = hessian_.get_token_count();
    SolverProblem problem{.weights = group_.linear.get_weight(),
                          .hessian = std::move(hessian_).finalize(),
                          .token_count = token_count,
                          .distinct_fraction = distinct_fraction_};
    if (error_input_sum_.defined()) {
      const at::Tensor covariance = std::exchange(error_input_sum_, {}).div_(token_count);
      problem.error_input_covariance =
          group_.adds_residual ? covariance : propagate_input_error(backend_, covariance, problem.weights);
    }
    return problem;
  }

 private:
  const Backend& backend_;
  const LinearGroup& group_;
  double distinct_fraction_;
  HessianAccumulator hessian_;

  /// Sum of d x^T, with d = reference - compressed: of the output hidden states for a group that adds to the residual
  /// stream, and otherwise of the inputs.
  at::Tensor error_input_sum_;
};

/// Keeps each chunk's routing, and forms an expert's statistics only when it is solved. Memory thus depends on the
/// number of concurrent solves, not of experts. Every row is multiplied by its router weight.
class ExpertCalibrator final : public GroupCalibrator {
 public:
  ExpertCalibrator(const Backend& backend, const LinearGroup& group, double distinct_fraction)
      : backend_(backend),
        group_(group),
        distinct_fraction_(distinct_fraction),
        column_count_(group.linear.get_weight().size(1)),
        pooled_sum_(at::zeros({group.is_output ? 1 : column_count_, group.is_output ? 1 : column_count_},
                              backend.get_float_options())),
        weight_square_sum_(at::zeros({}, backend.get_float_options())) {}

  void add_chunk(const GroupInputs& compressed, const GroupInputs* reference) override {
    const at::Tensor inputs = compressed.get_activations().flatten(0, -2);
    const at::Tensor& weights = compressed.state[BlockState::kExpertWeights];
    const ExpertRouting routing(compressed.state, std::ssize(group_.linear.get_experts()));
    Chunk& chunk =
        chunks_.emplace_back(routing, compressed.stored_activations.flatten(0, -2), routing.sort_by_expert(weights));
    token_count_ += weights.size(0);
    row_count_ += weights.numel();
    const at::Tensor weight_squares = weights.square();
    weight_square_sum_.add_(weight_squares.sum());
    if (group_.is_output) {
      pooled_sum_.add_(at::linalg_vector_norm(inputs, 2, std::nullopt, false, at::kFloat).square_() / column_count_);
    } else {
      accumulate_upper_gram(backend_, inputs, pooled_sum_);
    }
    if (reference == nullptr) return;

    const at::Tensor errors = group_.is_output ? compute_output(reference->state) - compute_output(compressed.state)
                                               : reference->get_activations() - compressed.get_activations();
    chunk.errors = errors.flatten(0, 1).to(chunk.inputs.device(), backend_.compute_dtype);
    // A token's experts divide its output error among them, so that their corrections do not add up to more than it.
    chunk.error_weights = group_.is_output
                              ? routing.sort_by_expert(weight_squares / weight_squares.sum(1, true).clamp_min(1e-20))
                              : chunk.weights;
  }

  SolverProblem make_problem(int expert_index) override {
    const at::Tensor weights = gather_rows(expert_index, &Chunk::weights, /*is_per_token=*/false);
    at::Tensor inputs = gather_rows(expert_index, &Chunk::inputs, /*is_per_token=*/!group_.is_output);
    if (!group_.is_output) inputs = (inputs * weights).to(backend_.compute_dtype);
    const at::Tensor gram = make_prior();
    if (inputs.size(0) > 0) accumulate_upper_gram(backend_, inputs, gram);

    // Kish's effective sample size.
    const at::Tensor weight_squares = weights.square();
    const at::Tensor sample_count = weight_squares.sum().square() / weight_squares.square().sum().clamp_min(1e-30);
    SolverProblem problem{.weights = group_.linear.get_experts().at(expert_index).get_weight(),
                          .hessian = symmetrize_upper(gram).div_(token_count_),
                          .token_count = std::llround(sample_count.item<double>()),
                          .distinct_fraction = distinct_fraction_};
    if (!chunks_.front().errors.defined()) return problem;

    const at::Tensor errors = gather_rows(expert_index, &Chunk::errors, /*is_per_token=*/true) *
                              gather_rows(expert_index, &Chunk::error_weights, /*is_per_token=*/false);
    const at::Tensor covariance = at::zeros({errors.size(1), column_count_}, backend_.get_float_options());
    if (inputs.size(0) > 0) accumulate_transposed_matmul(backend_, errors, inputs, covariance);
    covariance.div_(token_count_);
    problem.error_input_covariance =
        group_.is_output ? covariance : propagate_input_error(backend_, covariance, problem.weights);
    return problem;
  }

 private:
  struct Chunk {
    ExpertRouting routing;
    at::Tensor inputs;  ///< Per token for an input group. Per row, and already weighted, for an output group.
    at::Tensor weights;
    at::Tensor errors;  ///< Per token: the reference model's input or output minus the compressed model's.
    at::Tensor error_weights;
  };

  /// The two models may select different experts, so their outputs are comparable only after they are combined.
  at::Tensor compute_output(const BlockState& input) const {
    BlockState state = input.clone();
    group_.apply_linear(state);
    return state[group_.adds_residual ? BlockState::kHiddenStates : BlockState::kActivations];
  }

  at::Tensor gather_rows(int expert_index, at::Tensor Chunk::* member, bool is_per_token) const {
    std::vector<at::Tensor> parts;
    for (const Chunk& chunk : chunks_) {
      const at::Tensor& source = chunk.*member;
      const at::Tensor tokens = chunk.routing.slice_rows(chunk.routing.get_token_indices(), expert_index);
      parts.push_back(is_per_token ? source.index_select(0, tokens.to(source.device()))
                                   : chunk.routing.slice_rows(source, expert_index));
      parts.back() = parts.back().to(backend_.device);
    }
    return at::cat(parts);
  }

  /// The Gram matrix of pseudo-tokens with the statistics of all experts together, which dominate for an expert with
  /// few tokens. The hidden channels of different experts are unrelated, so those of an output group are isotropic.
  at::Tensor make_prior() const {
    constexpr double kInputPriorTokensPerColumn = 0.25;
    constexpr double kOutputPriorTokens = 32;
    const auto row_count = static_cast<double>(row_count_);
    if (group_.is_output)
      return at::eye(column_count_, pooled_sum_.options()) * pooled_sum_ * (kOutputPriorTokens / row_count);
    const double prior_tokens = kInputPriorTokensPerColumn * static_cast<double>(column_count_);
    return pooled_sum_ * (weight_square_sum_ * (prior_tokens / row_count / static_cast<double>(token_count_)));
  }

  const Backend& backend_;
  const LinearGroup& group_;
  double distinct_fraction_;
  std::int64_t column_count_;
  std::vector<Chunk> chunks_;
  at::Tensor pooled_sum_;  ///< The upper Gram matrix of all tokens or, for an output group, the mean of its diagonal.
  at::Tensor weight_square_sum_;
  std::int64_t token_count_ = 0;
  std::int64_t row_count_ = 0;
};

}  // namespace

ActivationCache::ActivationCache(const Decoder& decoder, const std::vector<at::Tensor>& chunks,
                                 const MemoryPlan& memory_plan,
                                 const std::optional<CompressedLayer>& compressed_embedding)
    : states_(decoder.get_backend().device, chunks.size() * BlockState::kSlotCount, memory_plan.hidden_state_budget),
      inputs_(decoder.get_backend().device, chunks.size(), memory_plan.input_budget) {
  const Embedding embedding = decoder.load_embedding(compressed_embedding);
  for (std::size_t chunk_index = 0; chunk_index < chunks.size(); ++chunk_index) {
    decoder.get_backend().throw_if_stopped();
    store_state(chunk_index, embedding(chunks[chunk_index]));
  }
}

GroupInputs ActivationCache::compute_inputs(const LinearGroup& group, std::size_t chunk_index,
                                            bool with_hidden_states) {
  BlockState state;
  for (std::size_t slot = 0; slot < BlockState::kSlotCount; ++slot) {
    if (slot != BlockState::kHiddenStates || with_hidden_states || !group.is_output)
      state[slot] = states_.take_chunk(chunk_index * BlockState::kSlotCount + slot);
  }
  if (previous_group_) {
    state[BlockState::kActivations] = inputs_.take_chunk(chunk_index);
    previous_group_->forward(state);
  }
  group.compute_input(state);
  store_state(chunk_index, state);
  return {state, inputs_.put_chunk(chunk_index, state[BlockState::kActivations])};
}

void ActivationCache::store_state(std::size_t chunk_index, const BlockState& state) {
  for (std::size_t slot = 0; slot < BlockState::kSlotCount; ++slot) {
    if (slot != BlockState::kActivations && state[slot].defined())
      states_.put_chunk(chunk_index * BlockState::kSlotCount + slot, state[slot]);
  }
}

double compute_distinct_fraction(const at::Tensor& sequences) {
  const std::int64_t ngram_length = std::min<std::int64_t>(8, sequences.size(1));
  std::unordered_set<std::uint64_t> ngrams;
  for (const at::Tensor& sequence : sequences.contiguous().unbind()) {
    const std::span tokens(sequence.const_data_ptr<std::int32_t>(), sequence.numel());
    for (const auto ngram : tokens | std::views::slide(ngram_length)) ngrams.insert(hash_tokens(ngram));
  }
  return static_cast<double>(ngrams.size()) /
         static_cast<double>(sequences.size(0) * (sequences.size(1) - ngram_length + 1));
}

std::unique_ptr<GroupCalibrator> make_calibrator(const Backend& backend, const LinearGroup& group,
                                                 double distinct_fraction) {
  if (group.has_experts()) return std::make_unique<ExpertCalibrator>(backend, group, distinct_fraction);
  return std::make_unique<DenseCalibrator>(backend, group, distinct_fraction);
}

}  // namespace espalier
