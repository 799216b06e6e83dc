#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/common/job.h"
#include "core/models/llm/decoder.h"
#include "core/pipeline/llm/memory_plan.h"
#include "core/project/project.h"

namespace espalier {

/// Accumulates the `ExpertUsage` of one block's experts.
class ExpertUsageMeter {
 public:
  /// `state` is at the input of `group`, the experts' output group.
  void add_chunk(const LinearGroup& group, const BlockState& state);
  /// f64 [experts, 2] on the host: each expert's token count and saliency.
  at::Tensor finalize() const;

 private:
  at::Tensor sums_;
  std::int64_t token_count_ = 0;
};

/// Converts the result of `ExpertUsageMeter::finalize`.
std::vector<ExpertUsage> to_expert_usage(const at::Tensor& table);

/// The usage of each block's experts in the reference model, from the project's cache or from one forward pass.
std::vector<std::vector<ExpertUsage>> measure_expert_usage(const Decoder& decoder, const at::Tensor& sequences,
                                                           const MemoryPlan& memory_plan, const Project& project,
                                                           const RunRecord& run, const Job& job);

}  // namespace espalier
