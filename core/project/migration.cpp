#include "core/project/migration.h"

#include <ranges>

namespace espalier::project_files {
namespace {

/// The plan of an unfinished run lists only its finished layers. It is not final, so resuming plans the run again.
CompressionPlan reconstruct_plan(const RunRecord& record) {
  std::vector<PlannedLayer> layers;
  layers.reserve(record.layers.size());
  for (const LayerRecord& layer : record.layers) {
    layers.push_back({layer.name, layer.projection, layer.block_index, layer.row_count, layer.column_count});
  }
  CompressionPlan plan = make_plan(record.recipe, std::move(layers));
  // Version 1 stored the result of sparsity allocation only as each layer's achieved sparsity.
  for (auto [planned, layer] : std::views::zip(plan.layers, record.layers)) {
    std::optional<Sparsity>& sparsity = planned.config.sparsity;
    if (sparsity && !sparsity->is_structured()) sparsity->fraction = layer.sparsity;
  }
  plan.is_final = record.state == RunState::done;
  return plan;
}

/// Version 1 stored 0 as the standard error of one sample, and as the IoU of no prompts.
void drop_placeholders(Evaluation& evaluation) {
  if (evaluation.box_prompt_count == 0) evaluation.metrics.erase(&metrics::kBoxIou);
  if (evaluation.click_prompt_count == 0) evaluation.metrics.erase(&metrics::kClickIou);
  if (evaluation.sample_count != 1) return;
  for (MetricValue& value : evaluation.metrics | std::views::values) value.standard_error.reset();
}

}  // namespace

void migrate_version_1_header(const hdf5::Node& run_file, RunRecord& record) {
  if (run_file.has_attribute("export_bytes")) {
    record.export_bytes = run_file.get_integer("export_bytes");
  } else if (!record.recipe.runtime) {
    record.export_bytes = record.packed_bytes;
  }
  record.device_key = record.device.starts_with("CPU") ? "cpu" : "cuda";
}

void migrate_version_1_run(RunRecord& record) {
  record.plan = reconstruct_plan(record);
  for (Evaluation& evaluation : record.evaluations) drop_placeholders(evaluation);
}

}  // namespace espalier::project_files
