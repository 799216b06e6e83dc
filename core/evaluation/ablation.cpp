#include "core/evaluation/ablation.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/evaluation/perplexity.h"
#include "core/models/llm/decoder.h"

namespace espalier {
namespace {

/// The compressed model with one block or projection restored to the reference weights, and its forward-pass state.
struct AblationVariant {
  Ablation ablation;

  BlockState state;  ///< For a restored block, empty until the forward pass reaches that block.
  double kl_sum = 0;
};

std::vector<AblationVariant> list_variants(const ModelConfig& config) {
  std::vector<AblationVariant> variants;
  std::set<std::string> labels;
  for (const BlockSpec& block : config.blocks) {
    for (const LinearGroupSpec& group : block.get_groups()) {
      for (const Projection& projection : group.projections) {
        if (labels.insert(projection.label).second) variants.push_back({{.projection = projection.label}});
      }
    }
  }
  for (int block = 0; block < config.get_block_count(); ++block) variants.push_back({{.block_index = block}});
  return variants;
}

/// Returns `compressed` unchanged if the block has no projection with this `label`.
DecoderBlock restore_projection(DecoderBlock compressed, const DecoderBlock& reference, const BlockSpec& spec,
                                const std::string& label) {
  const auto location = spec.find_projection(label);
  if (!location) return compressed;
  Linear& linear = compressed.linear_groups[location->group_index].linear;
  const auto slice_rows = [&](const at::Tensor& weight) {
    return weight.unflatten(0, {-1, spec.get_group(location->group_index).get_out_features()})
        .narrow(1, location->first_row, location->row_count);
  };
  const at::Tensor mixed_weight = linear.get_weight().clone();
  slice_rows(mixed_weight).copy_(slice_rows(reference.linear_groups[location->group_index].linear.get_weight()));
  linear.set_weight(mixed_weight);
  return compressed;
}

/// Runs all variants in one pass, so that each block is loaded once per batch of sequences.
class AblationRunner {
 public:
  AblationRunner(const Model& model, const Backend& backend, const at::Tensor& sequences,
                 const CompressedModel& compressed, const Job& job)
      : decoder_(model, backend, sequences.size(1)),
        config_(model.get_config()),
        sequences_(sequences),
        compressed_(compressed),
        variants_(list_variants(config_)),
        meter_(job, static_cast<double>(sequences.numel()) * count_macs_per_token()) {}

  std::vector<Ablation> run_ablations() {
    const std::int64_t bytes_per_sequence =
        (std::ssize(variants_) + 2) * sequences_.size(1) * config_.get_state_width() * std::int64_t{sizeof(float)};
    const std::int64_t batch_size =
        std::clamp<std::int64_t>(get_free_memory(get_backend().device) / 4 / bytes_per_sequence, 1,
                                 get_sequences_per_chunk(get_backend(), sequences_.size(1)));
    for (const at::Tensor& token_ids : sequences_.split(batch_size)) {
      embed_tokens(token_ids);
      run_blocks();
      accumulate_kl(token_ids);
    }

    const auto prediction_count = static_cast<double>(sequences_.size(0) * (sequences_.size(1) - 1));
    std::vector<Ablation> ranking;
    for (const AblationVariant& variant : variants_) {
      Ablation& ablation = ranking.emplace_back(variant.ablation);
      ablation.kl = kl_sum_ / prediction_count;
      ablation.kl_recovered = (kl_sum_ - variant.kl_sum) / prediction_count;
      if (!std::isfinite(ablation.kl_recovered)) throw std::runtime_error("the model's outputs are not finite");
    }
    std::ranges::stable_sort(ranking, std::greater(), &Ablation::kl_recovered);
    return ranking;
  }

 private:
  const Backend& get_backend() const { return decoder_.get_backend(); }

  double count_macs_per_token() const {
    std::int64_t macs = (std::ssize(variants_) + 1) * config_.vocab_size * config_.embedding_dim;
    for (const AblationVariant& variant : variants_) {
      for (const BlockSpec& block : config_.blocks | std::views::drop(std::max(0, variant.ablation.block_index)))
        macs += block.get_macs_per_token();
    }
    return static_cast<double>(macs);
  }

  void embed_tokens(const at::Tensor& token_ids) {
    const Embedding reference = decoder_.load_embedding();
    reference_state_ = reference(token_ids);
    state_ = compressed_.make_compressed(reference, decoder_)(token_ids);
    for (AblationVariant& variant : variants_)
      variant.state = variant.ablation.block_index < 0 ? state_.clone() : BlockState();
  }

  void run_blocks() {
    BlockPrefetcher<std::pair<DecoderBlock, DecoderBlock>> queue(decoder_, [this](int index) {
      const DecoderBlock reference = decoder_.load_block(index);
      return std::pair(reference, compressed_.make_compressed(reference, config_, index));
    });
    for (int index = 0; index < config_.get_block_count(); ++index) {
      meter_.begin_step(fmt::format("running ablations, block {} of {}", index + 1, config_.get_block_count()));
      const auto [reference, compressed] = queue.get_next();
      const BlockState block_input = state_.clone();
      reference.forward(reference_state_);
      compressed.forward(state_);
      for (AblationVariant& variant : variants_) {
        if (variant.ablation.block_index > index) break;
        if (variant.ablation.block_index < 0) {
          restore_projection(compressed, reference, config_.blocks[index], variant.ablation.projection)
              .forward(variant.state);
        } else if (variant.ablation.block_index == index) {
          variant.state = block_input;
          reference.forward(variant.state);
        } else {
          compressed.forward(variant.state);
        }
        meter_.advance_progress(
            static_cast<double>(config_.blocks[index].get_macs_per_token() * state_[BlockState::kTokenIds].numel()));
      }
    }
  }

  void accumulate_kl(const at::Tensor& token_ids) {
    meter_.begin_step("running ablations, lm_head");
    const LmHead reference_head = decoder_.load_lm_head();
    const LmHead head = compressed_.make_compressed(reference_head, decoder_);
    ReferencePredictions reference(get_backend(), token_ids, reference_state_.get_hidden_states(), config_.vocab_size);
    reference.reserve_cache(get_free_memory(get_backend().device) / 2);
    const auto compute_kl_sum = [&](const BlockState& state) {
      return reference.compute_metrics(reference_head, head, state.get_hidden_states(), meter_)[kDivergence]
          .sum(at::kDouble)
          .item<double>();
    };
    kl_sum_ += compute_kl_sum(state_);
    for (AblationVariant& variant : variants_) variant.kl_sum += compute_kl_sum(std::exchange(variant.state, {}));
  }

  Decoder decoder_;
  const ModelConfig& config_;
  at::Tensor sequences_;
  const CompressedModel& compressed_;
  std::vector<AblationVariant> variants_;
  ProgressMeter meter_;
  BlockState reference_state_;
  BlockState state_;
  double kl_sum_ = 0;
};

}  // namespace

std::vector<Ablation> measure_ablations(const Model& model, const Backend& backend, const at::Tensor& sequences,
                                        const CompressedModel& compressed, const Job& job) {
  // Uses fp32: one block's contribution to a small KL is below the rounding error of bfloat16.
  return AblationRunner(model, backend.with_compute_dtype(at::kFloat), sequences, compressed, job).run_ablations();
}

}  // namespace espalier
