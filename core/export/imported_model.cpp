#include "core/export/imported_model.h"

#include <ATen/ATen.h>

#include "core/backend/tensor_transfer.h"
#include "core/pipeline/llm/layer_codec.h"
#include "core/solvers/pruning_masks.h"

namespace espalier {

CompressionPlan ImportedModel::make_plan(const Model& reference) const {
  const auto make_config = [&](const std::string& key) {
    const auto found = layers.find(key);
    if (found == layers.end()) return LayerConfig{};
    const ImportedLayer& layer = found->second;
    if (!layer.quant_scheme) return LayerConfig{.sparsity = Sparsity{}};
    return LayerConfig{
        .quant_scheme = layer.quant_scheme,
        .activation_bits = layer.quantizes_input ? std::optional(layer.quant_scheme->bits) : std::nullopt};
  };
  CompressionPlan plan{list_layers(reference), make_config(kEmbeddingLabel), make_config(kLmHeadLabel),
                       /*is_final=*/true};
  for (PlannedLayer& layer : plan.layers) layer.config = make_config(layer.module);
  validate_input_formats(plan, reference.get_config());
  return plan;
}

LayerSolution ImportedModel::load_solution(const PlannedLayer& layer, at::ScalarType model_dtype,
                                           at::Device device) const {
  if (layer.config.is_skipped()) return {};
  const NamedTensors tensors = layers.at(layer.module).load();
  if (!layer.config.quant_scheme) {
    const at::Tensor values = copy_to_device(to_tensor(tensors.at(stored::kValues)), device).to(at::kFloat);
    return {.weights = round_to_dtype(model_dtype, values), .keep_mask = make_nonzero_mask(values)};
  }
  LayerSolution solution = decode_codes(tensors, layer.config.quant_scheme->get_format(), model_dtype, device);
  solution.keep_mask = at::ones_like(solution.codes);
  return solution;
}

ImportedModel read_imported_model(const Model& reference, const std::filesystem::path& path) try {
  if (!std::filesystem::exists(path)) throw InputError("it does not exist");
  ImportedModel model = std::filesystem::is_directory(path) ? read_compressed_tensors_import(reference, path)
                                                            : read_gguf_import(reference, path);
  if (model.layers.empty()) throw InputError("its weights equal those of the reference model");
  model.make_plan(reference);
  return model;
} catch (const InputError& error) {
  throw InputError("{} cannot be imported: {}", path.string(), error.what());
}

bool has_same_values(const TensorView& actual, const TensorView& expected) {
  constexpr double kRelativeTolerance = 0x1p-7;
  constexpr double kAbsoluteTolerance = 0x1p-23;
  constexpr std::int64_t kChunkSize = std::int64_t{1} << 22;
  const at::Tensor actual_values = to_tensor(actual).flatten();
  const at::Tensor expected_values = to_tensor(expected).flatten();
  return actual_values.numel() == expected_values.numel() &&
         std::ranges::equal(actual_values.split(kChunkSize), expected_values.split(kChunkSize),
                            [](const at::Tensor& a, const at::Tensor& b) {
                              return at::allclose(a.to(at::kFloat), b.to(at::kFloat), kRelativeTolerance,
                                                  kAbsoluteTolerance);
                            });
}

void require_same_values(const std::string& name, const TensorView& actual, const TensorView& expected) {
  if (has_same_values(actual, expected)) return;
  throw InputError(
      "its tensor {} differs from the reference model's. It is another model, or its tool also rescaled "
      "unquantized tensors, as AWQ and SmoothQuant do",
      name);
}

}  // namespace espalier
