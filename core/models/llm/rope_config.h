#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace espalier {

class ConfigReader;

struct YarnConfig {
  double factor = 1;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncates = true;

  /// The attention factor of the YaRN paper, with its logarithm weighted by `mscale`.
  double compute_scale(double mscale = 1) const;
};

/// Rotary position embedding of a head's first `get_dimension()` channels.
struct RopeSpec {
  double theta = 0;  ///< The base of the unscaled frequencies theta^(-2i / dimension).
  /// The rotation angle per position, in radians, of each channel pair. Empty without RoPE.
  std::vector<float> frequencies;
  std::vector<float> long_frequencies;  ///< LongRoPE: for sequences longer than `original_context_length`.
  double original_context_length = 0;
  double scale = 1;  ///< The "attention_factor" of transformers, which multiplies the cosines and sines.
  /// Queries are multiplied by 1 + this x log(1 + floor(position / `original_context_length`)).
  double query_scale_beta = 0;
  std::optional<YarnConfig> yarn;

  std::int64_t get_dimension() const { return 2 * std::ssize(frequencies); }
};

/// The RoPE options that a family implements in transformers. The others are rejected.
struct RopeFeatures {
  bool has_partial_rotation = false;
  bool has_multimodal_sections = false;  ///< They have no effect on text.
  bool has_query_scale = false;
};

/// Reads "rope_parameters", or the keys of transformers 4.
RopeSpec read_rope(const ConfigReader& config, std::int64_t head_dim, RopeFeatures features = {});
/// Reads the parameters of `rope`, and takes missing ones from `config`.
RopeSpec read_rope(const ConfigReader& config, const ConfigReader& rope, std::int64_t head_dim, RopeFeatures features);

/// "rope_scaling", or else "rope_parameters", or else an empty object.
ConfigReader get_rope_section(const ConfigReader& config);

}  // namespace espalier
