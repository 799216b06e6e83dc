#include "core/export/gguf_tensors.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "core/export/expert_layout.h"
#include "core/formats/float_types.h"
#include "core/formats/packing.h"

namespace espalier {
namespace {

/// Concatenates the bytes of `load_part` of each of `parts`.
TensorView concatenate_parts(const TensorLayout& layout, const auto& parts, const auto& load_part) {
  const auto reshape = [&](TensorView tensor) {
    tensor.shape = layout.shape;
    return tensor;
  };
  if (parts.size() == 1) return reshape(load_part(parts.front()));
  return make_tensor(layout, [&](std::span<std::byte> result) {
    auto output = result.begin();
    for (const auto& part : parts) {
      const TensorView tensor = load_part(part);
      output = std::ranges::copy(tensor.bytes, output).out;
    }
  });
}

TensorView convert_parameter(const TensorView& tensor, ParameterSpec::GgufConversion conversion) {
  using enum ParameterSpec::GgufConversion;
  if (conversion == copy) return tensor;
  const TensorView floats = convert_dtype(tensor, DataType::f32);
  return make_tensor<float>(get_layout(floats), [&](std::span<float> values) {
    std::ranges::transform(floats.as_span<float>(), values.begin(), [&](float value) {
      if (conversion == negate_exp) return -std::exp(value);
      return conversion == add_one ? value + 1 : value;
    });
  });
}

class GgufTensorPlanner {
 public:
  GgufTensorPlanner(const Model& model, const CompressedLayers& layers, GgufTensors& tensors)
      : model_(model), config_(model.get_config()), layers_(layers), tensors_(tensors) {}

  void add_all_tensors() {
    add_embedding("token_embd", model_.get_embedding_name());
    if (const std::string& name = config_.module_names.position_embedding; !name.empty()) {
      const std::vector<std::int64_t> shape{config_.context_length, config_.hidden_size};
      add_parameter({name + ".weight", shape, "position_embd.weight"}, model_.get_prefix(), "", {});
    }
    for (int block = 0; block < config_.get_block_count(); ++block) add_block(block);
    for (const ParameterSpec& parameter : config_.list_global_parameters())
      add_parameter(parameter, model_.get_prefix(), "", {});
    if (!model_.has_tied_lm_head() || config_.gguf.requires_lm_head) add_embedding("output", model_.get_lm_head_name());
  }

 private:
  void add_embedding(const std::string& name, const std::string& module) {
    const Projection projection;
    ExportedLayer layer{.source_module = module};
    if (const auto found = layers_.find(module); found != layers_.end()) layer.compressed = found->second;
    add_matrices(name, model_.get_tensor_layout(module + ".weight").shape, projection, {layer},
                 /*is_transposed=*/false);
  }

  void add_block(int block) {
    const std::string gguf_prefix = fmt::format("blk.{}.", block);
    const std::vector<int> kept_experts = list_kept_experts(model_, layers_, block);
    for (const ParameterSpec& parameter : config_.list_block_parameters(block))
      add_parameter(parameter, model_.get_block_prefix(block), gguf_prefix, kept_experts);

    for (const LinearGroupSpec& group : config_.blocks[block].get_groups()) {
      const std::vector<ExportedLayer> exported = list_exported_layers(model_, layers_, block, group);
      for (const Projection& projection : group.projections) {
        std::vector<ExportedLayer> parts = exported;
        std::erase_if(parts, [&](const ExportedLayer& layer) { return layer.projection != &projection; });
        std::vector<std::int64_t> shape{projection.out_features};
        if (group.expert_count > 0) shape.insert(shape.begin(), std::ssize(parts));
        if (projection.has_bias) add_biases({gguf_prefix + projection.gguf_name + ".bias", shape}, projection, parts);
        shape.push_back(group.in_features);
        add_matrices(gguf_prefix + projection.gguf_name, shape, projection, parts,
                     config_.family.has_transposed_weights);
      }
    }
  }

  /// `parts` has one layer, or one per expert.
  void add_matrices(const std::string& name, const std::vector<std::int64_t>& shape, const Projection& projection,
                    const std::vector<ExportedLayer>& parts, bool is_transposed) {
    const auto select_format = [](const ExportedLayer& layer) {
      return layer.is_quantized() ? &gguf::select_format(*layer.compressed) : nullptr;
    };
    const gguf::TensorInfo info{name + ".weight", shape,
                                model_.get_tensor_layout(parts.front().source_module + ".weight").type,
                                select_format(parts.front())};
    for (const ExportedLayer& layer : parts) {
      if (select_format(layer) == info.format) continue;
      throw InputError("GGUF has one type for all experts of a projection, but {} and {} have different bits",
                       parts.front().source_module, layer.source_module);
    }
    if (const auto part_count = std::ssize(projection.gguf_column_order);
        info.format != nullptr && part_count > 0 && shape.back() / part_count % info.format->block_size != 0) {
      throw InputError("llama.cpp reorders the heads in the columns of {}, so each needs a multiple of {} columns",
                       parts.front().source_module, info.format->block_size);
    }
    const auto load_part = [&model = model_, projection, is_transposed](const ExportedLayer& layer) {
      TensorView matrix =
          layer.is_quantized() ? gguf::pack_blocks(*layer.compressed) : load_exported_weight(model, layer);
      if (is_transposed && !layer.is_quantized()) matrix = transpose_matrix(matrix);
      return permute_segments(permute_segments(matrix, projection.gguf_row_order), projection.gguf_column_order,
                              matrix.shape[0]);
    };
    tensors_.add_tensor(info, [=] { return concatenate_parts(info.get_layout(), parts, load_part); });
    tensors_.matrices[info.name] = {{std::from_range, parts | std::views::transform(&ExportedLayer::source_module)},
                                    projection.gguf_row_order,
                                    projection.gguf_column_order};
  }

  void add_biases(const gguf::TensorInfo& info, const Projection& projection, const std::vector<ExportedLayer>& parts) {
    const auto load_part = [&model = model_, order = projection.gguf_row_order](const ExportedLayer& layer) {
      return permute_segments(convert_dtype(model.get_tensor(layer.source_module + ".bias"), DataType::f32), order);
    };
    tensors_.add_tensor(info, [=] { return concatenate_parts(info.get_layout(), parts, load_part); });
  }

  void add_parameter(const ParameterSpec& parameter, const std::string& prefix, const std::string& gguf_prefix,
                     const std::vector<int>& kept_experts) {
    const std::string name = prefix + parameter.name;
    gguf::TensorInfo info{gguf_prefix + parameter.gguf_name, parameter.shape};
    if (parameter.gguf_conversion == ParameterSpec::GgufConversion::copy)
      info.float_type = model_.get_tensor_layout(name).type;
    if (parameter.is_per_expert) info.shape[0] = std::ssize(kept_experts);
    // A depthwise convolution has no axis for its single input channel.
    if (info.shape.size() == 3) info.shape.erase(info.shape.begin() + 1);
    tensors_.add_tensor(info, [&model = model_, name, parameter, kept_experts, shape = info.shape] {
      TensorView tensor = model.get_tensor(name);
      if (parameter.is_per_expert) tensor = select_rows(tensor, kept_experts);
      tensor = permute_segments(convert_parameter(tensor, parameter.gguf_conversion), parameter.gguf_row_order);
      tensor.shape = shape;
      return tensor;
    });
  }

  const Model& model_;
  const ModelConfig& config_;
  const CompressedLayers& layers_;
  GgufTensors& tensors_;
};

}  // namespace

TensorView permute_segments(const TensorView& tensor, const Permutation& order, std::int64_t segment_count) {
  if (order.empty()) return tensor;
  return make_tensor(get_layout(tensor), [&](std::span<std::byte> result) {
    const std::size_t segment_bytes = result.size() / segment_count;
    const std::size_t part_bytes = segment_bytes / order.size();
    auto output = result.begin();
    for (std::size_t start = 0; start < result.size(); start += segment_bytes) {
      for (const std::int64_t part : order)
        output = std::ranges::copy(tensor.bytes.subspan(start + part * part_bytes, part_bytes), output).out;
    }
  });
}

void GgufTensors::add_tensor(const gguf::TensorInfo& info, std::function<TensorView()> produce) {
  infos.push_back(info);
  data.push_back(plan_tensor(info.name, info.get_layout(), std::move(produce)));
}

void plan_gguf_tensors(const Model& model, const CompressedLayers& layers, GgufTensors& tensors) {
  GgufTensorPlanner(model, layers, tensors).add_all_tensors();
}

}  // namespace espalier
