#include "core/config/run_record.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/common/errors.h"
#include "core/common/json.h"

namespace espalier {
namespace {

constexpr std::array<std::string_view, 3> kStateNames{"partial", "done", "failed"};

double compute_weighted_mean(const std::vector<LayerRecord>& layers, double LayerRecord::* metric) {
  double sum = 0;
  double total_size = 0;
  for (const LayerRecord& layer : layers) {
    const double size = static_cast<double>(layer.row_count) * static_cast<double>(layer.column_count);
    sum += size * layer.*metric;
    total_size += size;
  }
  return total_size > 0 ? sum / total_size : 0;
}

using Json = nlohmann::json;

void for_each_layer_field(auto& layer, const auto& visit) {
  visit("name", layer.name);
  visit("projection", layer.projection);
  visit("block", layer.block_index);
  visit("rows", layer.row_count);
  visit("columns", layer.column_count);
  visit("sparsity", layer.sparsity);
  visit("bits_per_weight", layer.bits_per_weight);
  visit("error", layer.error);
  visit("relative_error", layer.relative_error);
  visit("damping", layer.damping);
}

void for_each_expert_field(auto& layer, const auto& visit) {
  visit("expert", layer.expert_index);
  visit("expert_tokens", layer.expert_usage.token_count);
  visit("expert_saliency", layer.expert_usage.saliency);
  visit("removed", layer.is_removed);
}

void for_each_speed_field(auto& speed, const auto& visit) {
  visit("device", speed.device);
  visit("tokens", speed.token_count);
  visit("dense_seconds", speed.dense_seconds);
  visit("sparse_seconds", speed.sparse_seconds);
}

void for_each_ablation_field(auto& ablation, const auto& visit) {
  visit("block", ablation.block_index);
  visit("projection", ablation.projection);
  visit("kl", ablation.kl);
  visit("kl_recovered", ablation.kl_recovered);
}

}  // namespace

bool RunRecord::has_experts() const {
  return std::ranges::any_of(plan.layers, [](const PlannedLayer& layer) { return layer.expert_index != kNoExpert; });
}

double RunRecord::get_mean_sparsity() const {
  return compute_weighted_mean(layers, &LayerRecord::sparsity);
}

double RunRecord::get_mean_bits_per_weight() const {
  return compute_weighted_mean(layers, &LayerRecord::bits_per_weight);
}

std::string format_speed(const SpeedMeasurement& speed) {
  return fmt::format("{:.2f}x as fast as dense on {} ({:.1f} ms against {:.1f} ms for {} tokens)",
                     speed.dense_seconds / speed.sparse_seconds, speed.device, 1e3 * speed.sparse_seconds,
                     1e3 * speed.dense_seconds, speed.token_count);
}

std::string get_run_title(const RunRecord& run) {
  return run.name.empty() ? format_recipe(run.recipe) : run.name;
}

std::string to_string(RunState state) {
  return std::string(kStateNames.at(static_cast<std::size_t>(state)));
}

RunState parse_run_state(std::string_view name) {
  const auto* found = std::ranges::find(kStateNames, name);
  if (found == kStateNames.end()) throw InputError("\"{}\" is not a run state; expected partial, done or failed", name);
  return static_cast<RunState>(found - kStateNames.begin());
}

void to_json(Json& json, const LayerRecord& layer) {
  for_each_layer_field(layer, make_row_writer(json));
  for_each_expert_field(layer, make_row_writer(json));
}

void to_json(Json& json, const SpeedMeasurement& speed) {
  for_each_speed_field(speed, make_row_writer(json));
}

void to_json(Json& json, const Ablation& ablation) {
  for_each_ablation_field(ablation, make_row_writer(json));
}

void from_json(const Json& json, Ablation& ablation) {
  for_each_ablation_field(ablation, make_row_reader(json));
}

void from_json(const Json& json, SpeedMeasurement& speed) {
  for_each_speed_field(speed, make_row_reader(json));
}

void from_json(const Json& json, LayerRecord& layer) {
  for_each_layer_field(layer, make_row_reader(json));
  // The block files of format version 1 have no such columns, even in a run that a later version resumed.
  if (json.contains("expert")) for_each_expert_field(layer, make_row_reader(json));
}

}  // namespace espalier
