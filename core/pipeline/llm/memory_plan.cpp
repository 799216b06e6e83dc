#include "core/pipeline/llm/memory_plan.h"

#include <algorithm>

#include "core/backend/concurrent_tasks.h"
#include "core/common/files.h"

namespace espalier {
namespace {

constexpr std::int64_t kStoredWeightBytes = 2;
constexpr std::int64_t kMinFisherSequenceCount = 16;

/// Per token: the features of a group's input, and those of its output.
std::pair<std::int64_t, std::int64_t> count_group_features(const BlockSpec& block, std::size_t group_index) {
  const LinearGroupSpec& group = block.get_group(group_index);
  const std::int64_t row_count = block.get_rows_per_token(group_index);
  if (group_index % 2 == 0) return {group.in_features, row_count * group.get_out_features()};
  return {row_count * group.in_features, group.get_out_features()};
}

/// Per token. With a reference model, experts also keep each token's error.
std::int64_t count_max_input_features(const ModelConfig& config, bool uses_fisher) {
  std::int64_t max_count = 0;
  for (const BlockSpec& block : config.blocks) {
    for (std::size_t index = 0; index < block.get_group_count(); ++index)
      max_count = std::max(max_count, count_group_features(block, index).first);
  }
  return max_count + (uses_fisher && config.get_expert_count() > 0 ? config.hidden_size : 0);
}

/// Peak bytes excluding cached activations: two blocks' weights, plus the larger of a solve and a chunk's forward pass.
std::int64_t estimate_working_bytes(const ModelConfig& config, const Backend& backend, std::int64_t chunk_tokens,
                                    bool uses_fisher) {
  std::int64_t peak_bytes = kFloatBytes * config.vocab_size * config.embedding_dim;
  for (const BlockSpec& block : config.blocks) {
    for (std::size_t index = 0; index < block.get_group_count(); ++index) {
      const LinearGroupSpec& group = block.get_group(index);
      const std::int64_t solve_bytes = estimate_solve_bytes(group, uses_fisher);
      const auto [input_features, output_features] = count_group_features(block, index);
      const std::int64_t forward_size = group.in_features * group.in_features +
                                        (uses_fisher ? 5 : 2) * chunk_tokens * (input_features + output_features);
      peak_bytes =
          std::max({peak_bytes, kFloatBytes * forward_size,
                    solve_bytes * get_task_concurrency(backend, std::max(1, group.expert_count), solve_bytes)});
    }
  }
  // The Fisher matrices are about as large as the weights, but experts have none of their own.
  const bool has_fisher_matrices = uses_fisher && config.get_expert_count() == 0;
  return peak_bytes + kFloatBytes * (has_fisher_matrices ? 2 : 1) * config.get_max_block_weight_count();
}

/// One bfloat16 checkpoint of the hidden states per block, plus the current hidden states in fp32.
std::int64_t get_fisher_bytes_per_sequence(const ModelConfig& config, std::int64_t sequence_length) {
  return sequence_length *
         (2 * config.get_residual_width() * config.get_block_count() + kFloatBytes * config.get_state_width());
}

}  // namespace

std::int64_t get_usable_memory(at::Device gpu) {
  return get_free_memory(gpu) / 8 * 7;
}

void require_memory(std::int64_t required_bytes, at::Device device, std::string_view hint) {
  const std::int64_t available_bytes = get_free_memory(device);
  if (required_bytes <= available_bytes) return;
  throw InputError("this run needs about {} of {} memory, and {} is free; {}", format_byte_size(required_bytes),
                   device.is_cpu() ? "host" : "GPU", format_byte_size(available_bytes), hint);
}

std::int64_t estimate_solve_bytes(const LinearGroupSpec& group, bool uses_fisher) {
  const std::int64_t weight_count = group.get_out_features() * group.in_features;
  const std::int64_t hessian_size = group.in_features * group.in_features;
  const std::int64_t max_layer_size =
      std::ranges::max(group.projections | std::views::transform(&Projection::out_features)) * group.in_features;
  const std::int64_t cholesky_peak = uses_fisher ? 8 * hessian_size + 2 * weight_count : 4 * hessian_size;
  const std::int64_t obs_peak =
      uses_fisher ? 6 * hessian_size + 4 * weight_count + 16 * max_layer_size : 2 * hessian_size + 8 * weight_count;
  return kFloatBytes * std::max(cholesky_peak, obs_peak);
}

MemoryRequirements compute_memory_requirements(const ModelConfig& config, const Backend& backend,
                                               const Recipe& recipe) {
  const std::int64_t sequence_count = recipe.calibration.sample_count.value();
  const std::int64_t sequence_length = recipe.calibration.sequence_length.value();
  const bool uses_fisher = get_method_info(recipe.method).needs_fisher;
  const std::int64_t max_input_features = count_max_input_features(config, uses_fisher);
  const auto element_bytes = static_cast<std::int64_t>(c10::elementSize(backend.compute_dtype));
  MemoryRequirements requirements{
      .working_bytes = estimate_working_bytes(
          config, backend,
          std::min(sequence_count, get_sequences_per_chunk(backend, sequence_length)) * sequence_length, uses_fisher),
      .cache_count = uses_fisher ? 2 : 1,
      .hidden_state_bytes = sequence_count * sequence_length * config.get_state_width() * kFloatBytes,
      .input_bytes = sequence_count * sequence_length * max_input_features * element_bytes};
  // A block's solved layers are held in compute_dtype, and also in their stored format until they are written.
  requirements.working_bytes += config.get_max_block_weight_count() * (element_bytes + kStoredWeightBytes);
  const std::int64_t fisher_bytes = uses_fisher || needs_fisher_for_formats(recipe)
                                        ? get_fisher_sequence_count(config, backend, sequence_count, sequence_length) *
                                              get_fisher_bytes_per_sequence(config, sequence_length)
                                        : 0;
  // The heap does not release the buffers of the first group's smaller inputs.
  const std::int64_t fragmented_bytes =
      backend.is_gpu() ? 0 : sequence_count * sequence_length * config.hidden_size * element_bytes;
  requirements.activation_bytes = std::max(
      requirements.cache_count * (requirements.hidden_state_bytes + requirements.input_bytes + fragmented_bytes),
      fisher_bytes);
  return requirements;
}

MemoryPlan plan_memory(const ModelConfig& config, const Backend& backend, const Recipe& recipe) {
  constexpr std::string_view kReduceCalibrationHint = "use fewer or shorter calibration sequences";
  const auto [working_bytes, cache_count, hidden_state_bytes, input_bytes, activation_bytes] =
      compute_memory_requirements(config, backend, recipe);
  const bool uses_fisher = get_method_info(recipe.method).needs_fisher;
  if (!backend.is_gpu()) {
    require_memory(working_bytes + activation_bytes, at::kCPU, kReduceCalibrationHint);
    // With a zero budget, activations are kept in reused host buffers, which avoids heap fragmentation.
    return {};
  }

  require_memory(working_bytes, backend.device,
                 uses_fisher ? "free GPU memory, or use sparsegpt or gptq, which need less"
                             : "free GPU memory, or use the device cpu");
  const std::int64_t available_bytes = std::max<std::int64_t>(0, get_usable_memory(backend.device) - working_bytes);
  // Torch rounds each pinned-memory allocation up to a power of two.
  require_memory(2 * (activation_bytes - available_bytes), at::kCPU, kReduceCalibrationHint);
  const std::int64_t hidden_state_budget = std::min(hidden_state_bytes, available_bytes / cache_count);
  return {hidden_state_budget, available_bytes / cache_count - hidden_state_budget};
}

std::int64_t get_fisher_sequence_count(const ModelConfig& config, const Backend& backend, std::int64_t sequence_count,
                                       std::int64_t sequence_length) {
  const std::int64_t budget = std::int64_t{backend.is_gpu() ? 16 : 2} << 30;
  const std::int64_t max_count = std::max(sequence_count / 4, std::min(sequence_count, kMinFisherSequenceCount));
  return std::clamp<std::int64_t>(budget / get_fisher_bytes_per_sequence(config, sequence_length), 1, max_count);
}

}  // namespace espalier
