#include <ATen/ATen.h>

#include <nlohmann/json.hpp>

#include "core/backend/tensor_transfer.h"
#include "core/common/json.h"
#include "core/common/numbers.h"
#include "core/export/expert_layout.h"
#include "core/export/imported_model.h"
#include "core/formats/packing.h"
#include "core/io/model_directory.h"
#include "core/io/native_layer.h"
#include "core/io/safetensors.h"

namespace espalier {
namespace {

/// The inverse of `pack_rows`.
TensorView unpack_rows(const TensorView& words, int bits, std::int64_t column_count) {
  return make_tensor({DataType::u8, {words.shape.at(0), column_count}}, [&](std::span<std::byte> codes) {
    for (std::int64_t row = 0; row < words.shape[0]; ++row)
      std::ranges::copy(unpack_bitstream(select_slice(words, row), bits, {column_count}).bytes,
                        &codes[row * column_count]);
  });
}

/// Identifies a layer's format by the dtypes and shapes of its tensors, which needs no matching of config targets.
class QuantizedLayerReader {
 public:
  QuantizedLayerReader(const NamedTensors& tensors, std::string module, std::int64_t row_count,
                       std::int64_t column_count)
      : module_(std::move(module)), row_count_(row_count), column_count_(column_count) {
    for (auto entry = tensors.lower_bound(module_ + '.');
         entry != tensors.end() && entry->first.starts_with(module_ + '.'); ++entry)
      tensors_[entry->first.substr(module_.size() + 1)] = entry->second;
  }

  QuantScheme read_scheme() const {
    if (tensors_.contains("weight_g_idx"))
      throw InputError("{} has reordered groups (actorder \"group\"), which are unsupported", module_);
    const TensorView& codes = get_codes();
    require(codes.shape.size() == 2 && codes.shape[0] == row_count_, "weight");
    if (codes.type == DataType::u8) {
      const WeightFormat& format = get_weight_format(tensors_.contains("weight_global_scale") ? "nvfp4" : "mxfp4");
      require(column_count_ % format.block_size == 0 && codes.shape[1] == column_count_ / 2, "weight_packed");
      const TensorView& scales = get_tensor("weight_scale");
      require(get_element_size(scales.type) == 1 &&
                  scales.shape == std::vector{row_count_, column_count_ / format.group_size},
              "weight_scale");
      require(format.scale_fit != ScaleFit::e4m3 ||
                  get_layout(get_tensor("weight_global_scale")).get_byte_count() == sizeof(float),
              "weight_global_scale");
      return make_format_scheme(format, {});
    }
    const bool is_packed = codes.type == DataType::i32;
    const auto bits = static_cast<int>(is_packed ? 32 * codes.shape[1] / column_count_ : QuantScheme::kMaxBits);
    require(is_packed
                ? bits >= QuantScheme::kMinBits && bits <= QuantScheme::kMaxBits &&
                      codes.shape[1] == get_packed_word_count(column_count_, bits)
                : (codes.type == DataType::i8 || codes.type == DataType::f8_e4m3) && codes.shape[1] == column_count_,
            "weight");
    const std::int64_t group_count = get_group_count();
    const int group_size = group_count == 1 ? QuantScheme::kPerRow : static_cast<int>(column_count_ / group_count);
    if (codes.type == DataType::f8_e4m3) return {bits, group_size, true, &get_weight_format("fp8")};
    const bool is_symmetric = !tensors_.contains("weight_zero_point");
    const TensorLayout zeros_layout{codes.type,
                                    {is_packed ? get_packed_word_count(row_count_, bits) : row_count_, group_count}};
    require(is_symmetric || get_layout(get_tensor("weight_zero_point")) == zeros_layout, "weight_zero_point");
    return {bits, group_size, is_symmetric};
  }

  /// Whether the weights are stored as W8A8 stores them.
  bool has_unpacked_codes() const { return !tensors_.contains("weight_packed"); }

  NamedTensors load_tensors(const QuantScheme& scheme) const {
    const TensorView& codes = get_codes();
    if (codes.type == DataType::u8) {
      NamedTensors tensors{{native::kCodes, codes}, {native::kScales, get_tensor("weight_scale")}};
      if (tensors_.contains("weight_global_scale")) tensors[native::kGlobalScale] = get_tensor("weight_global_scale");
      return native::unpack_matrix(scheme.get_format(), tensors, column_count_);
    }
    const at::Tensor scales = load_scales();
    if (scheme.get_format().has_levels())
      return native::unpack_matrix(scheme.get_format(), {{native::kCodes, codes}, {native::kScales, to_view(scales)}},
                                   column_count_);

    const auto unpack = [&](const TensorView& tensor, std::int64_t column_count) {
      if (tensor.type == DataType::i32) return unpack_rows(tensor, scheme.bits, column_count);
      return to_view(to_tensor(tensor).view(at::kByte).bitwise_xor(0x80));
    };
    // Other tools' scales need not be exact in fp16, so they are stored as super-scales.
    return {{stored::kCodes, unpack(codes, column_count_)},
            {stored::kScales, to_view(at::ones_like(scales, at::kHalf))},
            {stored::kSuperScales, to_view(scales)},
            {stored::kZeros, scheme.symmetric ? make_full_u8(scales.sizes().vec(), 1 << (scheme.bits - 1))
                                              : transpose_matrix(unpack(
                                                    transpose_matrix(get_tensor("weight_zero_point")), row_count_))}};
  }

 private:
  static constexpr std::int64_t kBlockRowCount = 128;

  void require(bool is_valid, std::string_view name) const {
    if (!is_valid) throw InputError("{}.{} is missing, or has an unsupported dtype or shape", module_, name);
  }

  const TensorView& get_tensor(const std::string& name) const {
    require(tensors_.contains(name), name);
    return tensors_.at(name);
  }

  const TensorView& get_codes() const { return get_tensor(has_unpacked_codes() ? "weight" : "weight_packed"); }

  /// Scales are per tensor, per row, per group, or per block of `kBlockRowCount` rows.
  std::int64_t get_group_count() const {
    const TensorView& scales = get_tensor("weight_scale");
    require(is_weight_type(scales.type) && !scales.bytes.empty(), "weight_scale");
    if (scales.bytes.size() == get_element_size(scales.type)) return 1;
    require(scales.shape.size() == 2 &&
                (scales.shape[0] == row_count_ || scales.shape[0] == ceil_div(row_count_, kBlockRowCount)),
            "weight_scale");
    const bool has_whole_groups = scales.shape[0] == row_count_ ? column_count_ % scales.shape[1] == 0
                                                                : column_count_ == scales.shape[1] * kBlockRowCount;
    require(has_whole_groups, "weight_scale");
    return scales.shape[1];
  }

  at::Tensor load_scales() const {
    const at::Tensor scales = to_tensor(get_tensor("weight_scale")).to(at::kFloat).reshape({-1, get_group_count()});
    const std::int64_t rows_per_scale = scales.size(0) == row_count_ ? 1
                                        : scales.size(0) == 1        ? row_count_
                                                                     : kBlockRowCount;
    return scales.repeat_interleave(rows_per_scale, 0).slice(0, 0, row_count_);
  }

  std::string module_;
  std::int64_t row_count_;
  std::int64_t column_count_;
  NamedTensors tensors_;  ///< By name within the module.
};

class DirectoryImporter {
 public:
  DirectoryImporter(const Model& reference, const std::filesystem::path& directory) : reference_(reference) {
    read_settings(read_json_file(directory / kConfigFile));
    for (const std::filesystem::path& file : list_weight_files(directory)) {
      if (file.extension() != ".safetensors")
        throw InputError("{} is not a safetensors file", file.filename().string());
      tensors_.merge(read_safetensors(std::make_shared<const MappedFile>(file)));
      model_.byte_count += static_cast<std::int64_t>(std::filesystem::file_size(file));
    }
    for (const std::filesystem::path& name : list_companion_files(directory))
      model_.byte_count += static_cast<std::int64_t>(std::filesystem::file_size(directory / name));
  }

  ImportedModel read_model() && {
    const ModelConfig& config = reference_.get_config();
    for (int block = 0; block < config.get_block_count(); ++block) {
      for (const LinearGroupSpec& group : config.blocks[block].get_groups()) add_group(block, group);
    }
    add_table(kEmbeddingLabel, reference_.get_embedding_name(), reference_.get_embedding_name());
    const bool is_stored_once = reference_.get_lm_head_name() == reference_.get_embedding_name();
    const std::string lm_head = is_stored_once ? config.module_names.lm_heads.front() : reference_.get_lm_head_name();
    const bool is_tied = !has_module(lm_head) && reference_.has_tied_lm_head();
    add_table(kLmHeadLabel, is_tied ? reference_.get_embedding_name() : lm_head, reference_.get_lm_head_name());

    for (int block = 0; block < config.get_block_count(); ++block) {
      for (const ParameterSpec& parameter : config.list_block_parameters(block))
        require_unchanged(reference_.get_block_prefix(block) + parameter.name);
    }
    for (const ParameterSpec& parameter : config.list_global_parameters())
      require_unchanged(reference_.get_prefix() + parameter.name);
    if (!config.module_names.position_embedding.empty())
      require_unchanged(reference_.get_module_name(config.module_names.position_embedding) + ".weight");
    return std::move(model_);
  }

 private:
  static bool targets_only_tables_or_experts(const nlohmann::json& group) {
    return std::ranges::all_of(group.at("targets"), [](const std::string& target) {
      return target.contains("mbed") || target.contains("lm_head") || target.contains("experts");
    });
  }

  void read_settings(const nlohmann::json& config) try {
    const nlohmann::json settings = config.value("quantization_config", nlohmann::json::object());
    if (const std::string method = settings.value("quant_method", "compressed-tensors"); method != "compressed-tensors")
      throw InputError("it has the quantization method {:.40}. Only GGUF and compressed-tensors are supported", method);
    if (!settings.value("transform_config", nlohmann::json()).empty())
      throw InputError("it has a transform_config, which is unsupported");
    model_.ignores_activations = !settings.value("kv_cache_scheme", nlohmann::json()).empty();
    for (const nlohmann::json& group : settings.value("config_groups", nlohmann::json::object())) {
      const nlohmann::json inputs = group.value("input_activations", nlohmann::json());
      if (inputs.empty()) {
        has_weight_only_bytes_ |= group.at("weights").at("num_bits") == QuantScheme::kMaxBits &&
                                  group.value("format", nlohmann::json()) != "pack-quantized" &&
                                  !targets_only_tables_or_experts(group);
        continue;
      }
      const bool is_simulated = inputs.at("strategy") == "token" && inputs.at("dynamic") == true &&
                                inputs.value("symmetric", true) && inputs.at("num_bits") == QuantScheme::kMaxBits &&
                                group.at("weights").at("num_bits") == QuantScheme::kMaxBits &&
                                inputs.at("type") == group.at("weights").at("type");
      (is_simulated ? has_w8a8_ : model_.ignores_activations) = true;
    }
    model_.ignores_activations |= has_w8a8_ && has_weight_only_bytes_;
  } catch (const nlohmann::json::exception& error) {
    throw InputError("its quantization_config is invalid: {}", error.what());
  }

  /// Tools save the tensors with the family's usual prefix, which the reference checkpoint may lack.
  std::string to_imported_name(const std::string& name) const {
    if (!name.starts_with(reference_.get_prefix())) return name;
    for (const std::string& prefix : reference_.get_config().module_names.prefixes) {
      std::string candidate = prefix + name.substr(reference_.get_prefix().size());
      if (const auto found = tensors_.lower_bound(candidate);
          found != tensors_.end() && found->first.starts_with(candidate))
        return candidate;
    }
    return name;
  }

  bool has_module(const std::string& module) const {
    return tensors_.contains(to_imported_name(module + ".weight")) ||
           tensors_.contains(to_imported_name(module + ".weight_packed"));
  }

  const TensorView& get_tensor(const std::string& reference_name) const {
    const auto found = tensors_.find(to_imported_name(reference_name));
    if (found == tensors_.end()) throw InputError("it lacks the tensor {} of the reference model", reference_name);
    return found->second;
  }

  void require_unchanged(const std::string& name) const {
    if (reference_.get_checkpoint().get_layouts().contains(name))
      require_same_values(name, get_tensor(name), reference_.get_tensor(name));
  }

  /// Returns false if `module` is not quantized.
  bool add_quantized_layer(const std::string& key, const std::string& module, std::int64_t row_count,
                           std::int64_t column_count, bool may_quantize_input) {
    const std::string scale_name = to_imported_name(module + ".weight_scale");
    if (!tensors_.contains(scale_name)) return false;
    const QuantizedLayerReader reader(tensors_, scale_name.substr(0, scale_name.rfind('.')), row_count, column_count);
    const QuantScheme scheme = reader.read_scheme();
    model_.layers[key] = {
        scheme, [=] { return reader.load_tensors(scheme); },
        may_quantize_input && has_w8a8_ && !model_.ignores_activations && reader.has_unpacked_codes()};
    return true;
  }

  void add_table(const char* label, const std::string& module, const std::string& reference_module) {
    const std::vector<std::int64_t>& shape = reference_.get_tensor_layout(reference_module + ".weight").shape;
    if (!add_quantized_layer(label, module, shape.at(0), shape.at(1), false))
      require_same_values(module, get_tensor(module + ".weight"), reference_.get_tensor(reference_module + ".weight"));
  }

  void add_group(int block, const LinearGroupSpec& group) {
    const std::string stacked_name = reference_.get_module_name(block, group.stacked_experts.name);
    if (group.expert_count > 0 && tensors_.contains(to_imported_name(stacked_name))) {
      if (reference_.get_checkpoint().get_layouts().contains(stacked_name) &&
          has_same_values(get_tensor(stacked_name), reference_.get_tensor(stacked_name)))
        return;
      throw InputError("it changes the stacked experts {}, which is unsupported", stacked_name);
    }
    const bool is_transposed = reference_.get_config().family.has_transposed_weights;
    for (const ExportedLayer& layer : list_exported_layers(reference_, {}, block, group)) {
      const std::string& module = layer.source_module;
      const std::int64_t row_count = layer.projection->out_features;
      if (layer.projection->has_bias) require_unchanged(module + ".bias");
      if (add_quantized_layer(module, module, row_count, group.in_features, group.expert_count == 0)) continue;
      const TensorView weight = get_tensor(module + ".weight");
      if (!is_weight_type(weight.type) || weight.shape != reference_.get_tensor_layout(module + ".weight").shape)
        throw InputError("{}.weight has another shape than in the reference model, or no scales", module);
      if (has_same_values(weight, reference_.get_tensor(module + ".weight"))) continue;
      model_.layers[module].load = [=] {
        return NamedTensors{{stored::kValues, is_transposed ? transpose_matrix(weight) : weight}};
      };
    }
  }

  const Model& reference_;
  NamedTensors tensors_;
  ImportedModel model_;
  bool has_w8a8_ = false;
  bool has_weight_only_bytes_ = false;  ///< A group has unpacked 8-bit weights, like those of W8A8, but float inputs.
};

}  // namespace

ImportedModel read_compressed_tensors_import(const Model& reference, const std::filesystem::path& directory) {
  return DirectoryImporter(reference, directory).read_model();
}

}  // namespace espalier
