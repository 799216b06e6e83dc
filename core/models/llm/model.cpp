#include "core/models/llm/model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "core/backend/tensor_transfer.h"
#include "core/common/json.h"
#include "core/formats/float_types.h"
#include "core/formats/packing.h"
#include "core/io/directory_export.h"
#include "core/models/fingerprint.h"

namespace espalier {
namespace {

/// Returns the encoder, projector or multi-token prediction module that has the tensor `name`, or an empty string.
std::string_view find_other_module(std::string_view name, bool is_multimodal) {
  constexpr std::array<std::string_view, 7> kEncoders{
      "visual",      "vision_tower", "vision_embedder",      "embed_vision",
      "audio_tower", "embed_audio",  "multi_modal_projector"};
  constexpr std::string_view kRootPrefix = "model.";
  if (name.starts_with(kRootPrefix)) name.remove_prefix(kRootPrefix.size());
  const std::string_view module = name.substr(0, name.find('.'));
  return module == "mtp" || (is_multimodal && std::ranges::contains(kEncoders, module)) ? module : "";
}

/// Buffers that earlier versions of transformers saved, and that it now computes from the config.
bool is_legacy_buffer(std::string_view name) {
  constexpr std::array kSuffixes{"rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", ".attention.bias",
                                 ".attention.masked_bias"};
  return std::ranges::any_of(kSuffixes, [&](const char* suffix) { return name.ends_with(suffix); });
}

std::string find_prefix(const NamedLayouts& tensors, const ModuleNames& names) {
  for (const std::string& prefix : names.prefixes) {
    const std::string first_block_prefix = prefix + names.blocks + ".0.";
    const auto next = tensors.lower_bound(first_block_prefix);
    if (next != tensors.end() && next->first.starts_with(first_block_prefix)) return prefix;
  }
  return names.prefixes.front();
}

}  // namespace

Model::Model(const std::filesystem::path& path) : checkpoint_(path) {
  nlohmann::json config_json = read_json_file(checkpoint_.get_directory() / "config.json");
  config_ = parse_model_config(config_json);
  for (const char* metadata_key : {"transformers_version", "_name_or_path"}) config_json.erase(metadata_key);
  config_text_ = to_json_text(config_json);

  prefix_ = find_prefix(checkpoint_.get_layouts(), config_.module_names);
  validate_embeddings();
  // The order of validation is the order of hashing, on which the identity of stored runs depends.
  for (const ParameterSpec& parameter : config_.list_global_parameters()) validate_parameter(prefix_, parameter);
  for (int index = 0; index < config_.get_block_count(); ++index) {
    for (const LinearGroupSpec& group : config_.blocks[index].get_groups()) validate_group(index, group);
    for (const ParameterSpec& parameter : config_.list_block_parameters(index))
      validate_parameter(get_block_prefix(index), parameter);
  }
  classify_unused_tensors();
}

std::string Model::get_block_prefix(int block_index) const {
  return fmt::format("{}{}.{}.", prefix_, config_.module_names.blocks, block_index);
}

std::string Model::get_module_name(const std::string& name) const {
  return name.empty() ? name : prefix_ + name;
}

std::string Model::get_module_name(int block_index, const std::string& name) const {
  return name.empty() ? name : get_block_prefix(block_index) + name;
}

const TensorLayout& Model::get_tensor_layout(const std::string& name) const {
  const auto slice = expert_slices_.find(name);
  return slice != expert_slices_.end() ? slice->second.layout : checkpoint_.get_layouts().at(name);
}

TensorView Model::get_tensor(const std::string& name) const {
  const auto found = expert_slices_.find(name);
  if (found == expert_slices_.end()) return checkpoint_.load_tensor(name);
  const ExpertSlice& slice = found->second;
  const TensorView expert = checkpoint_.load_slice(slice.stacked_name, slice.expert_index);
  return to_view(to_tensor(slice.is_transposed ? transpose_matrix(expert) : expert)
                     .slice(0, slice.first_row, std::nullopt, slice.row_step)
                     .slice(0, 0, slice.layout.shape[0]));
}

std::vector<std::string> Model::list_shards(const std::string& name) const {
  std::vector<std::string> shards;
  while (true) {
    std::string shard = fmt::format("{}.shard_{}.weight", name.substr(0, name.rfind('.')), shards.size());
    if (!checkpoint_.get_layouts().contains(shard)) return shards.empty() ? std::vector{name} : shards;
    shards.push_back(std::move(shard));
  }
}

DataType Model::get_dtype() const {
  return get_tensor_layout(get_module_name(0, config_.blocks[0].get_group(0).projections[0].module_name) + ".weight")
      .type;
}

std::int64_t Model::get_parameter_count() const {
  std::size_t count = 0;
  for (const std::string& name : used_tensors_)
    count += get_tensor_layout(name).get_byte_count() / get_element_size(get_tensor_layout(name).type);
  return static_cast<std::int64_t>(count);
}

std::int64_t Model::get_mapped_parameter_count() const {
  const auto count_elements = [](const ParameterSpec& table) { return table.shape[0] * table.shape[1]; };
  std::int64_t count = config_.per_layer_embedding ? count_elements(config_.per_layer_embedding->table) : 0;
  for (const BlockSpec& block : config_.blocks)
    count += block.ngram_embedding ? count_elements(block.ngram_embedding->table) : 0;
  return count;
}

std::string Model::verify_weights(const Job& job) const {
  return compute_fingerprint(checkpoint_, used_tensors_, config_text_, checkpoint_.hash_companion_files(), job);
}

void Model::validate_embeddings() {
  const ModelConfig& config = config_;
  const auto is_stored = [&](const std::string& name) { return checkpoint_.get_layouts().contains(name + ".weight"); };
  embedding_name_ = get_module_name(config.module_names.token_embedding);
  const std::vector<std::string>& lm_heads = config.module_names.lm_heads;
  const auto stored_lm_head = std::ranges::find_if(lm_heads, is_stored);
  lm_head_name_ = stored_lm_head != lm_heads.end() ? *stored_lm_head : lm_heads.front();
  if (config.tie_word_embeddings && !is_stored(lm_head_name_)) lm_head_name_ = embedding_name_;
  if (config.tie_word_embeddings && !is_stored(embedding_name_)) embedding_name_ = lm_head_name_;

  validate_tensor(embedding_name_ + ".weight", {config.vocab_size, config.embedding_dim});
  if (lm_head_name_ != embedding_name_)
    validate_tensor(lm_head_name_ + ".weight", {config.vocab_size, config.embedding_dim});
  if (!config.module_names.position_embedding.empty()) {
    validate_tensor(get_module_name(config.module_names.position_embedding) + ".weight",
                    {config.context_length + config.position_offset, config.hidden_size});
  }
  if (!config.module_names.project_in.empty()) {
    validate_tensor(get_module_name(config.module_names.project_in) + ".weight",
                    {config.hidden_size, config.embedding_dim});
    validate_tensor(get_module_name(config.module_names.project_out) + ".weight",
                    {config.embedding_dim, config.hidden_size});
  }
}

void Model::validate_group(int block_index, const LinearGroupSpec& group) {
  const StackedExpertsSpec& stacked = group.stacked_experts;
  if (!stacked.bias_name.empty()) add_expert_slices(block_index, group, /*is_bias=*/true);
  // A packed export has one layer per expert in every family.
  const std::vector<GroupLayer> layers = group.list_layers();
  const bool is_stacked =
      group.expert_count > 0 &&
      (checkpoint_.get_layouts().contains(get_module_name(block_index, stacked.name)) ||
       (stacked.is_required &&
        !checkpoint_.get_layouts().contains(get_module_name(block_index, layers[0].get_module_name()) + ".weight")));
  if (is_stacked) add_expert_slices(block_index, group, /*is_bias=*/false);

  for (const GroupLayer& layer : layers) {
    const std::string name = get_module_name(block_index, layer.get_module_name());
    const std::int64_t row_count = layer.projection->out_features;
    if (!is_stacked) {
      validate_tensor(name + ".weight", config_.family.has_transposed_weights
                                            ? std::vector{group.in_features, row_count}
                                            : std::vector{row_count, group.in_features});
    }
    if (layer.projection->has_bias && !layer.expert_index) validate_tensor(name + ".bias", {row_count});
    if (get_tensor_layout(name + ".weight").type != get_dtype()) {
      throw InputError("{}.weight has a different dtype from the other layers; save the model in one dtype", name);
    }
  }
}

void Model::add_expert_slices(int block_index, const LinearGroupSpec& group, bool is_bias) {
  const StackedExpertsSpec& stacked = group.stacked_experts;
  const std::string stacked_name = get_module_name(block_index, is_bias ? stacked.bias_name : stacked.name);
  const bool is_transposed = stacked.is_transposed && !is_bias;
  std::vector<std::int64_t> shape{group.expert_count, group.get_out_features()};
  if (!is_bias) shape.insert(is_transposed ? shape.end() - 1 : shape.end(), group.in_features);
  validate_tensor(stacked_name, shape);

  for (const GroupLayer& layer : group.list_layers()) {
    ExpertSlice slice{.layout = {get_tensor_layout(stacked_name).type, {layer.projection->out_features}},
                      .stacked_name = stacked_name,
                      .expert_index = layer.expert_index.value(),
                      .first_row = stacked.is_interleaved ? layer.projection - group.projections.data()
                                                          : layer.first_row % group.get_out_features(),
                      .row_step = stacked.is_interleaved ? std::ssize(group.projections) : 1,
                      .is_transposed = is_transposed};
    if (!is_bias) slice.layout.shape.push_back(group.in_features);
    expert_slices_[get_module_name(block_index, layer.get_module_name()) + (is_bias ? ".bias" : ".weight")] = slice;
  }
}

void Model::validate_parameter(const std::string& prefix, const ParameterSpec& parameter) {
  using enum ParameterSpec::Storage;
  const std::string name = prefix + parameter.name;
  const std::vector<std::string> shards = parameter.storage == sharded ? list_shards(name) : std::vector{name};
  if (shards.front() == name) return validate_tensor(name, parameter.shape, parameter.storage == integer);

  std::int64_t row_count = 0;
  for (const std::string& shard : shards) {
    const TensorLayout& layout = get_tensor_layout(shard);
    validate_tensor(shard, {layout.shape.empty() ? 0 : layout.shape[0], parameter.shape[1]});
    if (layout.type != get_tensor_layout(shards.front()).type)
      throw InputError("{} has a different dtype from the other shards; save the model in one dtype", shard);
    row_count += layout.shape[0];
  }
  if (row_count != parameter.shape[0]) {
    throw InputError("the {} shards of {} have {} rows, but config.json requires {}", shards.size(), name, row_count,
                     parameter.shape[0]);
  }
}

void Model::validate_tensor(const std::string& name, const std::vector<std::int64_t>& expected_shape, bool is_integer) {
  if (!checkpoint_.get_layouts().contains(name)) {
    throw InputError("the checkpoint lacks {}, which config.json's {} model requires", name, config_.family.name);
  }
  const TensorLayout& actual = get_tensor_layout(name);
  if (is_integer && actual.type != DataType::i64) throw InputError("{} is not int64, as its model requires", name);
  if (!is_integer && !is_weight_type(actual.type)) {
    throw InputError("{} is not float32, float16 or bfloat16; if the model is quantized, use the original", name);
  }
  if (actual.shape != expected_shape) {
    throw InputError("{} has the shape {}, but config.json requires {}", name, actual.shape, expected_shape);
  }
  used_tensors_.push_back(name);
}

void Model::classify_unused_tensors() {
  std::vector<std::string> inert_prefixes;
  for (int index = 0; index < config_.get_block_count(); ++index) {
    for (const std::string& prefix : config_.blocks[index].inert_prefixes)
      inert_prefixes.push_back(get_block_prefix(index) + prefix);
  }
  const std::set<std::string> used(used_tensors_.begin(), used_tensors_.end());
  std::vector<std::string> unused;
  for (const std::string& name : checkpoint_.get_layouts() | std::views::keys) {
    if (used.contains(name) || is_legacy_buffer(name)) continue;

    if (const std::string_view module = find_other_module(name, config_.is_multimodal); !module.empty()) {
      other_modules_.emplace(module);
    } else if (std::ranges::none_of(inert_prefixes,
                                    [&](const std::string& prefix) { return name.starts_with(prefix); })) {
      unused.push_back(name);
    }
  }
  reject_unused_tensors(unused, fmt::format("config.json's {} model", config_.family.name));
}

bool Model::has_tied_lm_head() const {
  return lm_head_name_ == embedding_name_ || has_duplicate_lm_head(checkpoint_);
}

}  // namespace espalier
