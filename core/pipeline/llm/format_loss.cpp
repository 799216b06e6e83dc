#include "core/pipeline/llm/format_loss.h"

#include <ATen/ATen.h>

#include "core/backend/tensor_transfer.h"

namespace espalier {
namespace {

constexpr std::int64_t kSampledRowCount = 32;

/// The fraction of the error that remains after compensation across rows. It is 1 for G = I, and lower the more G's
/// eigenvalues differ. The exponent was fitted to the KL per layer of SmolLM2-135M, on C4.
double estimate_row_residual(const OutputFisher& fisher) {
  constexpr double kExponent = 3;
  if (fisher.inverse_fisher_blocks.empty()) return 1;
  double trace = 0;
  for (const at::Tensor& block : fisher.inverse_fisher_blocks)
    trace += block.diagonal().sum(at::kDouble).item<double>();
  return std::pow(2 * (1 - trace / static_cast<double>(fisher.row_weights.numel())), kExponent);
}

/// The second moments of a few outlier channels come from a few tokens, and solvers move the error out of them. Their
/// geometric mean with the typical moment predicts the KL far better, and is unchanged if all moments are equal.
at::Tensor compress_outliers(const at::Tensor& second_moments) {
  const at::Tensor roots = second_moments.sqrt();
  return roots * roots.mean();
}

/// Samples rows in proportion to `importances`, at evenly spaced quantiles.
at::Tensor sample_row_indices(const at::Tensor& importances) {
  const at::Tensor cumulative = importances.cumsum(0, at::kDouble);
  const at::Tensor quantiles = (at::arange(kSampledRowCount, cumulative.options()) + 0.5) / kSampledRowCount;
  return at::searchsorted(cumulative, quantiles * cumulative[-1]).clamp_max_(importances.size(0) - 1);
}

}  // namespace

FormatLossModel::ErrorWeights FormatLossModel::get_error_weights(const PlannedLayer& layer) {
  const auto get_column_weights = [&](const at::Tensor& moments) {
    return method_ == Method::rtn ? moments : compress_outliers(moments);
  };
  if (layer.block == kNoBlock) {
    const EmbeddingFisher fisher = load_embedding_fisher(fisher_, model_, layer.label, at::kCPU);
    return {fisher.row_weights, get_column_weights(fisher.hessian.diagonal())};
  }
  if (std::exchange(loaded_block_, layer.block) != layer.block) {
    block_fisher_ = load_fisher(fisher_, layer.block, at::kCPU);
    relative_errors_.clear();
  }
  const BlockSpec& block = model_.get_config().blocks[layer.block];
  const BlockSpec::ProjectionLocation location = block.find_projection(layer.label).value();
  const GroupFisher& group = block_fisher_.at(location.group_index);
  const int expert = std::max(layer.expert_index, 0);
  const OutputFisher& fisher =
      group.get_layer(expert * block.get_group(location.group_index).projections.size() + location.index_in_group);
  return {compress_outliers(fisher.row_weights) * (method_ == Method::refined ? estimate_row_residual(fisher) : 1),
          get_column_weights(group.input_moments[expert % group.input_moments.size(0)])};
}

std::vector<double> FormatLossModel::predict_losses(const PlannedLayer& layer, std::span<const QuantScheme> schemes) {
  const auto [row_weights, column_weights] = get_error_weights(layer);
  at::Tensor weights = to_tensor(model_.get_tensor(layer.module + ".weight"));
  if (layer.block != kNoBlock && model_.get_config().family.has_transposed_weights) weights = weights.t();
  constexpr std::int64_t kChunkRowCount = 256;
  std::vector<at::Tensor> norm_chunks;
  for (const at::Tensor& rows : weights.split(kChunkRowCount))
    norm_chunks.push_back(rows.to(at::kFloat).square().mv(column_weights));
  const at::Tensor row_norms = at::cat(norm_chunks);
  const at::Tensor importances = row_norms * row_weights;
  const at::Tensor row_indices = sample_row_indices(importances);
  const at::Tensor rows = weights.index_select(0, row_indices).to(at::kFloat);

  const double total = importances.sum(at::kDouble).item<double>() / 2;
  std::vector<double> losses;
  for (const QuantScheme& scheme : schemes) {
    const auto [entry, is_new] = relative_errors_.try_emplace({layer.label, &scheme.get_format()});
    if (is_new) {
      const WeightQuantParams params =
          search_quant_params(host_, rows, {scheme, weights.scalar_type(), column_weights});
      const at::Tensor errors = params.dequantize(params.quantize(rows)).sub_(rows).square_().mv(column_weights);
      entry->second = errors.div_(row_norms.index_select(0, row_indices).clamp_min_(1e-30)).mean().item<double>();
    }
    losses.push_back(total * entry->second);
  }
  return losses;
}

}  // namespace espalier
