#include "core/pipeline/sam/resource_estimate.h"

#include "core/backend/matmul.h"
#include "core/common/files.h"
#include "core/pipeline/llm/cost_estimates.h"
#include "core/pipeline/llm/memory_plan.h"
#include "core/pipeline/sam/calibration.h"
#include "core/pipeline/sam/settings.h"

namespace espalier::sam {

ResourceEstimate estimate_resources(const ModelConfig& config, const Recipe& recipe) {
  constexpr std::int64_t kSampledAttentionBytes = 1 << 27;
  constexpr std::int64_t kMaxSampledWindows = 32;
  constexpr std::int64_t kPromptsPerImage = 2 * kPromptsPerKind;
  /// The weight code, the error heatmap code, and the original weight in fp16.
  constexpr std::int64_t kStoredBytesPerWeight = 4;
  /// The hidden states, their layer norm, qkv before and after window partitioning, and their quantized copies.
  constexpr std::int64_t kLiveActivationCount = 24;

  const std::int64_t patch_count = config.grid_size * config.grid_size;
  const std::int64_t image_count = recipe.calibration.sample_count.value();
  const std::int64_t hidden_states_bytes = patch_count * config.encoder.front().layers.front().columns * kFloatBytes;
  ResourceEstimate estimate{.device_bytes = hidden_states_bytes *
                                            (kLiveActivationCount +
                                             (get_method_info(recipe.method).is_gradient_based ? 4 * image_count : 0))};
  std::int64_t weight_count = 0;
  std::int64_t statistics_bytes = 0;
  for (const Sublayer& sublayer : config.get_sublayers()) {
    const std::int64_t pass_count = image_count * (sublayer.in_encoder ? 1 : kPromptsPerImage);
    // Decoder rows are sampled once for box prompts and once for click prompts.
    const std::int64_t max_rows = kSampleRows * (sublayer.in_encoder ? 1 : 2);
    const auto count_sampled_rows = [&](const Layer& layer) {
      return std::min(max_rows, pass_count * config.get_token_count(layer));
    };
    for (const Layer& layer : sublayer.layers) {
      weight_count += layer.rows * layer.columns;

      statistics_bytes +=
          (layer.columns + count_sampled_rows(layer)) * layer.columns * kFloatBytes + 6 * kBytesPerDataset;
    }
    if (sublayer.kind != SublayerKind::attention) continue;
    const std::int64_t inner_dim = sublayer.layers.back().columns;
    const std::int64_t key_count = config.get_key_count(sublayer);
    const std::int64_t window_count =
        std::min(kMaxSampledWindows, sublayer.in_encoder ? pass_count * patch_count / key_count : pass_count);
    statistics_bytes +=
        std::min(kSampledAttentionBytes, 2 * window_count * key_count * inner_dim * kFloatBytes) +
        (count_sampled_rows(sublayer.layers[kQueries]) + 2 * count_sampled_rows(sublayer.layers[kKeys])) * inner_dim *
            kFloatBytes +
        (4 * window_count + 10) * kBytesPerDataset;
  }
  estimate.host_bytes = weight_count * kFloatBytes * 2;
  estimate.device_bytes += weight_count * kFloatBytes + statistics_bytes;
  estimate.extra_gpu_bytes = weight_count * 2 + (std::int64_t{1} << 30);
  estimate.run_bytes = weight_count * kStoredBytesPerWeight;
  estimate.cache_bytes = statistics_bytes;
  return estimate;
}

double estimate_run_seconds(const ModelConfig& config, const Backend& backend, const Recipe& recipe,
                            int evaluation_image_count, bool is_calibrated) {
  // Relative to a language model: accounts for window padding, fake quantization and statistics collection.
  constexpr double kEfficiency = 0.75;
  constexpr double kSolverCubicFactor = 5;
  constexpr double kRowsPerStep = 2048;
  // GPU time is dominated by the launch latency of many small kernels.
  constexpr double kGpuSecondsPerImage = 0.35;
  constexpr double kGpuSecondsPerLayer = 0.1;

  const int image_count = recipe.calibration.sample_count.value();
  double forward_macs = 0;
  double covariance_macs = 0;
  double fp32_macs = 0;
  int layer_count = 0;
  for (const Sublayer& sublayer : config.get_sublayers()) {
    if (sublayer.kind == SublayerKind::attention)
      forward_macs += 2 * static_cast<double>(config.count_attention_macs(sublayer));
    for (const Layer& layer : sublayer.layers) {
      const auto token_count = static_cast<double>(config.get_token_count(layer));
      const auto weight_count = static_cast<double>(layer.rows * layer.columns);
      const auto columns = static_cast<double>(layer.columns);
      forward_macs += token_count * weight_count;
      covariance_macs += token_count * std::min(1.0, get_covariance_fraction(image_count)) * columns * columns / 2;
      fp32_macs += kSolverCubicFactor * columns * columns * columns;
      if (get_method_info(recipe.method).is_gradient_based)
        fp32_macs += kRowsPerStep * recipe.sam.step_count.value() * weight_count;
      ++layer_count;
    }
  }
  const int reconstruction_passes = get_method_info(recipe.method).is_gradient_based ? 2 * image_count : 0;
  const int calibration_passes = is_calibrated ? 0 : image_count;
  const int reference_passes = is_calibrated ? 0 : evaluation_image_count;
  const double compute_dtype_macs =
      (reconstruction_passes + calibration_passes + evaluation_image_count) * forward_macs +
      calibration_passes * covariance_macs;
  fp32_macs += reference_passes * forward_macs;
  const double launch_seconds =
      kGpuSecondsPerImage * (reconstruction_passes + calibration_passes + evaluation_image_count + reference_passes) +
      kGpuSecondsPerLayer * layer_count;
  return estimate_matmul_seconds(backend, compute_dtype_macs, fp32_macs) / kEfficiency +
         (backend.is_gpu() ? launch_seconds : 0);
}

void require_resources(const ModelConfig& config, const Recipe& recipe, const Backend& backend,
                       const std::filesystem::path& directory) {
  const ResourceEstimate estimate = estimate_resources(config, recipe);
  require_memory(
      estimate.get_peak_bytes(backend), backend.device,
      get_method_info(recipe.method).is_gradient_based ? "use fewer calibration images" : "free some memory");
  require_disk_space(directory, estimate.run_bytes + estimate.cache_bytes);
}

}  // namespace espalier::sam
