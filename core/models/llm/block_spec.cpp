#include "core/models/llm/block_spec.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

namespace espalier {
namespace {

struct OperationParameterLister {
  ModuleParameters& parameters;

  void operator()(const AttentionSpec& spec) const {
    parameters.norms.append_range(std::vector{spec.query_norm, spec.key_norm});
    parameters.tensors.push_back(spec.sinks);
  }
  void operator()(const MlpSpec& spec) const { parameters.tensors.push_back(spec.output_gate); }
  void operator()(const MoeSpec& spec) const {
    parameters.tensors.append_range(
        std::vector{spec.router, spec.router_bias, spec.router_input_scale, spec.expert_scales});
  }
  void operator()(const DeltaNetSpec& spec) const {
    parameters.tensors.append_range(std::vector{spec.convolution, spec.write_strength_projection,
                                                spec.time_step_projection, spec.time_step_bias, spec.log_decay_rates,
                                                spec.output_norm});
  }
  void operator()(const ShortConvolutionSpec& spec) const {
    parameters.tensors.append_range(std::vector{spec.convolution, spec.bias});
  }
  void operator()(const PerLayerInputSpec& /*spec*/) const {}
};

}  // namespace

std::string GroupLayer::get_module_name() const {
  return expert_index ? fmt::format(fmt::runtime(projection->module_name), *expert_index) : projection->module_name;
}

std::int64_t LinearGroupSpec::get_out_features() const {
  return std::ranges::fold_left(projections | std::views::transform(&Projection::out_features), std::int64_t{0},
                                std::plus());
}

std::int64_t LinearGroupSpec::get_weight_count() const {
  return std::max(1, expert_count) * get_out_features() * in_features;
}

std::vector<GroupLayer> LinearGroupSpec::list_layers() const {
  std::vector<GroupLayer> layers;
  std::int64_t first_row = 0;
  for (int expert_index = 0; expert_index < std::max(1, expert_count); ++expert_index) {
    for (const Projection& projection : projections) {
      layers.push_back({&projection, expert_count > 0 ? std::optional(expert_index) : std::nullopt, first_row});
      first_row += projection.out_features;
    }
  }
  return layers;
}

NormSpec GatedResidualSpec::get_norm() const {
  return {.module_name = module_name + ".hc_norm", .feature_count = stream_count * hidden_size};
}

ParameterSpec GatedResidualSpec::get_down_projection() const {
  return {module_name + ".input_mix_weight_down.weight", {rank, stream_count * hidden_size}};
}

ParameterSpec GatedResidualSpec::get_up_projection() const {
  return {module_name + ".input_mix_weight_up.weight", {stream_count * hidden_size, rank}};
}

ParameterSpec GatedResidualSpec::get_write_projection() const {
  if (!has_write_gates) return {};
  return {module_name + ".block_inject_weight.weight", {stream_count, stream_count * hidden_size}};
}

void ModuleParameters::add_gated_residual(const GatedResidualSpec& spec) {
  norms.push_back(spec.get_norm());
  tensors.append_range(std::vector{spec.get_down_projection(), spec.get_up_projection(), spec.get_write_projection()});
}

std::int64_t BlockSpec::get_weight_count() const {
  return std::ranges::fold_left(get_groups() | std::views::transform(&LinearGroupSpec::get_weight_count),
                                std::int64_t{0}, std::plus());
}

std::int64_t BlockSpec::get_rows_per_token(std::size_t group_index) const {
  const auto* moe = std::get_if<MoeSpec>(&sublayers[group_index / 2].operation);
  return moe != nullptr ? moe->selected_count : 1;
}

std::int64_t BlockSpec::get_macs_per_token(std::size_t group_index) const {
  const LinearGroupSpec& group = get_group(group_index);
  return get_rows_per_token(group_index) * group.get_out_features() * group.in_features;
}

std::int64_t BlockSpec::get_macs_per_token() const {
  std::int64_t macs = 0;
  for (std::size_t index = 0; index < get_group_count(); ++index) macs += get_macs_per_token(index);
  return macs;
}

int BlockSpec::get_expert_count() const {
  return std::ranges::max(get_groups() | std::views::transform(&LinearGroupSpec::expert_count));
}

ModuleParameters BlockSpec::list_parameters() const {
  // The order is the order of hashing, on which the identity of stored runs depends.
  ModuleParameters parameters{.tensors = {output_scalar}};
  for (const SublayerSpec& sublayer : sublayers) {
    parameters.norms.append_range(std::vector{sublayer.norm, sublayer.output_norm, sublayer.sum_norm});
    if (sublayer.gated_residual) parameters.add_gated_residual(*sublayer.gated_residual);
  }
  for (const SublayerSpec& sublayer : sublayers) std::visit(OperationParameterLister{parameters}, sublayer.operation);
  if (const auto& ngrams = ngram_embedding) {
    parameters.norms.append_range(std::vector{ngrams->key_norm, ngrams->query_norm, ngrams->convolution_norm});
    parameters.tensors.append_range(std::vector{ngrams->table, ngrams->multipliers, ngrams->head_sizes,
                                                ngrams->head_offsets, ngrams->key_projection, ngrams->value_projection,
                                                ngrams->convolution});
  }
  return parameters;
}

std::optional<BlockSpec::ProjectionLocation> BlockSpec::find_projection(const std::string& label) const {
  for (std::size_t group_index = 0; group_index < get_group_count(); ++group_index) {
    ProjectionLocation location{group_index};
    for (const Projection& projection : get_group(group_index).projections) {
      location.row_count = projection.out_features;
      if (projection.label == label) return location;
      location.first_row += projection.out_features;
      ++location.index_in_group;
    }
  }
  return std::nullopt;
}

}  // namespace espalier
