#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/formats/weight_format.h"

namespace espalier {

/// Unstructured (`fraction` of each layer), or N:M: `pruned_count` of every `group_size` consecutive weights in a row.
struct Sparsity {
  static constexpr int kMaxGroupSize = 256;

  double fraction = 0;  ///< For N:M, N / M.
  int pruned_count = 0;
  int group_size = 0;

  bool is_structured() const { return group_size > 0; }
  bool operator==(const Sparsity&) const = default;
};

/// Parses "0.5", "50%" or "2:4".
Sparsity parse_sparsity(std::string_view text);
Sparsity parse_sparsity_or_zero(std::string_view text);
void validate_sparsity(const Sparsity& sparsity);
std::string to_string(const Sparsity& sparsity);

/// Overrides the recipe's settings for the matching layers. Where rules overlap, the later one takes precedence.
struct LayerRule {
  static constexpr int kUnquantizedBits = 16;

  /// A glob for a module name or its trailing components: "layers.0.*", "down_proj".
  std::string pattern;
  bool skip = false;
  std::optional<Sparsity> sparsity;  ///< A fraction of 0 leaves the layers unpruned.
  std::optional<int> bits;
  std::optional<int> activation_bits;    ///< Segment Anything only: for a layer's input, or inside an attention module.
  const WeightFormat* format = nullptr;  ///< Instead of `bits`.

  bool matches_module(const std::string& module_name) const;
  bool operator==(const LayerRule&) const = default;
};

/// Parses "layers.0.*=skip", "down_proj=30%,8bits", "v_proj=q6_k" or "mask_decoder.*=8bits,a8".
LayerRule parse_layer_rule(std::string_view text);
std::string to_string(const LayerRule& rule);

}  // namespace espalier
