#pragma once

#include <filesystem>

#include "core/backend/backend.h"
#include "core/config/recipe.h"
#include "core/models/sam/config.h"

namespace espalier::sam {

/// A run's peak memory and disk usage. Requires a resolved recipe with `calibration.samples` set.
struct ResourceEstimate {
  std::int64_t host_bytes = 0;
  std::int64_t device_bytes = 0;     ///< VRAM on a GPU; added to `host_bytes` on the CPU.
  std::int64_t extra_gpu_bytes = 0;  ///< GPU only: weights in the compute dtype, and full logit matrices.
  std::int64_t run_bytes = 0;        ///< On disk.
  std::int64_t cache_bytes = 0;      ///< On disk, unless an earlier run calibrated on the same images.

  std::int64_t get_peak_bytes(const Backend& backend) const {
    return device_bytes + (backend.is_gpu() ? extra_gpu_bytes : host_bytes);
  }
};

ResourceEstimate estimate_resources(const ModelConfig& config, const Recipe& recipe);

/// If `is_calibrated`, the calibration statistics and the reference masks are both assumed to be cached.
double estimate_run_seconds(const ModelConfig& config, const Backend& backend, const Recipe& recipe,
                            int evaluation_image_count, bool is_calibrated);

/// Rejects a run that would not fit in memory, or on the file system of `directory`.
void require_resources(const ModelConfig& config, const Recipe& recipe, const Backend& backend,
                       const std::filesystem::path& directory);

}  // namespace espalier::sam
