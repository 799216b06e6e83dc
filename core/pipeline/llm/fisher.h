#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

#include "core/common/job.h"
#include "core/models/llm/decoder.h"
#include "core/models/llm/model_config.h"
#include "core/pipeline/llm/layer_plan.h"
#include "core/project/statistics_cache.h"
#include "core/solvers/hessian.h"
#include "core/solvers/problem.h"

/// The reference model's Fisher statistics, and their serialization in a `StatisticsCache`.
namespace espalier {

struct GroupFisher {
  std::vector<OutputFisher> layers;  ///< One for all experts of an output group, whose gradient is the same.
  at::Tensor saliency_histograms;    ///< [layers, kSaliencyBins], from `compute_saliency_histogram`.
  at::Tensor
      input_moments;  ///< The diagonal of H: [1, columns] or, for an output group of experts, [experts, columns].

  const OutputFisher& get_layer(std::size_t index) const {
    return layers.size() == 1 ? layers.front() : layers.at(index);
  }
};

using BlockFisher = std::vector<GroupFisher>;

void store_fisher(const StatisticsCache& cache, int block, const BlockFisher& fisher);
BlockFisher load_fisher(const StatisticsCache& cache, int block, at::Device device);

/// The KL from an error D in the embedding or lm_head is about sum_i row_weights_i x D_i H D_i^T / 2.
struct EmbeddingFisher {
  at::Tensor hessian;
  at::Tensor row_weights;  ///< They sum to 1.
};

/// `label` is `kEmbeddingLabel` or `kLmHeadLabel`. For a tied model, both give the sum of the two roles.
EmbeddingFisher load_embedding_fisher(const StatisticsCache& cache, const Model& model, const std::string& label,
                                      at::Device device);

/// Returns [layers, kSaliencyBins] on the host, for every layer of the model in plan order.
at::Tensor load_saliency_histograms(const StatisticsCache& cache, int block_count);

inline constexpr std::int64_t kSaliencyBins = 1280;

/// Histogram of the saliencies w_ij^2 * row_weights_i * input_second_moment_j, each the loss increase from pruning one
/// weight. All layers use the same logarithmic bins.
at::Tensor compute_saliency_histogram(const at::Tensor& weights, const at::Tensor& row_weights,
                                      const at::Tensor& input_second_moment);

/// Reallocates unstructured sparsity from high-saliency to low-saliency layers, preserving the total. Layers matched
/// by a rule are unchanged. `saliency_histograms` has one row per layer.
void allocate_sparsity(CompressionPlan& plan, const Recipe& recipe, const at::Tensor& saliency_histograms);

/// Sizes of the diagonal blocks of a layer's output Fisher matrix. Empty if the matrix is treated as diagonal.
std::vector<std::int64_t> get_fisher_block_sizes(const BlockSpec& block, std::size_t group_index,
                                                 const Projection& projection);

/// Accumulates the Fisher statistics of a linear group from chunks of its inputs and output gradients.
class FisherAccumulator {
 public:
  FisherAccumulator(const Backend& backend, const BlockSpec& block, std::size_t group_index);

  void add_chunk(const BlockState& input, const at::Tensor& gradient);

  GroupFisher finalize(const at::Tensor& weights, double distinct_fraction) &&;

 private:
  struct DiagonalBlock {
    std::size_t layer_index;
    std::int64_t first_row;
    std::int64_t row_count;
    HessianAccumulator covariance;
  };

  const Backend& backend_;
  const LinearGroupSpec& layout_;
  std::vector<DiagonalBlock> diagonal_blocks_;
  /// [1, features] or, for the side of a group that is between the two groups of experts, [experts, features].
  at::Tensor input_square_sum_;
  at::Tensor gradient_square_sum_;
  std::int64_t token_count_ = 0;
};

/// Identifies everything on which statistics of the reference model on `sequences` depend.
std::string make_statistics_key(const Decoder& decoder, const at::Tensor& sequences, const RunRecord& run);

/// Returns the cache of the reference model's Fisher statistics on the first `calibration` sequences. On a cache miss,
/// runs the reference model forward and backward, one block at a time.
StatisticsCache estimate_fisher(const Decoder& decoder, const at::Tensor& calibration, const Project& project,
                                const RunRecord& run, const Job& job);

}  // namespace espalier
