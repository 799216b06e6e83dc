#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "core/models/llm/block.h"
#include "core/models/llm/model.h"

namespace espalier {

/// Loads the tensors of one module of a model onto a device. An empty name gives an undefined tensor, or nullopt.
struct ModuleLoader {
  const Model& model;
  const Backend& backend;
  std::string prefix;  ///< Of all tensor names.

  /// Concatenates the rows of the tensors, in their own dtype.
  at::Tensor load_stacked(const std::vector<std::string>& names, bool is_transposed = false) const;
  /// The same, in fp32.
  at::Tensor load_parameters(const std::vector<ParameterSpec>& specs) const;
  at::Tensor load_parameter(const ParameterSpec& spec) const { return load_parameters({spec}); }
  std::optional<Norm> load_norm(const NormSpec& spec, std::int64_t group_count = 1) const;
  GatedResidual load_gated_residual(const GatedResidualSpec& spec) const;
};

/// For sequences of up to `sequence_length` tokens. With a `decode_state`, it processes one token per call.
DecoderBlock load_decoder_block(const Model& model, const Backend& backend, int block_index,
                                std::int64_t sequence_length, const DecodeState* decode_state);

}  // namespace espalier
