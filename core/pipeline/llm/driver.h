#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "core/common/job.h"
#include "core/models/llm/decoder.h"
#include "core/pipeline/llm/layer_codec.h"
#include "core/pipeline/llm/memory_plan.h"
#include "core/project/statistics_cache.h"

namespace espalier {

/// What a run learns from its calibration sequences before it solves the first layer.
struct RunStatistics {
  double distinct_fraction = 1;                        ///< See `compute_distinct_fraction`.
  std::optional<StatisticsCache> fisher;               ///< Set if the method, allocation or the embedding needs it.
  std::vector<std::vector<ExpertUsage>> expert_usage;  ///< By block. Empty unless the recipe removes experts.
  bool is_refined = false;  ///< The method is `refined`, and there are enough effective samples for it.
  /// For an import: returns a layer's weights, which are then scored instead of solved.
  std::function<LayerSolution(const PlannedLayer&)> load_solution;
};

RunStatistics collect_statistics(const Decoder& decoder, const at::Tensor& sequences, const MemoryPlan& memory_plan,
                                 const Project& project, const RunRecord& run, const Job& job);

/// Plans `recipe`, and allocates its sparsity over the layers.
CompressionPlan make_final_plan(const Model& model, const Recipe& recipe, const RunStatistics& statistics);

/// Solves the layers of `run.plan` block by block, from the first unfinished block, and passes each block to `write`.
void compress_blocks(const Decoder& decoder, const at::Tensor& sequences, const RunStatistics& statistics,
                     const MemoryPlan& memory_plan, const Project& project, const RunRecord& run,
                     const AsyncBlockWriter::WriteCallback& write, const Job& job);

}  // namespace espalier
