#include "core/pipeline/llm/cost_estimates.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>

#include "core/backend/matmul.h"
#include "core/models/llm/generation.h"
#include "core/pipeline/llm/fisher.h"
#include "core/pipeline/llm/layer_plan.h"
#include "core/pipeline/llm/memory_plan.h"
#include "core/pipeline/llm/token_sequences.h"
#include "core/project/run_analysis.h"
#include "core/solvers/refined.h"

namespace espalier {
namespace {

std::int64_t count_calibration_tokens(const Recipe& recipe) {
  return std::int64_t{recipe.calibration.sample_count.value()} * recipe.calibration.sequence_length.value();
}

/// Estimates the token count without reading the text.
std::int64_t estimate_evaluation_tokens(const Recipe& recipe) {
  constexpr std::int64_t kSampleTextTokens = 4400;
  constexpr std::int64_t kDatasetTokens = 300'000;
  constexpr std::int64_t kBytesPerToken = 4;
  const EvaluationSpec& spec = recipe.evaluation;
  const std::int64_t sequence_length = spec.sequence_length.value();
  std::int64_t tokens = recipe.calibration.source.empty()
                            ? kSampleTextTokens
                            : spec.sample_count.value_or(kDefaultHeldOutCount) * sequence_length;
  if (!spec.source.empty() && spec.source != recipe.calibration.source) {
    std::error_code file_error;
    const auto bytes = static_cast<std::int64_t>(std::filesystem::file_size(spec.source, file_error));
    tokens = file_error ? kDatasetTokens : bytes / kBytesPerToken;
  }
  return std::min<std::int64_t>(tokens / sequence_length, spec.sample_count.value_or(std::numeric_limits<int>::max())) *
         sequence_length;
}

constexpr std::int64_t kLogitBuffers = 4;
/// Each token's id, and its four metrics in fp32 and in double.
constexpr std::int64_t kHostBytesPerEvaluatedToken = 80;

/// Device bytes: both models' hidden states, plus the larger of two blocks and the lm_head with its logits.
std::int64_t compute_evaluation_memory(const Model& model, const Backend& backend, std::int64_t token_count,
                                       std::int64_t logit_buffers) {
  const ModelConfig& config = model.get_config();
  const auto weight_bytes = static_cast<std::int64_t>(get_element_size(model.get_dtype()));
  const std::int64_t hidden_state_bytes =
      std::min(2 * kFloatBytes * token_count * config.get_state_width(), get_free_memory(backend.device) / 4);
  const std::int64_t block_bytes =
      2 * config.get_max_block_weight_count() * (weight_bytes + (backend.is_gpu() ? weight_bytes : kFloatBytes));
  const std::int64_t lm_head_bytes =
      config.vocab_size * config.embedding_dim * (weight_bytes + (backend.is_gpu() ? weight_bytes : 2 * kFloatBytes));
  const std::int64_t logit_bytes = logit_buffers * kFloatBytes * config.vocab_size *
                                   std::min(token_count, get_logits_chunk_size(backend, config.vocab_size));
  return hidden_state_bytes + std::max(block_bytes, lm_head_bytes + logit_bytes);
}

bool needs_generation(const Recipe& recipe, CacheStatus cache_status) {
  return recipe.calibration.source.empty() && !cache_status.has_calibration;
}

bool needs_fisher(const Recipe& recipe, CacheStatus cache_status) {
  return (get_method_info(recipe.method).needs_fisher || needs_fisher_for_formats(recipe)) &&
         !cache_status.has_statistics;
}

double estimate_layer_bytes(const PlannedLayer& layer, double value_bytes) {
  constexpr double kErrorCodeBytes = 1;
  constexpr double kQuantParamBytes = 3;
  const auto columns = static_cast<double>(layer.columns);
  if (layer.config.is_skipped()) return kFloatBytes * columns + 2.0 * kBytesPerDataset;
  double bytes_per_weight = kErrorCodeBytes + (layer.config.sparsity ? 1.0 / 8 : 0);
  if (const auto& scheme = layer.config.quant_scheme) {
    bytes_per_weight +=
        1 + kQuantParamBytes / (scheme->group_size == QuantScheme::kPerRow ? columns : scheme->group_size.value());
  } else {
    bytes_per_weight += (1 - layer.config.sparsity->fraction) * value_bytes;
  }
  return (bytes_per_weight * static_cast<double>(layer.rows) + 2 * kFloatBytes) * columns + 8.0 * kBytesPerDataset;
}

/// Entries in the inverse Fisher blocks of all layers, which are stored in bfloat16.
std::int64_t count_fisher_entries(const ModelConfig& config) {
  std::int64_t entries = 0;
  for (const BlockSpec& block : config.blocks) {
    for (std::size_t index = 0; index < block.get_group_count(); ++index) {
      for (const Projection& projection : block.get_group(index).projections) {
        for (const std::int64_t rows : get_fisher_block_sizes(block, index, projection)) entries += rows * rows;
      }
    }
  }
  return entries;
}

}  // namespace

CacheStatus get_cache_status(const std::filesystem::path& project_path, const std::string& model_name,
                             const Recipe& recipe, const Backend& backend) {
  CacheStatus cache_status;
  if (std::error_code file_error;
      !std::filesystem::is_regular_file(project_path, file_error) || std::filesystem::is_empty(project_path)) {
    return cache_status;
  }
  const Project project = Project::open(project_path);
  const std::string device_key = get_backend_key(backend);
  const auto has_same_data = [&](const RunRecord& run) {
    return run.model.name == model_name && run.recipe.calibration == recipe.calibration &&
           run.state != RunState::failed;
  };
  const auto has_statistics = [&](const RunRecord& run) {
    return has_same_data(run) && run.device_key == device_key &&
           (run.kind == ModelKind::sam || get_method_info(run.recipe.method).needs_fisher) &&
           run.state == RunState::done;
  };
  // `find_run` reads run headers until one matches, so it is called only when the result is needed.
  cache_status.has_calibration = recipe.calibration.source.empty() && project.find_run(has_same_data);
  const bool uses_statistics = get_method_info(recipe.method).needs_fisher || needs_fisher_for_formats(recipe) ||
                               !supports_model_kind(recipe.method, ModelKind::language);
  cache_status.has_statistics =
      uses_statistics && StatisticsCache::exists_in(project) && project.find_run(has_statistics);
  return cache_status;
}

std::int64_t estimate_disk_bytes(const Model& model, const Recipe& recipe, CacheStatus cache_status) {
  constexpr std::int64_t kBytesPerEvaluatedToken = 42;
  const ModelConfig& config = model.get_config();
  std::int64_t bytes =
      (count_calibration_tokens(recipe) + estimate_evaluation_tokens(recipe)) * std::int64_t{sizeof(std::int32_t)} +
      std::min<std::int64_t>(estimate_evaluation_tokens(recipe), EvaluationDetail::kMaxTokens) *
          kBytesPerEvaluatedToken;
  // An import stores about as much as a quantized run.
  const Recipe planned = recipe.method == Method::imported ? Recipe{.quantization = QuantScheme{}} : recipe;
  for (const PlannedLayer& layer : plan_compression(model, planned).layers) {
    bytes += std::llround(estimate_layer_bytes(layer, static_cast<double>(get_element_size(model.get_dtype()))));
    if (needs_fisher(recipe, cache_status))
      bytes += kFloatBytes * layer.rows + kSaliencyBins * std::int64_t{sizeof(std::int64_t)};
  }
  if (recipe.allocates_formats() || recipe.embedding_format != nullptr)
    bytes += (model.has_tied_lm_head() ? 1 : 2) * config.vocab_size * config.embedding_dim * 9 / 8;
  const std::int64_t embedding_fisher_bytes =
      2 * kFloatBytes * (config.embedding_dim * config.embedding_dim + config.vocab_size);
  return bytes + (needs_fisher(recipe, cache_status) ? 2 * count_fisher_entries(config) + embedding_fisher_bytes : 0);
}

std::int64_t compute_generation_memory(const Model& model, const Backend& backend, const Recipe& recipe) {
  const std::int64_t sequence_length = recipe.calibration.sequence_length.value();
  const std::int64_t batch_size = std::min<std::int64_t>(
      *recipe.calibration.sample_count, compute_generation_batch_size(model, backend, sequence_length));
  return compute_resident_bytes(model, backend) +
         batch_size * compute_kv_cache_bytes(model.get_config(), backend, sequence_length);
}

void require_evaluation_memory(const Model& model, const Backend& backend, std::int64_t token_count,
                               std::int64_t sequence_length) {
  constexpr std::string_view kHint = "evaluate on fewer or shorter sequences (--eval-count)";
  const std::int64_t chunk_tokens =
      std::min(token_count, get_sequences_per_chunk(backend, sequence_length) * sequence_length);
  const std::int64_t device_bytes = compute_evaluation_memory(model, backend, chunk_tokens, kLogitBuffers);
  const std::int64_t host_bytes = token_count * kHostBytesPerEvaluatedToken;
  if (backend.is_gpu()) require_memory(device_bytes, backend.device, kHint);
  require_memory(host_bytes + (backend.is_gpu() ? 0 : device_bytes), at::kCPU, kHint);
}

std::int64_t estimate_memory_bytes(const Model& model, const Backend& backend, const Recipe& recipe,
                                   CacheStatus cache_status) {
  const MemoryRequirements requirements = compute_memory_requirements(model.get_config(), backend, recipe);
  // Activations that do not fit on the GPU are offloaded to the host.
  std::int64_t peak_bytes = requirements.working_bytes + requirements.activation_bytes;
  if (backend.is_gpu())
    peak_bytes = std::max(requirements.working_bytes, std::min(peak_bytes, get_usable_memory(backend.device)));
  if (needs_generation(recipe, cache_status))
    peak_bytes = std::max(peak_bytes, compute_generation_memory(model, backend, recipe));
  if (const std::int64_t tokens = estimate_evaluation_tokens(recipe); tokens > 0) {
    // malloc seldom reuses a freed logit buffer, so the CPU holds more of them.
    const std::int64_t logit_buffers = (backend.is_gpu() ? 1 : 3) * kLogitBuffers;
    peak_bytes = std::max(peak_bytes, compute_evaluation_memory(model, backend, tokens, logit_buffers) +
                                          (backend.is_gpu() ? 0 : tokens * kHostBytesPerEvaluatedToken));
  }
  return kProcessBytes + peak_bytes;
}

double estimate_seconds(const Model& model, const Backend& backend, const Recipe& recipe, CacheStatus cache_status) {
  // Generation is bound by memory bandwidth: loading a weight takes as long as this many multiply-accumulates.
  constexpr double kMinEffectiveBatchSize = 24;
  const ModelConfig& config = model.get_config();
  const bool uses_fisher = get_method_info(recipe.method).needs_fisher;
  const auto sequence_length = static_cast<double>(recipe.calibration.sequence_length.value());

  const auto lm_head_macs = static_cast<double>(config.vocab_size * config.embedding_dim);
  // Sums over all blocks.
  auto forward_macs = static_cast<double>(config.get_macs_per_token());
  double hessian_entries = 0;
  double cholesky_macs = 0;
  double solver_macs = 0;
  for (const BlockSpec& block : config.blocks) {
    if (const AttentionSpec* attention = block.find_attention()) {
      forward_macs += sequence_length * static_cast<double>(attention->num_heads * attention->head_dim);
    }
    for (std::size_t index = 0; index < block.get_group_count(); ++index) {
      const LinearGroupSpec& group = block.get_group(index);
      const auto columns = static_cast<double>(group.in_features);
      hessian_entries += static_cast<double>(block.get_rows_per_token(index)) * columns * columns;
      cholesky_macs += std::max(1, group.expert_count) * columns * columns * columns;
      solver_macs += static_cast<double>(group.get_weight_count()) * columns;
    }
  }

  if (needs_fisher_for_formats(recipe))
    solver_macs += (model.has_tied_lm_head() ? 1 : 2) * lm_head_macs * static_cast<double>(config.embedding_dim);
  const double iteration_cost =
      uses_fisher
          ? 3 * ((recipe.sparsity ? kPruningIterations : 0) + (recipe.quantization ? kQuantizationIterations : 0))
          : 2;
  const double macs_per_token =
      (uses_fisher ? 2 * forward_macs + 1.5 * hessian_entries : forward_macs + hessian_entries / 2) +
      (recipe.expert_sparsity ? forward_macs : 0);
  double compute_dtype_macs =
      static_cast<double>(count_calibration_tokens(recipe)) * macs_per_token + iteration_cost * solver_macs;
  if (needs_fisher(recipe, cache_status)) {
    const auto sequence_count = static_cast<double>(get_fisher_sequence_count(
        config, backend, *recipe.calibration.sample_count, *recipe.calibration.sequence_length));
    compute_dtype_macs += sequence_count * sequence_length *
                          (4 * forward_macs + static_cast<double>(count_fisher_entries(config)) / 2 + 3 * lm_head_macs);
  }
  if (needs_generation(recipe, cache_status)) {
    compute_dtype_macs +=
        (*recipe.calibration.sample_count + kMinEffectiveBatchSize) * sequence_length * (forward_macs + lm_head_macs);
  }
  const double evaluation_macs =
      2 * static_cast<double>(estimate_evaluation_tokens(recipe)) * (forward_macs + lm_head_macs);
  double fp32_macs = (uses_fisher ? 3 : 1) * cholesky_macs + solver_macs;
  (backend.is_gpu() ? compute_dtype_macs : fp32_macs) += evaluation_macs;
  return estimate_matmul_seconds(backend, compute_dtype_macs, fp32_macs);
}

}  // namespace espalier
