#include <algorithm>
#include <cctype>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>
#include <string_view>

#include "core/common/files.h"
#include "core/common/json.h"
#include "core/common/numbers.h"
#include "core/export/expert_layout.h"
#include "core/export/gguf_tensors.h"
#include "core/export/gguf_vocabulary.h"
#include "core/export/llm_formats.h"
#include "core/export/model_card.h"
#include "core/io/gguf_file.h"
#include "core/io/model_directory.h"
#include "core/models/config_reader.h"
#include "core/models/llm/model_config.h"
#include "core/tokenizer/tokenizer_files.h"

namespace espalier {
namespace {

constexpr std::uint32_t kQuantizationVersion = 2;

std::string get_architecture_name(const ModelConfig& config) {
  const ModelFamily& family = config.family;
  if (family.gguf_architecture.empty())
    throw InputError("llama.cpp has no architecture for the {} family", family.name);
  if (!config.gguf.unsupported_reason.empty())
    throw InputError("llama.cpp's {} {}", family.name, config.gguf.unsupported_reason);
  return std::string(family.gguf_architecture);
}

/// The keys of GGUF describe the global attention, if the model also has a sliding one.
const AttentionSpec& find_main_attention(const ModelConfig& config) {
  const AttentionSpec* main_attention = nullptr;
  for (const BlockSpec& block : config.blocks) {
    const AttentionSpec* attention = block.find_attention();
    if (attention != nullptr && (main_attention == nullptr || main_attention->sliding_window))
      main_attention = attention;
  }
  if (main_attention == nullptr) throw InputError("llama.cpp requires at least one attention block");
  return *main_attention;
}

class GgufPlanner {
 public:
  GgufPlanner(const Model& model, const CompressedLayers& layers)
      : model_(model),
        config_(model.get_config()),
        layers_(layers),
        architecture_name_(get_architecture_name(config_)),
        attention_(find_main_attention(config_)) {}

  ExportPlan make_plan(const ExportSettings& settings) {
    nlohmann::json config_json = read_json_file(model_.get_checkpoint().get_directory() / "config.json");
    if (config_.is_multimodal) config_json.update(nlohmann::json(config_json["text_config"]));
    metadata_ = make_gguf_vocabulary(model_.get_checkpoint().get_directory(), config_json, config_.vocab_size);
    add_hyperparameters();
    add_experts();
    add_rope();
    for (const auto& [key, value] : config_.gguf.metadata) metadata_[architecture_name_ + '.' + key] = value;
    add_sampling_defaults();
    add_license(settings.is_single_file);
    plan_gguf_tensors(model_, layers_, tensors_);

    metadata_["general.architecture"] = architecture_name_;
    metadata_["general.name"] = settings.model_name;
    metadata_["general.description"] = settings.model_card;
    metadata_["general.quantization_version"] = kQuantizationVersion;
    metadata_["general.file_type"] = find_most_common_type().get_file_type();
    plan_.files = {gguf::plan_file("", metadata_, tensors_.infos)};
    plan_.files[0].name = make_file_name(settings.model_name, plan_.files[0].byte_count);
    plan_.tensors = std::move(tensors_.data);
    plan_.is_single_file = settings.is_single_file;
    if (!settings.is_single_file && !settings.model_card.empty())
      plan_.small_files[kModelCardFile] = settings.model_card;
    return std::move(plan_);
  }

 private:
  void set_uint32(const char* key, std::int64_t size) {
    metadata_[architecture_name_ + key] = static_cast<std::uint32_t>(size);
  }

  /// Writes one value if all blocks have the same, and otherwise an array.
  void set_per_block(const char* key, const auto& get_value) {
    std::vector<std::int32_t> values;
    values.reserve(config_.blocks.size());
    for (const BlockSpec& block : config_.blocks) values.push_back(static_cast<std::int32_t>(get_value(block)));
    metadata_[architecture_name_ + key] = values;
    if (std::ranges::min(values) == std::ranges::max(values)) set_uint32(key, values.front());
  }

  void reject_ignored_sliding_window() const {
    if (config_.gguf.metadata.contains("attention.sliding_window")) return;
    for (const BlockSpec& block : config_.blocks) {
      const AttentionSpec* attention = block.find_attention();
      if (attention == nullptr || attention->sliding_window.value_or(config_.context_length) >= config_.context_length)
        continue;
      throw InputError(
          "llama.cpp ignores sliding_window ({0}) for {1}, and would compute longer sequences differently. Set "
          "max_position_embeddings ({2}) to {0} in config.json",
          attention->sliding_window.value(), config_.family.name, config_.context_length);
    }
  }

  void add_hyperparameters() {
    reject_ignored_sliding_window();
    set_uint32(".context_length", config_.context_length);
    set_uint32(".vocab_size", config_.vocab_size);
    set_uint32(".block_count", config_.get_block_count());
    set_uint32(".embedding_length", config_.hidden_size);
    set_per_block(".feed_forward_length", [](const BlockSpec& block) { return block.sublayers[1].output.in_features; });
    set_uint32(".attention.head_count", attention_.num_heads);
    set_per_block(".attention.head_count_kv", [&](const BlockSpec& block) {
      return (block.find_attention() != nullptr ? *block.find_attention() : attention_).num_key_value_heads;
    });
    set_uint32(".attention.key_length", attention_.head_dim);
    set_uint32(".attention.value_length", attention_.head_dim);
    const char* epsilon_key =
        config_.norm_type == NormType::rms_norm ? ".attention.layer_norm_rms_epsilon" : ".attention.layer_norm_epsilon";
    metadata_[architecture_name_ + epsilon_key] = static_cast<float>(config_.norm_epsilon);
  }

  void add_experts() {
    for (const SublayerSpec& sublayer : config_.blocks.front().sublayers) {
      const auto* moe = std::get_if<MoeSpec>(&sublayer.operation);
      if (moe == nullptr) continue;
      set_uint32(".expert_count", std::ssize(list_kept_experts(model_, layers_, 0)));
      set_uint32(".expert_used_count", moe->selected_count);
      set_uint32(".expert_feed_forward_length", sublayer.output.in_features);
    }
  }

  void add_sampling_defaults() {
    const nlohmann::json generation = text::read_generation_config(model_.get_checkpoint().get_directory());
    const ConfigReader defaults(generation);
    for (const auto& [source, key] : {std::pair("temperature", "temp"), std::pair("top_p", "top_p"),
                                      std::pair("min_p", "min_p"), std::pair("repetition_penalty", "penalty_repeat")}) {
      if (defaults.has_value(source)) metadata_[fmt::format("general.sampling.{}", key)] = defaults.get<float>(source);
    }
    if (defaults.has_value("top_k")) metadata_["general.sampling.top_k"] = defaults.get<std::int32_t>("top_k");
    if (!defaults.get<bool>("do_sample", true)) metadata_["general.sampling.temp"] = 0.F;
  }

  /// A single file embeds the license texts in its metadata; a directory export copies them as files.
  void add_license(bool is_single_file) {
    const std::filesystem::path& directory = model_.get_checkpoint().get_directory();
    std::string identifier = read_license(directory);
    std::string texts;
    for (const std::filesystem::path& name : list_companion_files(directory)) {
      if (!is_license_file(name)) continue;
      require_inside_directory(directory / name, directory);
      const std::string text(MappedFile(directory / name).get_text());
      (is_single_file ? texts : plan_.small_files[name]) += text;
      if (identifier.empty()) identifier = "other";
    }
    if (!identifier.empty()) metadata_["general.license"] = identifier;
    if (!texts.empty()) metadata_["general.license.text"] = texts;
  }

  void set_rope_scaling(const std::string& key, gguf::Value value) {
    metadata_[architecture_name_ + ".rope.scaling." + key] = std::move(value);
  }

  void add_yarn(const RopeSpec& rope) {
    const YarnConfig& yarn = rope.yarn.value();
    const YarnConfig defaults;
    if (yarn.beta_fast != defaults.beta_fast || yarn.beta_slow != defaults.beta_slow ||
        (!yarn.truncates && !config_.gguf.ignores_truncation)) {
      throw InputError(
          "llama.cpp's YaRN has the default beta_fast, beta_slow and truncate, and config.json sets others");
    }
    set_rope_scaling("type", std::string("yarn"));
    set_rope_scaling("factor", static_cast<float>(yarn.factor));
    set_rope_scaling("original_context_length", static_cast<std::uint32_t>(rope.original_context_length));
    // llama.cpp multiplies this by the paper's attention factor.
    set_rope_scaling("attn_factor", static_cast<float>(rope.scale / yarn.compute_scale()));
  }

  /// llama.cpp divides each unscaled frequency by these.
  static std::vector<float> compute_divisors(const RopeSpec& rope, const std::vector<float>& frequencies) {
    constexpr double kMaxDivisor = 1e30;
    std::vector<float> divisors;
    for (const float frequency : frequencies) {
      const double exponent = -2.0 * static_cast<double>(divisors.size()) / static_cast<double>(rope.get_dimension());
      divisors.push_back(static_cast<float>(frequency > 0 ? std::pow(rope.theta, exponent) / frequency : kMaxDivisor));
    }
    return divisors;
  }

  static bool has_uniform_divisor(const std::vector<float>& divisors, float expected) {
    return std::ranges::all_of(divisors, [&](float divisor) { return std::abs(divisor / expected - 1) < 1e-5; });
  }

  void add_divisors(const char* name, const std::vector<float>& divisors) {
    const gguf::TensorInfo tensor{name, {std::ssize(divisors)}};
    tensors_.add_tensor(tensor, [=] {
      return make_tensor<float>(tensor.get_layout(),
                                [&](std::span<float> values) { std::ranges::copy(divisors, values.begin()); });
    });
  }

  /// For an architecture in which sliding blocks have their own RoPE.
  void reject_scaled_sliding_rope() const {
    if (!config_.gguf.metadata.contains("rope.freq_base_swa")) return;
    for (const BlockSpec& block : config_.blocks) {
      const AttentionSpec& attention = *block.find_attention();
      if (attention.sliding_window &&
          !has_uniform_divisor(compute_divisors(attention.rope, attention.rope.frequencies), 1))
        throw InputError("llama.cpp's {} has no rope scaling in sliding blocks", config_.family.name);
    }
  }

  void add_rope() {
    const RopeSpec& rope = attention_.rope;
    if (rope.frequencies.empty()) return;
    reject_scaled_sliding_rope();
    set_uint32(".rope.dimension_count", rope.get_dimension());
    metadata_[architecture_name_ + ".rope.freq_base"] = static_cast<float>(rope.theta);
    if (rope.yarn) return add_yarn(rope);

    const std::vector<float> divisors = compute_divisors(rope, rope.frequencies);
    if (!rope.long_frequencies.empty()) {
      if (!config_.gguf.has_long_rope_factors) throw InputError("llama.cpp's {} has no LongRoPE", config_.family.name);
      set_rope_scaling("original_context_length", static_cast<std::uint32_t>(rope.original_context_length));
      set_rope_scaling("attn_factor", static_cast<float>(rope.scale));
      add_divisors("rope_factors_short.weight", divisors);
      add_divisors("rope_factors_long.weight", compute_divisors(rope, rope.long_frequencies));
    } else if (has_uniform_divisor(divisors, 1) && !config_.gguf.requires_rope_factors) {
      return;
    } else if (config_.gguf.has_rope_factors) {
      add_divisors("rope_freqs.weight", divisors);
    } else if (has_uniform_divisor(divisors, divisors.front())) {
      set_rope_scaling("type", std::string("linear"));
      set_rope_scaling("factor", divisors.front());
    } else {
      throw InputError("GGUF export does not support {} with this rope scaling", config_.family.name);
    }
  }

  /// Returns a tensor of the type that most weights of the blocks' linear layers have.
  const gguf::TensorInfo& find_most_common_type() const {
    std::map<std::uint32_t, std::int64_t> weight_counts;
    for (const gguf::TensorInfo& info : tensors_.infos) {
      if (info.name.starts_with("blk.") && tensors_.matrices.contains(info.name))
        weight_counts[info.get_tensor_type()] += std::ranges::fold_left(info.shape, std::int64_t{1}, std::multiplies());
    }
    const auto most_common =
        std::ranges::max_element(weight_counts, {}, [](const auto& entry) { return entry.second; });
    return *std::ranges::find(tensors_.infos, most_common->first, &gguf::TensorInfo::get_tensor_type);
  }

  /// Such as "SmolLM2-135M-Q4_K-81MB.gguf".
  std::string make_file_name(const std::string& model_name, std::uintmax_t byte_count) const {
    const gguf::TensorInfo& info = find_most_common_type();
    const char* float_name = info.float_type == DataType::f32   ? "f32"
                             : info.float_type == DataType::f16 ? "f16"
                                                                : "bf16";
    std::string type(info.format != nullptr ? info.format->name : float_name);
    std::ranges::transform(type, type.begin(), [](unsigned char character) { return std::toupper(character); });
    std::string name = fmt::format("{}-{}-{}MB.gguf", strip_directories(model_name), type,
                                   ceil_div(static_cast<std::int64_t>(byte_count), 1'000'000));
    std::ranges::replace(name, ' ', '-');
    return name;
  }

  const Model& model_;
  const ModelConfig& config_;
  const CompressedLayers& layers_;
  std::string architecture_name_;
  const AttentionSpec& attention_;
  gguf::Metadata metadata_;
  GgufTensors tensors_;
  ExportPlan plan_;
};

}  // namespace

ExportPlan plan_gguf(const Model& model, const CompressedLayers& layers, const ExportSettings& settings) {
  return GgufPlanner(model, layers).make_plan(settings);
}

}  // namespace espalier
