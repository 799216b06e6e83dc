#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/common/job.h"
#include "core/config/run_record.h"
#include "core/evaluation/compressed_model.h"

namespace espalier {

/// The KL reduction on `sequences` from restoring the reference weights of each block, or of each projection in all
/// blocks. Sorted by decreasing reduction.
std::vector<Ablation> measure_ablations(const Model& model, const Backend& backend, const at::Tensor& sequences,
                                        const CompressedModel& compressed, const Job& job);

}  // namespace espalier
