#include <set>

#include "core/common/numbers.h"
#include "core/models/llm/family.h"

/// Qwen3.5 and Qwen4, in which most blocks have a Gated DeltaNet instead of attention.
namespace espalier::families {
namespace {

/// Prepends `count` parts that keep their order, and splits each part of `order` into `part_size`.
Permutation prepend_identity(std::int64_t count, const Permutation& order, std::int64_t part_size) {
  Permutation result(std::from_range, std::views::iota(std::int64_t{0}, count));
  for (const std::int64_t part : order)
    result.append_range(std::views::iota(count + part * part_size, count + (part + 1) * part_size));
  return result;
}

SublayerSpec make_delta_net(const ConfigReader& config_json, Activation activation) {
  constexpr std::int64_t kMaxHeadSize = 1024;
  const std::int64_t hidden_size = config_json.get_size("hidden_size");
  DeltaNetSpec spec{config_json.get_size("linear_num_key_heads", 16, kMaxHeadSize),
                    config_json.get_size("linear_num_value_heads", 32, kMaxHeadSize),
                    config_json.get_size("linear_key_head_dim", 128, kMaxHeadSize),
                    config_json.get_size("linear_value_head_dim", 128, kMaxHeadSize), activation};
  const std::int64_t head_count = spec.num_value_heads;
  if (head_count % spec.num_key_heads != 0) {
    throw InputError("config.json: \"linear_num_value_heads\" ({}) is not a multiple of \"linear_num_key_heads\" ({})",
                     head_count, spec.num_key_heads);
  }
  const std::int64_t key_dim = spec.num_key_heads * spec.key_head_dim;
  const std::int64_t value_dim = head_count * spec.value_head_dim;
  // transformers keeps the value heads of one key head adjacent, whereas llama.cpp cycles through the key heads.
  const Permutation head_order = make_transposition(spec.num_key_heads, head_count / spec.num_key_heads);
  const Permutation channel_order = prepend_identity(2 * key_dim, head_order, spec.value_head_dim);

  spec.convolution = {"linear_attn.conv1d.weight",
                      {2 * key_dim + value_dim, 1, config_json.get_size("linear_conv_kernel_dim", 4)},
                      "ssm_conv1d.weight",
                      channel_order};
  spec.write_strength_projection = {
      "linear_attn.in_proj_b.weight", {head_count, hidden_size}, "ssm_beta.weight", head_order};
  spec.time_step_projection = {
      "linear_attn.in_proj_a.weight", {head_count, hidden_size}, "ssm_alpha.weight", head_order};
  spec.time_step_bias = {"linear_attn.dt_bias", {head_count}, "ssm_dt.bias", head_order};
  spec.log_decay_rates = {
      "linear_attn.A_log", {head_count}, "ssm_a", head_order, ParameterSpec::GgufConversion::negate_exp};
  spec.output_norm = {"linear_attn.norm.weight", {spec.value_head_dim}, "ssm_norm.weight"};

  Projection qkv = make_projection("linear_attn.in_proj_qkv", 2 * key_dim + value_dim, false, "attn_qkv");
  Projection gate = make_projection("linear_attn.in_proj_z", value_dim, false, "attn_gate");
  Projection output = make_projection("linear_attn.out_proj", hidden_size, false, "ssm_out");
  qkv.gguf_row_order = channel_order;
  gate.gguf_row_order = output.gguf_column_order = head_order;
  gate.is_gate = true;
  return {.norm = {"input_layernorm", "attn_norm", hidden_size},
          .input = {{qkv, gate}, hidden_size},
          .operation = spec,
          .output = {{output}, value_dim}};
}

std::vector<SublayerSpec> make_hybrid_mlp(const ConfigReader& config_json, Activation activation, bool has_experts) {
  const std::int64_t hidden_size = config_json.get_size("hidden_size");
  if (!has_experts) return {make_gated_mlp(activation, hidden_size, config_json.get_size("intermediate_size"))};
  // The experts come last, so that they can offset the shared expert's error.
  SublayerSpec shared =
      make_gated_mlp(activation, hidden_size, config_json.get_size("shared_expert_intermediate_size"),
                     {.prefix = "mlp.shared_expert.", .label_prefix = "shared_expert.", .gguf_suffix = "_shexp"});
  std::get<MlpSpec>(shared.operation).output_gate = {
      "mlp.shared_expert_gate.weight", {1, hidden_size}, "ffn_gate_inp_shexp.weight"};
  SublayerSpec routed = make_moe(config_json, activation, {.intermediate_size_key = "moe_intermediate_size"});
  routed.is_parallel = true;
  return {shared, routed};
}

void set_delta_net_metadata(ModelConfig& config, const DeltaNetSpec& spec, const std::vector<bool>& is_linear) {
  const std::optional<std::uint32_t> period = find_period(is_linear);
  require_for_gguf(config, period.has_value(), "requires attention blocks at a fixed interval");
  require_for_gguf(config, spec.key_head_dim == spec.value_head_dim,
                   "requires equal linear_key_head_dim and linear_value_head_dim");
  require_for_gguf(config, spec.activation == Activation::silu, "supports only SiLU");
  // Text has the same position in the first three sections, so any sizes of them give the same rotation.
  config.gguf.metadata = {{"full_attention_interval", period.value_or(0)},
                          {"rope.dimension_sections", std::vector<std::int32_t>{11, 11, 10, 0}}};
  for (const auto& [key, size] :
       {std::pair("ssm.conv_kernel", spec.convolution.shape.back()), std::pair("ssm.state_size", spec.key_head_dim),
        std::pair("ssm.group_count", spec.num_key_heads), std::pair("ssm.time_step_rank", spec.num_value_heads),
        std::pair("ssm.inner_size", spec.num_value_heads * spec.value_head_dim)}) {
    config.gguf.metadata[key] = static_cast<std::uint32_t>(size);
  }
}

template <bool kHasExperts>
ModelConfig parse_qwen3_5_config(const ConfigReader& config_json) {
  ModelConfig config = read_llama_globals(config_json);
  config.has_zero_centered_norms = true;
  const Activation activation = parse_activation(config_json.get<std::string>("hidden_act", "silu"));
  const bool has_bias = config_json.get<bool>("attention_bias", false);
  AttentionSpec attention = read_llama_attention(config_json);
  attention.layout = AttentionSpec::Layout::gated_queries;
  attention.rope =
      read_rope(config_json, attention.head_dim, {.has_partial_rotation = true, .has_multimodal_sections = true});
  const SublayerSpec attention_sublayer = make_llama_attention(
      attention, config.hidden_size, {.has_qkv_bias = has_bias, .has_output_bias = has_bias, .has_qk_norm = true});
  const SublayerSpec delta_net = make_delta_net(config_json, activation);
  std::vector<SublayerSpec> mlp = make_hybrid_mlp(config_json, activation, kHasExperts);
  for (SublayerSpec& sublayer : mlp) sublayer.norm.gguf_name = "post_attention_norm";

  const std::vector<bool> is_linear =
      read_layer_types(config_json, "linear_attention", config_json.get_size("full_attention_interval", 4),
                       {"full_attention", "indexed_attention"});
  for (const bool has_delta_net : is_linear)
    config.blocks.emplace_back(std::vector{has_delta_net ? delta_net : attention_sublayer}).sublayers.append_range(mlp);
  set_delta_net_metadata(config, std::get<DeltaNetSpec>(delta_net.operation), is_linear);
  require_for_gguf(config, !has_bias, "has no attention biases");
  if (kHasExperts) {
    config.gguf.metadata["expert_shared_feed_forward_length"] =
        static_cast<std::uint32_t>(mlp.front().output.in_features);
  }
  return config;
}

std::int64_t find_next_prime(std::int64_t number) {
  const auto is_prime = [](std::int64_t candidate) {
    for (std::int64_t divisor = 2; divisor * divisor <= candidate; ++divisor) {
      if (candidate % divisor == 0) return false;
    }
    return candidate > 1;
  };
  return *std::ranges::find_if(std::views::iota(number + 1), is_prime);
}

/// The heads of all n-gram embeddings have consecutive primes as their sizes. Advances `last_head_size`.
NgramEmbeddingSpec make_ngram_embedding(const ConfigReader& config_json, const ModelConfig& config,
                                        std::int64_t& last_head_size) {
  using enum ParameterSpec::Storage;
  constexpr std::int64_t kMaxFactor = 32;
  const std::int64_t ngram_size = config_json.get_size("ngram_size", 3, kMaxFactor);
  const std::int64_t head_count = (ngram_size - 1) * config_json.get_size("heads_per_ngram", 8, kMaxFactor);
  const std::int64_t feature_count = config_json.get_size("ple_embed_dim", config.hidden_size);
  if (head_count == 0 || feature_count % head_count != 0) {
    throw InputError("config.json: \"ple_embed_dim\" ({}) is not a multiple of the {} n-gram heads", feature_count,
                     head_count);
  }
  std::int64_t row_count = 0;
  for (std::int64_t head = 0; head < head_count; ++head) row_count += last_head_size = find_next_prime(last_head_size);
  const std::int64_t alignment = config_json.get_size("make_ngram_vocab_size_divisible_by", 128);
  const auto eos_tokens = config_json.get<nlohmann::json>("eos_token_id");
  if (eos_tokens.empty() || !eos_tokens.front().is_number_integer())
    throw InputError("config.json: \"eos_token_id\" must be a token id or a list of them");

  const std::int64_t width = config.get_residual_width();
  const auto make_buffer = [](const std::string& name, std::int64_t size) {
    return ParameterSpec{.name = "ple.ple_embedding." + name, .shape = {size}, .storage = integer};
  };
  return {.ngram_size = ngram_size,
          .boundary_token = eos_tokens.front(),
          .table = {.name = "ple.ple_embedding.ngram_embedding.weight",
                    .shape = {ceil_div(row_count, alignment) * alignment, feature_count / head_count},
                    .storage = sharded},
          .multipliers = make_buffer("layer_multipliers", ngram_size),
          .head_sizes = make_buffer("ngram_heads_vocab_sizes", head_count),
          .head_offsets = make_buffer("ngram_heads_offsets", head_count),
          .key_projection = {"ple.key_proj.weight", {width, feature_count}},
          .value_projection = {"ple.value_proj.weight", {config.hidden_size, feature_count}},
          .convolution = {"ple.conv1d.weight", {width, 1, config_json.get_size("ple_conv_kernel_size", 4)}},
          .key_norm = {.module_name = "ple.norm_key", .feature_count = width},
          .query_norm = {.module_name = "ple.norm_query", .feature_count = width},
          .convolution_norm = {.module_name = "ple.norm_conv", .feature_count = width}};
}

void add_ngram_embeddings(const ConfigReader& config_json, ModelConfig& config) {
  std::int64_t last_head_size = config_json.get_size("ngram_vocab_size_base", 20'000'000, 1 << 30) - 1;
  for (const int number : config_json.get<std::set<int>>("ple_layer_ids", std::set<int>())) {
    if (number < 1 || number > config.get_block_count()) {
      throw InputError("config.json: \"ple_layer_ids\" has {}, and must be from 1 to {}", number,
                       config.get_block_count());
    }
    config.blocks[number - 1].ngram_embedding = make_ngram_embedding(config_json, config, last_head_size);
  }
}

template <bool kHasExperts>
ModelConfig parse_qwen4_config(const ConfigReader& config_json) {
  constexpr std::int64_t kMaxStreamCount = 64;
  ModelConfig config = parse_qwen3_5_config<kHasExperts>(config_json);
  GatedResidualSpec residual{.stream_count = config_json.get_size("hc_count", 4, kMaxStreamCount),
                             .hidden_size = config.hidden_size,
                             .rank = config_json.get_size("hc_lowrank", 320)};
  const Activation gate_activation = parse_activation(
      config_json.get<std::string>("output_gate_type", config_json.get<std::string>("hidden_act", "silu")));
  for (BlockSpec& block : config.blocks) {
    block.inert_prefixes = {"self_attn.indexer."};
    for (SublayerSpec& sublayer : block.sublayers) {
      residual.module_name = &sublayer == &block.sublayers.front() ? "attn_hyper_connection" : "mlp_hyper_connection";
      sublayer.gated_residual = residual;
      sublayer.norm = {};
      if (auto* delta_net = std::get_if<DeltaNetSpec>(&sublayer.operation))
        delta_net->gate_activation = gate_activation;
      if (auto* moe = std::get_if<MoeSpec>(&sublayer.operation))
        moe->normalizes_weights = config_json.get<bool>("norm_topk_prob", true);
    }
  }
  residual.module_name = "hyper_connection_mixer";
  residual.has_write_gates = false;
  config.stream_mixer = residual;
  config.module_names.final_norm.clear();
  if (kHasExperts) add_ngram_embeddings(config_json, config);

  if (const std::int64_t budget = config_json.get_size("indexer_budget", 2048); budget < config.context_length) {
    config.context_length = static_cast<int>(budget);
    config.context_limit_reason =
        "Qwen4's attention indexer drops keys in sequences longer than indexer_budget, which is not implemented";
  }
  return config;
}

}  // namespace

std::vector<ModelFamily> list_qwen_hybrid_families() {
  return {{.name = "Qwen3.5",
           .model_type = "qwen3_5_text",
           .model_class = "Qwen3_5ForCausalLM",
           .parse_config = parse_qwen3_5_config<false>,
           .gguf_architecture = "qwen35",
           .config_defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
               "partial_rotary_factor": 0.25})",
           .wrapper_type = "qwen3_5",
           .wrapper_class = "Qwen3_5ForConditionalGeneration"},
          {.name = "Qwen3.5-MoE",
           .model_type = "qwen3_5_moe_text",
           .model_class = "Qwen3_5MoeForCausalLM",
           .parse_config = parse_qwen3_5_config<true>,
           .gguf_architecture = "qwen35moe",
           .config_defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
               "partial_rotary_factor": 0.25, "num_experts_per_tok": 8})",
           .wrapper_type = "qwen3_5_moe",
           .wrapper_class = "Qwen3_5MoeForConditionalGeneration"},
          {.name = "Qwen4",
           .model_type = "qwen4_text",
           .model_class = "Qwen4ForCausalLM",
           .parse_config = parse_qwen4_config<false>,
           .config_defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768})",
           .wrapper_type = "qwen4",
           .wrapper_class = "Qwen4ForConditionalGeneration"},
          {.name = "Qwen4-MoE",
           .model_type = "qwen4_moe_text",
           .model_class = "Qwen4MoeForCausalLM",
           .parse_config = parse_qwen4_config<true>,
           .config_defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
               "num_experts_per_tok": 10})",
           .wrapper_type = "qwen4_moe",
           .wrapper_class = "Qwen4MoeForConditionalGeneration"}};
}

}  // namespace espalier::families
