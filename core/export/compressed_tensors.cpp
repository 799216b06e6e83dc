#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/export/llm_formats.h"
#include "core/formats/float_types.h"
#include "core/formats/packing.h"
#include "core/io/native_layer.h"
#include "core/pipeline/llm/layer_plan.h"
#include "core/project/stored_layer.h"

namespace espalier {
namespace {

using nlohmann::json;

/// compressed-tensors stores signed codes offset by 2^(bits - 1), which equals our unsigned codes.
PlannedTensors plan_integer_layer(const CompressedLayer& layer) {
  const int bits = layer.quant_scheme->bits;
  const std::string weight_name = layer.module + ".weight";
  NamedLayouts layouts{
      {weight_name + "_packed",
       {DataType::i32, {layer.get_row_count(), get_packed_word_count(layer.get_column_count(), bits)}}},
      {weight_name + "_scale", {layer.weight.type, {layer.get_row_count(), layer.get_group_count()}}},
      {weight_name + "_shape", {DataType::i64, {2}}}};
  if (!layer.quant_scheme->symmetric) {
    layouts[weight_name + "_zero_point"] = {
        DataType::i32, {get_packed_word_count(layer.get_row_count(), bits), layer.get_group_count()}};
  }
  const auto make_tensors = [=] {
    const NamedTensors stored_tensors = layer.load_validated();
    NamedTensors tensors{{weight_name + "_packed", pack_rows(stored_tensors.at(stored::kCodes), bits)},
                         {weight_name + "_scale", convert_dtype(stored_tensors.at(stored::kScales), layer.weight.type)},
                         {weight_name + "_shape", make_i64_tensor(layer.weight.shape)}};
    if (!layer.quant_scheme->symmetric) {
      tensors[weight_name + "_zero_point"] =
          transpose_matrix(pack_rows(transpose_matrix(stored_tensors.at(stored::kZeros)), bits));
    }
    return tensors;
  };
  return {layouts, make_tensors};
}

/// The weights of W8A8, and those of an embedding, are unpacked, in two's complement.
PlannedTensors plan_int8_layer(const CompressedLayer& layer) {
  const std::string weight_name = layer.module + ".weight";
  const TensorLayout layout{DataType::i8, layer.weight.shape};
  const auto make_tensors = [=] {
    const NamedTensors stored_tensors = layer.load_validated();
    const auto flip_signs = [&](std::span<std::byte> values) {
      std::ranges::transform(stored_tensors.at(stored::kCodes).bytes, values.begin(),
                             [](std::byte code) { return code ^ std::byte{0x80}; });
    };
    return NamedTensors{{weight_name, make_tensor(layout, flip_signs)},
                        {weight_name + "_scale", convert_dtype(stored_tensors.at(stored::kScales), layer.weight.type)}};
  };
  return {{{weight_name, layout},
           {weight_name + "_scale", {layer.weight.type, {layer.get_row_count(), layer.get_group_count()}}}},
          make_tensors};
}

PlannedTensors plan_float_layer(const CompressedLayer& layer) {
  const WeightFormat& format = layer.quant_scheme->get_format();
  const bool is_fp8 = format.scale_fit == ScaleFit::row_absmax;
  const std::map<std::string, std::string> names{
      {native::kCodes, layer.module + (is_fp8 ? ".weight" : ".weight_packed")},
      {native::kScales, layer.module + ".weight_scale"},
      {native::kGlobalScale, layer.module + ".weight_global_scale"}};
  NamedLayouts layouts;
  for (const auto& [suffix, layout] : native::get_layouts(format, layer.get_row_count(), layer.get_column_count()))
    layouts[names.at(suffix)] = layout;
  if (is_fp8) layouts[names.at(native::kScales)].type = layer.weight.type;
  if (format.scale_fit != ScaleFit::power_of_two)
    layouts[names.at(is_fp8 ? native::kCodes : native::kScales)].type = DataType::f8_e4m3;
  const auto make_tensors = [=, &format] {
    NamedTensors tensors;
    for (auto [suffix, tensor] : native::pack_matrix(format, layer.load_quantized())) {
      const DataType type = layouts.at(names.at(suffix)).type;
      if (type == DataType::f8_e4m3) tensor.type = type;
      tensors[names.at(suffix)] = convert_dtype(tensor, type);
    }
    return tensors;
  };
  return {layouts, make_tensors};
}

PlannedTensors plan_quantized_layer(const CompressedLayer& layer) {
  if (layer.has_levels()) return plan_float_layer(layer);
  return layer.quantizes_input ? plan_int8_layer(layer) : plan_integer_layer(layer);
}

/// A config group, without its targets.
json to_group_json(const CompressedLayer& layer) {
  const QuantScheme& scheme = layer.quant_scheme.value();
  const WeightFormat& format = scheme.get_format();
  if (format.gguf && format.has_levels())
    throw InputError("{} has the weight format {}, which is for GGUF", layer.module, format.name);
  const bool is_per_row = scheme.group_size == QuantScheme::kPerRow;
  json weights{{"num_bits", scheme.bits},
               {"type", format.has_levels() ? "float" : "int"},
               {"symmetric", scheme.symmetric},
               {"strategy", is_per_row ? "channel" : "group"},
               {"group_size", is_per_row ? json() : json(scheme.group_size.value())}};
  json group{{"format", layer.quantizes_input ? "int-quantized" : "pack-quantized"}};
  if (format.has_levels())
    group["format"] = is_per_row ? "float-quantized" : fmt::format("{}-pack-quantized", format.name);
  if (format.scale_fit == ScaleFit::e4m3)
    weights.update({{"strategy", "tensor_group"}, {"scale_dtype", "torch.float8_e4m3fn"}});
  if (format.scale_fit == ScaleFit::power_of_two) weights["scale_dtype"] = "torch.uint8";
  if (layer.quantizes_input) {
    group["input_activations"] = weights;
    group["input_activations"].update({{"strategy", "token"}, {"dynamic", true}});
  }
  group["weights"] = weights;
  return group;
}

/// Matches the modules whose names end with `name`.
std::string make_suffix_pattern(const std::string& name) {
  std::string pattern = R"(re:(.*\.)?)";
  for (const char character : name) pattern += character == '.' ? std::string(R"(\.)") : std::string(1, character);
  return pattern + '$';
}

/// Loaders give the decoder of a multimodal model different prefixes.
std::string get_target_name(const Model& model, const BlockLinear& layer) {
  const ModelConfig& config = model.get_config();
  const std::string name = layer.block_path + layer.relative_name;
  const bool has_fixed_prefix = !config.is_multimodal && model.get_prefix() != "model.language_model.";
  return has_fixed_prefix ? config.module_names.prefixes[0] + name : make_suffix_pattern(name);
}

/// The linear layers that are never compressed.
json list_uncompressed_modules(const Model& model, bool includes_lm_head) {
  const ModelConfig& config = model.get_config();
  json modules =
      config.is_multimodal ? json::array({make_suffix_pattern("lm_head")}) : json(config.module_names.lm_heads);
  if (!includes_lm_head) modules.clear();
  for (const std::string& projection : {config.module_names.project_in, config.module_names.project_out}) {
    if (!projection.empty()) modules.push_back(config.module_names.prefixes[0] + projection);
  }
  std::vector<ParameterSpec> parameters = config.list_global_parameters();
  std::set<std::string> patterns;
  for (int block = 0; block < config.get_block_count(); ++block)
    parameters.append_range(config.list_block_parameters(block));
  for (const ParameterSpec& parameter : parameters) {
    if (parameter.shape.size() == 2)
      patterns.insert(make_suffix_pattern(parameter.name.substr(0, parameter.name.rfind('.'))));
  }
  if (config.stream_mixer) patterns.insert(make_suffix_pattern("indexer.index_qk_proj"));
  for (const std::string& module : model.get_other_modules())
    patterns.insert(fmt::format(R"(re:(.*\.)?{}\..*)", module));
  // transformers renames this module.
  if (model.get_other_modules().contains("vision_embedder")) patterns.insert(R"(re:(.*\.)?embed_vision\..*)");
  for (const std::string& pattern : patterns) modules.push_back(pattern);
  return modules;
}

/// transformers cannot merge the shards of a table when it loads a quantized model.
void merge_table_shards(const Model& model, DirectoryOverrides& plan) {
  for (int block = 0; block < model.get_config().get_block_count(); ++block) {
    const std::optional<NgramEmbeddingSpec>& ngrams = model.get_config().blocks[block].ngram_embedding;
    if (!ngrams) continue;
    const std::string name = model.get_module_name(block, ngrams->table.name);
    if (const std::vector<std::string> shards = model.list_shards(name); shards.front() != name)
      plan.concatenations[name] = shards;
  }
}

/// transformers dequantizes all experts with one scheme, and ignores their zero points.
void validate_experts(const std::vector<BlockLinear>& block_linears, std::optional<Runtime> runtime) {
  const auto get_scheme = [](const BlockLinear& layer) {
    return layer.quantized ? layer.quantized->quant_scheme : std::nullopt;
  };
  const auto first = std::ranges::find_if(block_linears, &BlockLinear::is_expert);
  for (const BlockLinear& layer : block_linears) {
    if (!layer.is_expert) continue;
    if (get_scheme(layer) != get_scheme(*first))
      throw InputError("transformers reads one quantization scheme for all experts, and {}{} differs", layer.block_path,
                       layer.relative_name);
    const std::optional<QuantScheme> scheme = get_scheme(layer);
    if (scheme && scheme->get_format().scale_fit == ScaleFit::e4m3 && runtime != Runtime::vllm)
      throw InputError("transformers ignores the global scale of nvfp4 experts. Use mxfp4, or the target runtime vllm");
    if (scheme && !scheme->symmetric)
      throw InputError(
          "transformers reads only symmetric quantization of experts, and this run is asymmetric. Rerun it as "
          "symmetric");
  }
}

/// Returns whether lm_head is quantized. A table that loaders cannot read quantized stays in its dense layout.
bool plan_embeddings(const Model& model, const CompressedLayers& layers, DirectoryOverrides& plan,
                     std::map<json, json>& modules_by_group) {
  if (!can_quantize_tables(model)) return false;
  const ModuleNames& names = model.get_config().module_names;
  if (const auto found = layers.find(model.get_embedding_name());
      found != layers.end() && is_loadable_embedding(found->second.quant_scheme.value())) {
    const CompressedLayer& layer = found->second;
    json group = to_group_json(layer);
    if (!layer.has_levels()) group["format"] = "int-quantized";
    plan.replacements[layer.module + ".weight"] = layer.has_levels() ? plan_float_layer(layer) : plan_int8_layer(layer);
    modules_by_group[group].push_back(make_suffix_pattern(names.token_embedding));
  }
  const auto lm_head = layers.find(model.get_lm_head_name());
  if (lm_head == layers.end()) return false;
  plan.replacements[lm_head->first + ".weight"] = plan_quantized_layer(lm_head->second);
  for (const std::string& name : names.lm_heads) modules_by_group[to_group_json(lm_head->second)].push_back(name);
  return true;
}

/// compressed-tensors unpacks FP4 to bfloat16, so transformers fails on a model of another dtype.
void declare_bfloat16(const Model& model, DirectoryOverrides& plan) {
  for (const char* key : {"dtype", "torch_dtype"}) set_config_value(model, key, "bfloat16", plan);
}

}  // namespace

void apply_compressed_tensors_format(const Model& model, const CompressedLayers& layers, std::optional<Runtime> runtime,
                                     DirectoryOverrides& plan) {
  // transformers recognizes the experts' group by a pattern that contains "experts".
  constexpr const char* kExpertPattern = R"(re:.*\.experts\.\d+\..*)";
  const std::vector<BlockLinear> block_linears = list_block_linears(model, layers);
  validate_experts(block_linears, runtime);
  merge_table_shards(model, plan);
  std::map<json, json> modules_by_group;
  const bool quantizes_lm_head = plan_embeddings(model, layers, plan, modules_by_group);
  json ignored = list_uncompressed_modules(model, !quantizes_lm_head);
  for (const BlockLinear& layer : block_linears) {
    json& modules = layer.quantized ? modules_by_group[to_group_json(*layer.quantized)] : ignored;
    if (!layer.is_expert) modules.push_back(get_target_name(model, layer));
    if (layer.is_expert && (modules.empty() || modules.front() != kExpertPattern)) {
      if (modules.is_null()) modules = json::array();
      modules.insert(modules.begin(), kExpertPattern);
    }
    if (layer.quantized)
      plan.replacements[layer.quantized->module + ".weight"] = plan_quantized_layer(*layer.quantized);
  }

  json groups;
  std::set<json> formats;
  for (const auto& [scheme, modules] : modules_by_group) {
    json& group = groups[fmt::format("group_{}", groups.size())] = scheme;
    group["targets"] = modules_by_group.size() == 1 && !quantizes_lm_head ? json::array({"Linear"}) : modules;
    formats.insert(scheme.at("format"));
  }
  if (formats.contains("nvfp4-pack-quantized") || formats.contains("mxfp4-pack-quantized"))
    declare_bfloat16(model, plan);
  set_config_value(model, "quantization_config",
                   {{"quant_method", "compressed-tensors"},
                    {"format", formats.size() == 1 ? *formats.begin() : "mixed-precision"},
                    {"quantization_status", "compressed"},
                    {"ignore", ignored},
                    {"config_groups", groups}},
                   plan);
}

}  // namespace espalier
