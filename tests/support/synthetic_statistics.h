#pragma once

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "core/project/sam_statistics.h"

namespace espalier::test {

/// Returns `count` samples; sample i is drawn from N(modes[i % modes.size()], 1).
inline std::vector<float> sample_gaussian_mixture(const std::vector<float>& modes, int count = 20'000) {
  std::mt19937 rng(1);
  std::normal_distribution<float> noise;
  std::vector<float> samples(count);
  for (int i = 0; i < count; ++i) samples[i] = modes[i % modes.size()] + noise(rng);
  return samples;
}

inline ActivationDistribution make_activation_distribution(const std::vector<float>& modes) {
  ActivationDistribution distribution{.density = estimate_density(sample_gaussian_mixture(modes)),
                                      .channel_means = sample_gaussian_mixture(modes, 48)};
  for (const float mean : distribution.channel_means) {
    distribution.channel_mins.push_back(mean - 2);
    distribution.channel_maxes.push_back(mean + 2);
  }
  const double scale = (distribution.density.high - distribution.density.low) / 15;
  distribution.quant_params =
      UniformQuantParams{.scale = scale, .zero_point = std::round(-distribution.density.low / scale), .bits = 4};
  return distribution;
}

inline AttentionRecord make_synthetic_attention(const std::string& name, AttentionKind kind,
                                                const std::vector<float>& modes) {
  return {.name = name,
          .kind = kind,
          .is_transformed = modes.size() == 2,
          .keys_before = make_activation_distribution(modes),
          .keys_after = make_activation_distribution({modes.back()}),
          .queries_before = make_activation_distribution({-1, 2}),
          .queries_after = {.density = make_activation_distribution({1}).density},
          .probability_histogram = std::vector<float>(50, 0.02F),
          .bits = 4,
          .tau = 2,
          .scale = 0.5,
          .tau_candidates = {{1, 0.3}, {2, 0.01 * static_cast<double>(modes.size())}, {4, 0.2}}};
}

/// With the default thresholds, only the second attention is bimodal. The third has a second peak below the height
/// threshold, and the fourth has three peaks.
inline QuantizerStatistics make_synthetic_statistics() {
  std::vector<float> unbalanced_modes(19, -8);
  unbalanced_modes.push_back(8);
  return {.attentions = {make_synthetic_attention("encoder.0.attn", AttentionKind::encoder, {0}),
                         make_synthetic_attention("decoder.0.cross", AttentionKind::token_to_image, {-8, 8}),
                         make_synthetic_attention("decoder.1.self", AttentionKind::token_self, unbalanced_modes),
                         make_synthetic_attention("decoder.1.back", AttentionKind::image_to_token, {-8, -8, 0, 8, 8})},
          .quantizers = {{"encoder.0.attn.k", "weights", 4, 0.001},
                         {"decoder.1.self", "keys", 6, 0.4},
                         {"decoder.0.cross.k", "input", 8, 0.02}},
          .bit_operation_ratio = 21.5};
}

}  // namespace espalier::test
