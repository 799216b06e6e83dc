#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "core/backend/backend.h"
#include "core/config/recipe.h"
#include "core/models/llm/model.h"

/// Estimates of a run's disk, memory and time costs. `recipe` must have its defaults resolved.
namespace espalier {

/// Baseline memory of the process: LibTorch's pages and the allocator's cache.
inline constexpr std::int64_t kProcessBytes = 430'000'000;
/// HDF5 metadata overhead per tensor.
inline constexpr std::int64_t kBytesPerDataset = 500;

/// Which results of the project's earlier runs this run can reuse.
struct CacheStatus {
  bool has_calibration = false;
  bool has_statistics = false;
};

/// `project_path` need not exist. The model is matched by `model_name`, so no weights are read.
CacheStatus get_cache_status(const std::filesystem::path& project_path, const std::string& model_name,
                             const Recipe& recipe, const Backend& backend);

std::int64_t estimate_disk_bytes(const Model& model, const Recipe& recipe, CacheStatus cache_status);

std::int64_t compute_generation_memory(const Model& model, const Backend& backend, const Recipe& recipe);
/// Throws InputError if evaluating `token_count` tokens, in sequences of `sequence_length`, does not fit in memory.
void require_evaluation_memory(const Model& model, const Backend& backend, std::int64_t token_count,
                               std::int64_t sequence_length);

/// The peak over calibration data generation, compression and evaluation.
std::int64_t estimate_memory_bytes(const Model& model, const Backend& backend, const Recipe& recipe,
                                   CacheStatus cache_status);

/// Estimated from the run's multiply-accumulate count and the device's measured matmul throughput.
double estimate_seconds(const Model& model, const Backend& backend, const Recipe& recipe, CacheStatus cache_status);

}  // namespace espalier
