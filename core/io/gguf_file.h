#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "core/common/files.h"
#include "core/io/compressed_layer.h"

/// GGUF, version 3: llama.cpp's container.
namespace espalier::gguf {

using Value = std::variant<std::uint32_t, std::int32_t, float, bool, std::string, std::vector<std::int32_t>,
                           std::vector<float>, std::vector<std::string>>;
using Metadata = std::map<std::string, Value>;

struct TensorInfo {
  std::string name;
  std::vector<std::int64_t> shape;  ///< In elements, outermost axis first.
  DataType float_type = DataType::f32;
  const WeightFormat* format = nullptr;  ///< If set, the tensor is quantized and `float_type` is ignored.

  /// The layout of the stored data: the float tensor itself, or u8 [..., rows, block bytes per row].
  TensorLayout get_layout() const;
  std::uint32_t get_tensor_type() const;
  /// `general.file_type` of a file whose weights are mostly of this tensor's type.
  std::uint32_t get_file_type() const;
};

PlannedFile plan_file(const std::string& name, const Metadata& metadata, const std::vector<TensorInfo>& tensors);

/// Returns the smallest GGUF format that stores the layer's codes losslessly. Throws InputError if there is none.
const WeightFormat& select_format(const CompressedLayer& layer);
TensorView pack_blocks(const CompressedLayer& layer);

struct FileTensor {
  TensorInfo info;
  TensorView data;  ///< Has the layout `info.get_layout()`.
};

/// Returns them by name. Throws InputError for a corrupt file, and names a tensor type that has no `WeightFormat`.
std::map<std::string, FileTensor> read_tensors(const std::shared_ptr<const MappedFile>& file);

}  // namespace espalier::gguf
