#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "core/io/gguf_file.h"
#include "core/models/llm/model.h"

namespace espalier {

/// The checkpoint's layers in one GGUF tensor, and how llama.cpp reorders them.
struct GgufMatrix {
  std::vector<std::string> modules;  ///< One, or one per expert.
  Permutation row_order;
  Permutation column_order;
};

/// The tensors of a GGUF file, in order.
struct GgufTensors {
  std::vector<gguf::TensorInfo> infos;
  std::vector<PlannedTensors> data;
  std::map<std::string, GgufMatrix> matrices;  ///< By tensor name: the linear layers and embedding tables.

  void add_tensor(const gguf::TensorInfo& info, std::function<TensorView()> produce);
};

/// Applies `order` to the bytes of each of `segment_count` equal segments: 1 to permute rows, or one per row.
TensorView permute_segments(const TensorView& tensor, const Permutation& order, std::int64_t segment_count = 1);

/// Appends the model's tensors, with llama.cpp's names and layouts. The result holds references to `model`.
void plan_gguf_tensors(const Model& model, const CompressedLayers& layers, GgufTensors& tensors);

}  // namespace espalier
