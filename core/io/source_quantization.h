#pragma once

#include <map>
#include <string>

#include "core/formats/tensor_layout.h"

/// The formats in which vendors publish models with no unquantized version.
namespace espalier {

/// FP8 E4M3 with a scale per tensor, row or 128 x 128 block; or gpt-oss's MXFP4.
struct QuantizedSource {
  TensorLayout layout;  ///< Of the dequantized tensor.
  std::string codes_name;
  std::string scales_name;
  std::vector<std::string> inert_names;  ///< Activation scales, which the dequantized model does not use.
};

/// Returns them by the name of the dequantized tensor. Throws InputError for missing or inconsistent scales.
std::map<std::string, QuantizedSource> find_quantized_sources(const NamedTensors& tensors);

/// `codes` and `scales` are a source's tensors, or the same slice of the first axis of both.
TensorView dequantize_source(const TensorView& codes, const TensorView& scales, DataType type);

/// Entry `index` of the first axis, without a copy.
TensorView select_slice(TensorView tensor, std::int64_t index);

}  // namespace espalier
