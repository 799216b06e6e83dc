#include "core/export/expert_layout.h"

#include <algorithm>

#include "core/formats/packing.h"

namespace espalier {
namespace {

PlannedTensors plan_stacked_experts(const Model& model, const std::string& name, const LinearGroupSpec& group,
                                    std::vector<ExportedLayer> layers) {
  const StackedExpertsSpec& stacked = group.stacked_experts;
  const std::int64_t projection_count = std::ssize(group.projections);
  const TensorLayout expert_layout{model.get_dtype(), {group.get_out_features(), group.in_features}};
  TensorLayout layout = expert_layout;
  if (stacked.is_transposed) std::ranges::reverse(layout.shape);
  layout.shape.insert(layout.shape.begin(), std::ssize(layers) / projection_count);

  // All projections of a group of experts have the same shape.
  const auto make_expert = [&model, &stacked, expert_layout](std::span<const ExportedLayer> projections) {
    const TensorView matrix = make_tensor(expert_layout, [&](std::span<std::byte> rows) {
      const std::size_t row_bytes = rows.size() / expert_layout.shape[0];
      for (std::size_t index = 0; index < projections.size(); ++index) {
        const TensorView weight = load_exported_weight(model, projections[index]);
        for (std::int64_t row = 0; row < weight.shape[0]; ++row) {
          const std::size_t target_row =
              stacked.is_interleaved ? row * projections.size() + index : index * weight.shape[0] + row;
          std::ranges::copy(weight.bytes.subspan(row * row_bytes, row_bytes), &rows[target_row * row_bytes]);
        }
      }
    });
    return stacked.is_transposed ? transpose_matrix(matrix) : matrix;
  };
  return plan_tensor(name, layout, [=, layers = std::move(layers)] {
    return make_tensor(layout, [&](std::span<std::byte> experts) {
      auto output = experts.begin();
      for (const auto projections : layers | std::views::chunk(projection_count)) {
        const TensorView expert = make_expert(projections);
        output = std::ranges::copy(expert.bytes, output).out;
      }
    });
  });
}

void plan_expert_group(const Model& model, const CompressedLayers& layers, int block, const LinearGroupSpec& group,
                       ExpertStorage storage, DirectoryOverrides& plan) {
  const std::string stacked_name = model.get_module_name(block, group.stacked_experts.name);
  plan.replacements[stacked_name] = {};
  for (const GroupLayer& layer : group.list_layers())
    plan.replacements[model.get_module_name(block, layer.get_module_name()) + ".weight"] = {};

  std::vector<ExportedLayer> exported = list_exported_layers(model, layers, block, group);
  const bool prefers_stacked = model.get_checkpoint().get_layouts().contains(stacked_name) &&
                               (storage != ExpertStorage::quantized || !exported.front().is_quantized());
  if (storage != ExpertStorage::packed && (group.stacked_experts.is_required || prefers_stacked)) {
    plan.replacements[stacked_name] = plan_stacked_experts(model, stacked_name, group, std::move(exported));
    return;
  }
  for (const ExportedLayer& layer : exported) {
    const std::string name = model.get_module_name(block, layer.relative_name) + ".weight";
    plan.replacements[name] = storage == ExpertStorage::packed && layer.compressed
                                  ? plan_packed_layer(*layer.compressed)
                                  : plan_tensor(name, model.get_tensor_layout(layer.source_module + ".weight"),
                                                [&model, layer] { return load_exported_weight(model, layer); });
  }
}

}  // namespace

std::vector<int> list_kept_experts(const Model& model, const CompressedLayers& layers, int block) {
  std::vector<int> kept_experts;
  for (const LinearGroupSpec& group : model.get_config().blocks[block].get_groups()) {
    for (int index = 0; index < group.expert_count; ++index) {
      const auto found =
          layers.find(model.get_module_name(block, GroupLayer{group.projections.data(), index}.get_module_name()));
      if (found == layers.end() || !found->second.is_removed) kept_experts.push_back(index);
    }
    if (group.expert_count > 0) break;
  }
  return kept_experts;
}

std::vector<ExportedLayer> list_exported_layers(const Model& model, const CompressedLayers& layers, int block,
                                                const LinearGroupSpec& group) {
  std::vector<ExportedLayer> exported;
  for (GroupLayer layer : group.list_layers()) {
    const std::string source_module = model.get_module_name(block, layer.get_module_name());
    const auto found = layers.find(source_module);
    if (found != layers.end() && found->second.is_removed) continue;
    if (layer.expert_index) layer.expert_index = static_cast<int>(exported.size() / group.projections.size());
    ExportedLayer& entry = exported.emplace_back(layer.projection, source_module, layer.get_module_name());
    if (found != layers.end())
      entry.compressed.emplace(found->second).module = model.get_module_name(block, entry.relative_name);
  }
  return exported;
}

TensorView load_exported_weight(const Model& model, const ExportedLayer& layer) {
  return layer.compressed ? decode_weight(*layer.compressed) : model.get_tensor(layer.source_module + ".weight");
}

TensorView select_rows(const TensorView& tensor, const std::vector<int>& indices) {
  TensorLayout layout = get_layout(tensor);
  layout.shape.at(0) = std::ssize(indices);
  return make_tensor(layout, [&](std::span<std::byte> rows) {
    auto output = rows.begin();
    for (const int index : indices) {
      const TensorView row = select_slice(tensor, index);
      output = std::ranges::copy(row.bytes, output).out;
    }
  });
}

void plan_experts(const Model& model, const CompressedLayers& layers, ExpertStorage storage, DirectoryOverrides& plan) {
  const ModelConfig& config = model.get_config();
  for (int block = 0; block < config.get_block_count(); ++block) {
    std::vector<std::string> per_expert_names;
    for (const LinearGroupSpec& group : config.blocks[block].get_groups()) {
      if (group.expert_count > 0) plan_expert_group(model, layers, block, group, storage, plan);
      if (!group.stacked_experts.bias_name.empty()) per_expert_names.push_back(group.stacked_experts.bias_name);
    }
    for (const ParameterSpec& parameter : config.list_block_parameters(block)) {
      if (parameter.is_per_expert) per_expert_names.push_back(parameter.name);
    }
    const std::vector<int> kept_experts = list_kept_experts(model, layers, block);
    for (const std::string& relative_name : per_expert_names) {
      const std::string name = model.get_module_name(block, relative_name);
      TensorLayout layout = model.get_tensor_layout(name);
      layout.shape[0] = std::ssize(kept_experts);
      plan.replacements[name] = plan_tensor(
          name, layout, [&model, name, kept_experts] { return select_rows(model.get_tensor(name), kept_experts); });
    }
  }
}

}  // namespace espalier
