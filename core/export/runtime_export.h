#pragma once

#include "core/config/recipe.h"
#include "core/config/run_record.h"
#include "core/config/runtime.h"
#include "core/io/compressed_layer.h"
#include "core/models/llm/model.h"
#include "core/project/project.h"

/// The layers that a run compresses, including the embedding and lm_head if its runtime quantizes them. The results
/// hold references to `model`.
namespace espalier {

/// For sizes before a run: the linear layers cannot be loaded.
CompressedLayers get_compressed_layers(const Model& model, const CompressionPlan& plan);

CompressedLayers get_compressed_layers(const Model& model, const Project& project, const RunRecord& run);

/// Throws InputError if `recipe` is invalid for `model` or its runtime could not load the result. The group size must
/// be set.
void validate_for_runtime(const Recipe& recipe, const Model& model);

/// Exact export sizes of `run`, from its export plans. `layers` are the run's stored layers or those of its recipe.
ExportSizes compute_export_sizes(const Model& model, const CompressedLayers& layers, const RunRecord& run);

/// The format in which the runtime of `recipe` loads `plan`, or `packed` without a runtime.
ExportFormat select_export_format(const Recipe& recipe, const Model& model, const CompressionPlan& plan);

/// An upper bound on the export of `plan`: the finished run's model card also has its name, device and evaluations.
std::int64_t compute_size_bound(const Model& model, const Recipe& recipe, const CompressionPlan& plan);

/// Without a runtime or automatic bits, sets the lowest sparsity whose packed export fits `file_size_limit`. With
/// explicit bits, only checks the size. Throws InputError if it is infeasible.
Recipe resolve_size_limit(Recipe recipe, const Model& model);

}  // namespace espalier
