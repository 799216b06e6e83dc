#include "core/pipeline/sam/run_storage.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <set>

#include "core/backend/tensor_transfer.h"
#include "core/pipeline/sam/settings.h"
#include "core/project/stored_layer.h"
#include "core/solvers/methods.h"
#include "core/solvers/obs.h"

namespace espalier::sam {
namespace {

constexpr std::int64_t kMaxFp32Elements = 4096;

EncodedLayer encode_solved_layer(const Backend& backend, int block, const SolvedLayer& solved, bool symmetric) {
  const Layer& layer = solved.layer;
  PlannedLayer planned{
      .module = layer.module, .label = layer.label, .block = block, .rows = layer.rows, .columns = layer.columns};
  const at::Tensor& weights = solved.params.affine.weight;
  LayerSolution solution{.weights = weights};
  at::Tensor output_second_moment;
  if (solved.quant_params) {
    planned.config.quant_scheme = {solved.quant_params->bits, QuantScheme::kPerRow, symmetric};
    solution = {
        .weights = weights,
        .keep_mask = at::ones_like(weights),
        .quant_params = solved.quant_params,
        .codes = solved.codes,
        .error_map = compute_obs_errors(backend, solved.original_weights - weights, solved.cholesky_factor).square_(),
        .damping = solved.cholesky_factor.damping,
        .inverse_diagonal = compute_inverse_diagonal(backend, solved.cholesky_factor)};
    output_second_moment =
        compute_output_second_moment(backend, {.weights = solved.original_weights, .hessian = solved.hessian});
  }
  EncodedLayer encoded = encode_layer(planned, solution, solved.hessian.diagonal(), output_second_moment);
  if (solved.quant_params)
    encoded.tensors[stored::kOriginal] = round_to_dtype(at::kHalf, solved.original_weights).contiguous();
  return encoded;
}

/// The ONNX writer deduplicates equal constants, so placeholders must be distinct, like a real run's tensors.
at::Tensor make_distinct(const at::Tensor& tensor, at::Generator& generator) {
  constexpr std::int64_t kRandomElementCount = 64;
  tensor.view(-1).slice(0, 0, kRandomElementCount).random_(1, 4, generator);
  return tensor;
}

ActivationQuantizer make_placeholder_quantizer(int bits, at::Generator& generator) {
  return {.bits = bits, .scale = at::scalar_tensor(0, at::kFloat).uniform_(1, 2, generator)};
}

void add_placeholder_layer(const Recipe& recipe, const Sublayer& sublayer, std::size_t index, at::Generator& generator,
                           StateDict& tensors) {
  const Layer& layer = sublayer.layers[index];
  const LayerBits bits = get_bit_widths(recipe, layer);
  const bool is_quantized = bits.weights != LayerRule::kUnquantizedBits;
  LayerParams params;
  params.quantizer = make_placeholder_quantizer(bits.input, generator);
  params.affine.weight = make_distinct(at::empty({layer.rows, layer.columns}), generator);
  params.affine.bias = make_distinct(at::zeros(layer.rows), generator);
  if (recipe.method == Method::refined && (is_quantized || bits.input != LayerRule::kUnquantizedBits)) {
    params.input_transform = {make_distinct(at::zeros(layer.columns), generator),
                              make_distinct(at::ones(layer.columns), generator),
                              is_tuned_for_onnxruntime(recipe, sublayer) ? 1 : get_hadamard_block_size(layer.columns)};
  }
  if (has_positional_encoding_input(sublayer, index) && bypasses_positional_encoding(recipe, layer))
    params.positional_encoding_weight = params.affine.weight;
  params.store(tensors, layer.module);
  if (!is_quantized) return;
  const int zero_point = 1 << (bits.weights - 1);
  tensors[layer.module + "." + stored::kCodes] =
      make_distinct(at::full({layer.rows, layer.columns}, zero_point, at::kByte), generator);
  tensors[layer.module + "." + stored::kScales] = make_distinct(at::ones({layer.rows, 1}, at::kHalf), generator);
  const at::Tensor zero_points = at::full({layer.rows, 1}, zero_point, at::kByte);
  tensors[layer.module + "." + stored::kZeros] =
      recipe.quantization->symmetric ? zero_points : make_distinct(zero_points, generator);
}

void add_placeholder_attention(const Recipe& recipe, const Sublayer& sublayer, at::Generator& generator,
                               StateDict& tensors) {
  const AttentionBits bits = get_bit_widths(recipe, sublayer);
  AttentionParams params = AttentionParams::load(tensors, sublayer, at::kCPU);
  for (std::size_t operand = 0; operand < kOperandCount; ++operand) {
    params.quantizers[operand] = make_placeholder_quantizer(bits.operands[operand], generator);
  }
  params.softmax.bits = bits.softmax;
  if (recipe.method == Method::refined) {
    const auto make_vector = [&] {
      return make_distinct(at::ones({sublayer.num_heads, sublayer.get_head_dim()}), generator);
    };
    params.transform = {at::diag_embed(make_vector()),
                        is_tuned_for_onnxruntime(recipe, sublayer) ? at::Tensor() : make_vector(), make_vector(),
                        make_vector(), make_vector()};
  }
  params.store(tensors, sublayer);
}

}  // namespace

StateDict make_placeholder_tensors(const Model& model, const Recipe& recipe) {
  StateDict tensors = load_initial_tensors(model);
  at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(0);
  for (const Sublayer& sublayer : model.get_config().get_sublayers()) {
    for (std::size_t index = 0; index < sublayer.layers.size(); ++index)
      add_placeholder_layer(recipe, sublayer, index, generator, tensors);
    if (sublayer.kind == SublayerKind::attention) add_placeholder_attention(recipe, sublayer, generator, tensors);
  }
  return tensors;
}

std::vector<EncodedLayer> encode_sublayer(const Backend& backend, const Sublayer& sublayer,
                                          const SolvedSublayer& solved, const Recipe& recipe) {
  StateDict updated_tensors;
  solved.store(updated_tensors, sublayer);
  std::vector<EncodedLayer> layers;
  for (const SolvedLayer& layer : solved.layers) {
    EncodedLayer& encoded =
        layers.emplace_back(encode_solved_layer(backend, sublayer.block, layer, recipe.quantization->symmetric));
    const std::string prefix = layer.layer.module + ".";
    if (layer.quant_params) updated_tensors.erase(prefix + "weight");
    for (const auto& [name, tensor] : updated_tensors) {
      if (name.starts_with(prefix)) encoded.tensors[name.substr(prefix.size())] = tensor;
    }
  }
  return layers;
}

StateDict load_initial_tensors(const Model& model) {
  std::set<std::string> quantizable_names;
  for (const Sublayer& sublayer : model.get_config().get_sublayers()) {
    for (const Layer& layer : sublayer.layers) quantizable_names.insert(layer.module + ".weight");
  }
  StateDict tensors = model.load_tensors();
  for (auto& [name, tensor] : tensors) {
    const bool converts_to_fp16 =
        tensor.scalar_type() == at::kFloat && tensor.numel() > kMaxFp32Elements && !quantizable_names.contains(name);
    if (converts_to_fp16) tensor = round_to_dtype(at::kHalf, tensor);
  }
  return tensors;
}

void load_finished_layers(const Project& project, const RunRecord& run, StateDict& tensors) {
  const std::set<std::string> view_only_names{stored::kErrorCodes, stored::kMaxError, stored::kInputSecondMoment,
                                              stored::kInverseDiagonal, stored::kOriginal};
  for (const LayerRecord& layer : run.layers) {
    const std::string prefix = layer.name + ".";
    for (const auto& [name, view] : project.read_layer_tensors(run.id, layer)) {
      if (!view_only_names.contains(name)) tensors[prefix + name] = to_tensor(view);
    }
    if (!tensors.contains(prefix + stored::kCodes)) continue;
    const WeightQuantParams quant_params{find_tensor(tensors, prefix + stored::kScales),
                                         find_tensor(tensors, prefix + stored::kZeros)};
    tensors[prefix + "weight"] = quant_params.dequantize(find_tensor(tensors, prefix + stored::kCodes));
  }
}

StateDict load_run_tensors(const Model& model, const Project& project, const RunRecord& run) {
  StateDict tensors = load_initial_tensors(model);
  load_finished_layers(project, run, tensors);
  return tensors;
}

}  // namespace espalier::sam
