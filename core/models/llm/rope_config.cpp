#include "core/models/llm/rope_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/models/config_reader.h"

namespace espalier {
namespace {

constexpr const char* kOriginalLengthKey = "original_max_position_embeddings";

/// Llama 3 divides low frequencies by "factor", keeps high frequencies, and interpolates between them.
double compute_llama3_multiplier(const ConfigReader& rope, double frequency) {
  const double rotation_count = rope.get_positive(kOriginalLengthKey) * frequency / (2 * std::numbers::pi);
  const double low = rope.get_positive("low_freq_factor");
  const double interpolation_weight =
      std::clamp((rotation_count - low) / (rope.get_positive("high_freq_factor") - low), 0.0, 1.0);
  return std::lerp(1 / rope.get_positive("factor"), 1.0, interpolation_weight);
}

/// YaRN interpolates linearly over the channel pairs, between those that complete `beta_fast` and `beta_slow` rotations
/// within the original context length.
double compute_yarn_multiplier(const RopeSpec& spec, double dimension, double pair_index) {
  const YarnConfig& yarn = spec.yarn.value();
  const auto find_pair = [&](double rotation_count) {
    return dimension * std::log(spec.original_context_length / (2 * std::numbers::pi * rotation_count)) /
           (2 * std::log(spec.theta));
  };
  const double fast_pair = find_pair(yarn.beta_fast);
  const double slow_pair = find_pair(yarn.beta_slow);
  const double low = std::max(yarn.truncates ? std::floor(fast_pair) : fast_pair, 0.0);
  const double high = std::min(yarn.truncates ? std::ceil(slow_pair) : slow_pair, dimension - 1);
  return std::lerp(1.0, 1 / yarn.factor, std::clamp((pair_index - low) / (high == low ? 0.001 : high - low), 0.0, 1.0));
}

/// `get_multiplier` maps a pair's index and unscaled frequency to the factor of that frequency.
std::vector<float> compute_frequencies(double theta, std::int64_t dimension, const auto& get_multiplier) {
  std::vector<float> frequencies;
  for (std::int64_t channel = 0; channel < dimension; channel += 2) {
    const double frequency = std::pow(theta, -static_cast<double>(channel) / static_cast<double>(dimension));
    frequencies.push_back(static_cast<float>(frequency * get_multiplier(channel / 2, frequency)));
  }
  return frequencies;
}

void read_yarn(const ConfigReader& rope, double factor, std::int64_t dimension, RopeSpec& spec) {
  const YarnConfig& yarn =
      spec.yarn.emplace(factor, rope.get_positive("beta_fast", YarnConfig{}.beta_fast),
                        rope.get_positive("beta_slow", YarnConfig{}.beta_slow), rope.get<bool>("truncate", true));
  const auto mscale = rope.get<double>("mscale", 0);
  const auto mscale_all_dim = rope.get<double>("mscale_all_dim", 0);
  spec.scale =
      rope.get_positive("attention_factor", mscale != 0 && mscale_all_dim != 0
                                                ? yarn.compute_scale(mscale) / yarn.compute_scale(mscale_all_dim)
                                                : yarn.compute_scale());
  spec.frequencies = compute_frequencies(spec.theta, dimension, [&](std::int64_t pair_index, double /*frequency*/) {
    return compute_yarn_multiplier(spec, static_cast<double>(dimension), static_cast<double>(pair_index));
  });
}

void read_longrope(const ConfigReader& rope, double factor, std::int64_t dimension, RopeSpec& spec) {
  const auto read_frequencies = [&](const char* key) {
    const auto divisors = rope.get<std::vector<double>>(key);
    if (std::ssize(divisors) != dimension / 2 || std::ranges::min(divisors) <= 0) {
      throw InputError("config.json: \"{}\" must have {} positive values, one per channel pair", key, dimension / 2);
    }
    return compute_frequencies(spec.theta, dimension,
                               [&](std::int64_t pair_index, double /*frequency*/) { return 1 / divisors[pair_index]; });
  };
  spec.frequencies = read_frequencies("short_factor");
  spec.long_frequencies = read_frequencies("long_factor");
  spec.scale = rope.get_positive(
      "attention_factor", factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(spec.original_context_length)) : 1);
}

void reject_rope_parameters(const ConfigReader& rope, RopeFeatures features) {
  for (const auto& [key, is_supported] :
       {std::pair("full_attention", false), std::pair("sliding_attention", false), std::pair("alpha", false),
        std::pair("mrope_section", features.has_multimodal_sections),
        std::pair("llama_4_scaling_beta", features.has_query_scale)}) {
    if (rope.has_value(key) && !is_supported)
      throw InputError("config.json sets the RoPE parameter \"{}\", which is not supported", key);
  }
}

}  // namespace

double YarnConfig::compute_scale(double mscale) const {
  return factor > 1 ? 1 + 0.1 * mscale * std::log(factor) : 1;
}

ConfigReader get_rope_section(const ConfigReader& config) {
  return config.get_optional_section(config.select_key("rope_scaling", "rope_parameters"));
}

RopeSpec read_rope(const ConfigReader& config, std::int64_t head_dim, RopeFeatures features) {
  return read_rope(config, get_rope_section(config), head_dim, features);
}

RopeSpec read_rope(const ConfigReader& config, const ConfigReader& rope, std::int64_t head_dim, RopeFeatures features) {
  reject_rope_parameters(rope, features);
  const auto rope_type = rope.get<std::string>("rope_type", rope.get<std::string>("type", "default"));
  const bool is_proportional = rope_type == "proportional";
  const double fraction = rope.get_positive("partial_rotary_factor", config.get_positive("partial_rotary_factor", 1));
  if (fraction > 1 || (fraction < 1 && !features.has_partial_rotation && !is_proportional)) {
    throw InputError("config.json sets partial_rotary_factor to {}, which is not supported for this model", fraction);
  }
  const auto rotated_count = static_cast<std::int64_t>(static_cast<double>(head_dim) * fraction);
  const std::int64_t dimension = is_proportional ? head_dim : rotated_count;
  if (dimension % 2 != 0 || dimension == 0) {
    throw InputError("RoPE requires an even head_dim, but it would rotate {} channels", dimension);
  }

  const double context_length = config.get_positive("max_position_embeddings", 2048);
  RopeSpec spec{.theta = rope.get_positive("rope_theta", config.get_positive("rope_theta", 10000)),
                .original_context_length =
                    config.get_positive(kOriginalLengthKey, rope.get_positive(kOriginalLengthKey, context_length)),
                .query_scale_beta = rope.get<double>("llama_4_scaling_beta", 0)};
  if (rope_type == "yarn" || rope_type == "longrope") {
    (rope_type == "yarn" ? read_yarn : read_longrope)(
        rope, rope.get_positive("factor", context_length / spec.original_context_length), dimension, spec);
    return spec;
  }
  spec.frequencies = compute_frequencies(spec.theta, dimension, [&](std::int64_t pair_index, double frequency) {
    // Dynamic scaling applies only beyond the context length, which no sequence exceeds.
    if (rope_type == "default" || rope_type == "dynamic") return 1.0;
    if (rope_type == "linear") return 1 / rope.get_positive("factor");
    if (rope_type == "llama3") return compute_llama3_multiplier(rope, frequency);
    if (is_proportional) return pair_index < rotated_count / 2 ? 1 / rope.get_positive("factor", 1) : 0;
    throw InputError(
        "rope scaling \"{}\" is not supported; use default, linear, dynamic, llama3, yarn, longrope or proportional",
        rope_type);
  });
  return spec;
}

}  // namespace espalier
