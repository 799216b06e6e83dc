#include "core/export/sam_formats.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/backend/tensor_transfer.h"
#include "core/common/json.h"
#include "core/export/model_card.h"
#include "core/export/sam_onnx.h"
#include "core/io/compressed_layer.h"
#include "core/io/model_directory.h"
#include "core/models/sam/graph.h"
#include "core/models/sam/quantized_modules.h"
#include "core/pipeline/sam/settings.h"
#include "core/project/stored_layer.h"

namespace espalier::sam {
namespace {

/// Plans a model directory in which `tensors` replace all tensors of the source checkpoint.
DirectoryOverrides make_directory_plan(const Model& model, const StateDict& tensors, const ExportSettings& settings) {
  DirectoryOverrides plan{.copy_companion_files = model.has_config_file()};
  if (!model.has_config_file()) plan.small_files = make_transformers_config(model.get_config(), tensors);
  if (!settings.model_card.empty()) plan.small_files[kModelCardFile] = settings.model_card;
  for (const auto& [name, layout] : model.get_checkpoint().get_layouts()) plan.replacements[name] = {};
  for (const auto& [name, tensor] : tensors) {
    TensorView view = to_view(tensor);
    plan.replacements[name] = plan_tensor(name, {view.type, view.shape}, [view] { return view; });
  }
  return plan;
}

DirectoryOverrides make_packed_directory_plan(const Model& model, StateDict tensors, const CompressedLayers& layers,
                                              const ExportSettings& settings) {
  for (const auto& [module, layer] : layers) {
    for (const char* name : {"weight", stored::kCodes, stored::kScales, stored::kZeros})
      tensors.erase(module + "." + name);
  }
  DirectoryOverrides plan = make_directory_plan(model, tensors, settings);
  plan.file_stem = kPackedStem;
  for (const auto& [module, layer] : layers) plan.replacements[module + ".weight"] = plan_packed_layer(layer);
  return plan;
}

std::string serialize_encoder(const ModelConfig& config, const StateDict& tensors, const CompressedLayers& layers) {
  OnnxGraph onnx_graph("Segment Anything's encoder");
  OnnxOps ops(onnx_graph, config, tensors, layers);
  const auto embedding = Graph(config, ops)
                             .encode_image(onnx_graph.add_input(
                                 "pixels", DataType::f32, {1, 3, config.get_image_size(), config.get_image_size()}));
  onnx_graph.add_output("embedding", ops.permute(embedding, {1, 0}),
                        {1, config.embedding_dim, config.grid_size, config.grid_size});
  return onnx_graph.serialize();
}

std::string serialize_decoder(const ModelConfig& config, const StateDict& tensors, const CompressedLayers& layers) {
  OnnxGraph onnx_graph("Segment Anything's prompt encoder and mask decoder");
  OnnxOps ops(onnx_graph, config, tensors, layers);
  const auto embedding =
      onnx_graph.add_input("embedding", DataType::f32, {1, config.embedding_dim, config.grid_size, config.grid_size});
  const auto points = onnx_graph.add_input("points", DataType::f32, {OnnxGraph::kDynamicDim, 2});
  const auto labels = onnx_graph.add_input("labels", DataType::i64, {OnnxGraph::kDynamicDim});
  const auto masks =
      Graph(config, ops)
          .decode_masks(ops.permute(ops.reshape(embedding, {config.embedding_dim, -1}), {1, 0}), points, labels);
  onnx_graph.add_output("logits", masks.logits, {ModelConfig::kMaskCount, 4 * config.grid_size, 4 * config.grid_size});
  onnx_graph.add_output("scores", masks.iou_scores, {ModelConfig::kMaskCount});
  return onnx_graph.serialize();
}

}  // namespace

StateDict make_weights_only_tensors(const ModelConfig& config, const StateDict& tensors) {
  StateDict result = tensors;
  for (const Sublayer& sublayer : config.get_sublayers()) {
    const bool is_attention = sublayer.kind == SublayerKind::attention;
    const std::optional<AttentionTransform> transform =
        is_attention ? AttentionParams::load(tensors, sublayer, at::kCPU).transform : std::nullopt;
    for (std::size_t index = 0; index < sublayer.layers.size(); ++index) {
      const Layer& layer = sublayer.layers[index];
      const LayerParams params = LayerParams::load(tensors, layer.module, at::kCPU);
      Affine affine = params.input_transform.unfold({}, params.affine);
      // The quantized weights were solved for inputs without the positional encoding, which nn.Linear cannot separate.
      if (params.positional_encoding_weight.defined()) {
        affine = {params.positional_encoding_weight,
                  params.affine.bias - params.positional_encoding_weight.mv(params.input_transform.mean)};
      }
      if (transform && index + 1 < sublayer.layers.size())
        affine = transform->get_layer_transform(sublayer, index).compute_inverse().fold(affine);

      const std::string prefix = layer.module + ".";
      std::erase_if(result, [&](const auto& entry) { return entry.first.starts_with(prefix); });
      const bool is_convolution = sublayer.kind == SublayerKind::neck;
      put_tensor(result, prefix + "weight",
                 is_convolution ? to_convolution(affine.weight, index == 0 ? 1 : 3) : affine.weight);
      if (!is_convolution) put_tensor(result, prefix + "bias", affine.bias);
    }
  }
  for (auto& [name, tensor] : result) tensor = tensor.to(at::kFloat);
  return result;
}

SmallFiles make_transformers_config(const ModelConfig& config, const StateDict& tensors) {
  const Sublayer& attention = config.encoder[0];
  const std::int64_t embedding_dim = config.embedding_dim;
  const std::int64_t image_size = config.get_image_size();
  std::vector<int> global_blocks;
  std::int64_t window_size = config.grid_size;
  for (const Sublayer& sublayer : config.encoder) {
    if (sublayer.window_size == config.grid_size) global_blocks.push_back(sublayer.block);
    if (sublayer.window_size != config.grid_size && sublayer.window_size > 0) window_size = sublayer.window_size;
  }
  const auto mask_channels = tensors.find("prompt_encoder.mask_embed.conv2.bias");

  const nlohmann::json config_json{
      {"model_type", "sam"},
      {"architectures", {"SamModel"}},
      {"vision_config",
       {{"hidden_size", attention.layers.back().rows},
        {"mlp_dim", config.encoder[1].layers[0].rows},
        {"output_channels", embedding_dim},
        {"num_pos_feats", embedding_dim / 2},
        {"num_hidden_layers", config.encoder.back().block},
        {"num_attention_heads", attention.num_heads},
        {"image_size", image_size},
        {"patch_size", config.patch_size},
        {"window_size", window_size},
        {"global_attn_indexes", global_blocks},
        {"layer_norm_eps", config.encoder_epsilon}}},
      {"prompt_encoder_config",
       {{"hidden_size", embedding_dim},
        {"image_size", image_size},
        {"patch_size", config.patch_size},
        {"mask_input_channels", mask_channels == tensors.end() ? 16 : mask_channels->second.numel()}}},
      {"mask_decoder_config",
       {{"hidden_size", embedding_dim},
        {"mlp_dim", config.decoder[2].layers[0].rows},
        {"num_hidden_layers", config.decoder.back().block - config.decoder.front().block},
        {"num_attention_heads", config.decoder.front().num_heads},
        {"iou_head_hidden_dim", tensors.at(fmt::format("{}.proj_in.bias", names::kIouHead)).numel()},
        {"layer_norm_eps", config.decoder_epsilon}}}};
  return {{"config.json", to_json_text(config_json, 2)}, {kPreprocessorFile, make_preprocessor_config(config)}};
}

std::string make_preprocessor_config(const ModelConfig& config) {
  constexpr double kMaxByte = 255;
  const PreprocessorConfig& preprocessor = config.preprocessor;
  nlohmann::json config_json{{"image_processor_type", "SamImageProcessor"},
                             {"processor_class", "SamProcessor"},
                             {"resample", preprocessor.is_bicubic ? 3 : 2},
                             {"size", {{"longest_edge", preprocessor.longest_edge}}},
                             {"pad_size", {{"height", config.get_image_size()}, {"width", config.get_image_size()}}}};
  for (const float mean : preprocessor.mean) config_json["image_mean"].push_back(mean / kMaxByte);
  for (const float stddev : preprocessor.stddev) config_json["image_std"].push_back(stddev / kMaxByte);
  return to_json_text(config_json, 2);
}

CompressedLayers get_compressed_layers(const StateDict& tensors, const CompressionPlan& plan) {
  CompressedLayers layers;
  for (const PlannedLayer& layer : plan.layers) {
    if (layer.config.is_skipped()) continue;
    NamedTensors layer_tensors;
    for (const char* name : {stored::kCodes, stored::kScales, stored::kZeros}) {
      layer_tensors[name] = to_view(tensors.at(layer.module + "." + name));
    }
    layers[layer.module] = {.module = layer.module,
                            .weight = {DataType::f32, {layer.rows, layer.columns}},
                            .quant_scheme = layer.config.quant_scheme,
                            .load = [layer_tensors] { return layer_tensors; }};
  }
  return layers;
}

ExportPlan plan_export(const Model& model, const StateDict& tensors, const CompressedLayers& layers,
                       const ExportSettings& settings) {
  const ModelConfig& config = model.get_config();
  if (settings.format == ExportFormat::dense)
    return plan_directory_export(model.get_checkpoint(),
                                 make_directory_plan(model, make_weights_only_tensors(config, tensors), settings));
  if (settings.format == ExportFormat::packed)
    return plan_directory_export(model.get_checkpoint(), make_packed_directory_plan(model, tensors, layers, settings));
  if (settings.format != ExportFormat::onnx)
    throw InputError("this format supports only language models; for Segment Anything use dense, packed or onnx");
  ExportPlan plan;
  plan.small_files[kPreprocessorFile] = make_preprocessor_config(config);
  plan.small_files["encoder.onnx"] = serialize_encoder(config, tensors, layers);
  plan.small_files["decoder.onnx"] = serialize_decoder(config, tensors, layers);
  if (!settings.model_card.empty()) plan.small_files[kModelCardFile] = settings.model_card;
  return plan;
}

ExportSizes compute_export_sizes(const Model& model, const StateDict& tensors, const RunRecord& run) {
  const CompressedLayers layers = get_compressed_layers(tensors, run.plan);
  const auto compute_bytes = [&](ExportFormat format) {
    const ExportSettings settings{.format = format, .model_card = make_placeholder_card(run, format)};
    return static_cast<std::int64_t>(plan_export(model, tensors, layers, settings).get_byte_count());
  };
  const std::int64_t packed_bytes = compute_bytes(ExportFormat::packed);
  return {packed_bytes, run.recipe.runtime == Runtime::onnx ? compute_bytes(ExportFormat::onnx) : packed_bytes};
}

}  // namespace espalier::sam
