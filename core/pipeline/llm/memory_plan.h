#pragma once

#include <cstdint>
#include <string_view>

#include "core/backend/backend.h"
#include "core/config/recipe.h"
#include "core/models/llm/model_config.h"

namespace espalier {

/// Device memory budgets, in bytes, of each `ActivationCache`. They affect tensor placement only, never results.
struct MemoryPlan {
  std::int64_t hidden_state_budget = 0;
  std::int64_t input_budget = 0;
};

struct MemoryRequirements {
  std::int64_t working_bytes = 0;  ///< Must fit on the device.
  std::int64_t cache_count = 0;  ///< Number of `ActivationCache`s, each holding `hidden_state_bytes` and `input_bytes`.
  std::int64_t hidden_state_bytes = 0;
  std::int64_t input_bytes = 0;
  std::int64_t activation_bytes = 0;  ///< Peak size of the activations, which can be offloaded to the host.
};

/// Peak bytes of solving `group`, or one of its experts.
std::int64_t estimate_solve_bytes(const LinearGroupSpec& group, bool uses_fisher);

MemoryRequirements compute_memory_requirements(const ModelConfig& config, const Backend& backend, const Recipe& recipe);

/// 7/8 of the free memory, to allow for allocator fragmentation.
std::int64_t get_usable_memory(at::Device gpu);

/// Throws InputError, with both sizes and `hint`, if `required_bytes` exceeds the free memory of `device`.
void require_memory(std::int64_t required_bytes, at::Device device, std::string_view hint);

/// Throws InputError, with the required and free sizes, if the run does not fit in memory.
MemoryPlan plan_memory(const ModelConfig& config, const Backend& backend, const Recipe& recipe);

/// Number of calibration sequences used by `estimate_fisher`. It affects results, so it is derived from a fixed byte
/// budget and not from the free memory.
std::int64_t get_fisher_sequence_count(const ModelConfig& config, const Backend& backend, std::int64_t sequence_count,
                                       std::int64_t sequence_length);

inline constexpr std::int64_t kFloatBytes = 4;

}  // namespace espalier
