#pragma once

#include "core/common/job.h"
#include "core/config/run_record.h"
#include "core/evaluation/perplexity.h"
#include "core/pipeline/llm/layer_plan.h"

namespace espalier {

/// Throws InputError if no layer of `plan` can use sparse tensor cores, or if `backend` is not a GPU.
void require_sparse_core_support(const CompressionPlan& plan, const Backend& backend);

/// Times the blocks' forward pass with the reference weights, then with the run's 2:4 layers on sparse tensor cores.
SpeedMeasurement measure_sparse_speed(const Model& model, const Backend& backend, const CompressionPlan& plan,
                                      const WeightLoader& load_weights, const Job& job);

}  // namespace espalier
