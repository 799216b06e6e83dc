#include "core/io/source_quantization.h"

#include <fmt/ranges.h>

#include <array>
#include <cmath>
#include <ranges>

#include "core/common/errors.h"
#include "core/common/numbers.h"
#include "core/formats/float_types.h"
#include "core/formats/packing.h"

namespace espalier {
namespace {

constexpr std::int64_t kFp8BlockSize = 128;
constexpr std::int64_t kMxfp4BlockBytes = 16;
constexpr std::int64_t kMxfp4BlockSize = 32;

/// The number of rows or columns that share a scale, or 0 if `scale_count` fits no supported layout.
std::int64_t get_fp8_block_size(std::int64_t size, std::int64_t scale_count) {
  if (scale_count == 1) return size;
  if (scale_count == size) return 1;
  return scale_count == ceil_div(size, kFp8BlockSize) ? kFp8BlockSize : 0;
}

/// The rows and columns of the scales of each matrix.
std::array<std::int64_t, 2> get_scale_grid(const TensorView& codes, const TensorView& scales) {
  if (scales.shape.size() != codes.shape.size()) return {1, 1};
  return {scales.shape.end()[-2], scales.shape.back()};
}

bool has_valid_fp8_scales(const TensorView& codes, const TensorView& scales) {
  if (codes.shape.size() < 2 || codes.shape.size() > 3 || codes.bytes.empty() || !is_weight_type(scales.type))
    return false;
  const bool is_stacked = codes.shape.size() == 3;
  if (is_stacked && (scales.shape.empty() || scales.shape[0] != codes.shape[0])) return false;
  const auto [row_count, column_count] = get_scale_grid(codes, scales);
  const std::int64_t scale_count = std::ssize(scales.bytes) / static_cast<std::int64_t>(get_element_size(scales.type));
  return scale_count == (is_stacked ? codes.shape[0] : 1) * row_count * column_count &&
         get_fp8_block_size(codes.shape.end()[-2], row_count) > 0 &&
         get_fp8_block_size(codes.shape.back(), column_count) > 0;
}

void require_finite(std::span<const float> values) {
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
    throw InputError("a quantized tensor or its scale contains NaN or infinity: the checkpoint is corrupt");
}

/// Writes one matrix.
void dequantize_fp8(const TensorView& codes, const TensorView& scales, DataType type, std::byte* output) {
  const auto [scale_rows, scale_columns] = get_scale_grid(codes, scales);
  const std::int64_t column_count = codes.shape[1];
  const std::int64_t block_rows = get_fp8_block_size(codes.shape[0], scale_rows);
  const std::int64_t block_columns = get_fp8_block_size(column_count, scale_columns);
  const TensorView float_scales = convert_dtype(scales, DataType::f32);
  std::vector<float> values(column_count);
  for (std::int64_t row = 0; row < codes.shape[0]; ++row) {
    const std::uint8_t* row_codes = &codes.as_span<std::uint8_t>()[row * column_count];
    const float* scale = &float_scales.as_span<float>()[row / block_rows * scale_columns];
    for (std::int64_t start = 0; start < column_count; start += block_columns, ++scale) {
      for (std::int64_t column = start; column < std::min(column_count, start + block_columns); ++column)
        values[column] = kE4m3Values[row_codes[column]] * *scale;
    }
    require_finite(values);
    convert_from_f32(values, type, output + row * column_count * get_element_size(type));
  }
}

/// `codes` is [out_features, blocks, 16], low nibble first. Writes [in_features, out_features], as gpt-oss stores it.
void dequantize_mxfp4(const TensorView& codes, const TensorView& scales, DataType type, std::byte* output) {
  const TensorView matrix =
      make_tensor({type, {codes.shape[0], codes.shape[1] * kMxfp4BlockSize}}, [&](std::span<std::byte> rows) {
        std::vector<float> values(codes.shape[1] * kMxfp4BlockSize);
        const std::uint8_t* code = codes.as_span<std::uint8_t>().data();
        const std::uint8_t* exponent = scales.as_span<std::uint8_t>().data();
        for (const auto row : rows | std::views::chunk(std::ssize(rows) / codes.shape[0])) {
          for (auto value = values.begin(); value != values.end();) {
            const float scale = std::ldexp(1.F, *exponent++ - kE8m0Bias);
            for (std::int64_t index = 0; index < kMxfp4BlockBytes; ++index, ++code) {
              *value++ = kE2m1Values[*code & 0xFU] * scale;
              *value++ = kE2m1Values[*code >> 4U] * scale;
            }
          }
          require_finite(values);
          convert_from_f32(values, type, row.data());
        }
      });
  std::ranges::copy(transpose_matrix(matrix).bytes, output);
}

TensorLayout get_dequantized_layout(const TensorView& codes, DataType type) {
  TensorLayout layout{type, codes.shape};
  if (codes.type == DataType::f8_e4m3) return layout;
  layout.shape.pop_back();
  layout.shape.back() = std::exchange(layout.shape.end()[-2], layout.shape.back() * kMxfp4BlockSize);
  return layout;
}

/// The dtype of the largest unquantized tensor, which is an embedding.
DataType find_model_dtype(const NamedTensors& tensors) {
  const auto get_float_bytes = [](const TensorView& tensor) {
    return is_weight_type(tensor.type) ? tensor.bytes.size() : 0;
  };
  const DataType type = std::ranges::max(tensors | std::views::values, {}, get_float_bytes).type;
  return is_weight_type(type) ? type : DataType::bf16;
}

}  // namespace

std::map<std::string, QuantizedSource> find_quantized_sources(const NamedTensors& tensors) {
  constexpr std::string_view kBlocksSuffix = "_blocks";
  const DataType type = find_model_dtype(tensors);
  std::map<std::string, QuantizedSource> sources;
  for (const auto& [name, codes] : tensors) {
    const bool is_fp8 = codes.type == DataType::f8_e4m3;
    if (!is_fp8 && (codes.type != DataType::u8 || !name.ends_with(kBlocksSuffix))) continue;
    const std::string tensor_name = is_fp8 ? name : name.substr(0, name.size() - kBlocksSuffix.size());
    const std::string scales_name = tensor_name + (is_fp8 ? "_scale_inv" : "_scales");
    const auto scales = tensors.find(scales_name);
    if (scales == tensors.end()) {
      throw InputError("{} is quantized, and its scales {} are missing. Open the unquantized model", name, scales_name);
    }
    const bool is_valid = is_fp8 ? has_valid_fp8_scales(codes, scales->second)
                                 : codes.shape.size() == 4 && codes.shape.back() == kMxfp4BlockBytes &&
                                       !codes.bytes.empty() &&
                                       get_layout(scales->second) ==
                                           TensorLayout{DataType::u8, {codes.shape.begin(), codes.shape.end() - 1}};
    if (!is_valid) {
      throw InputError("{} has the shape {}, which does not match the shape {} of {}", scales_name,
                       scales->second.shape, codes.shape, name);
    }
    sources[tensor_name] = {get_dequantized_layout(codes, type),
                            name,
                            scales_name,
                            {name.substr(0, name.rfind('.')) + ".activation_scale", name + "_activation_scale"}};
  }
  return sources;
}

TensorView dequantize_source(const TensorView& codes, const TensorView& scales, DataType type) {
  const TensorLayout layout = get_dequantized_layout(codes, type);
  const auto dequantize = codes.type == DataType::f8_e4m3 ? dequantize_fp8 : dequantize_mxfp4;
  return make_tensor(layout, [&](std::span<std::byte> output) {
    if (layout.shape.size() == 2) return dequantize(codes, scales, type, output.data());
    for (std::int64_t index = 0; index < layout.shape[0]; ++index) {
      dequantize(select_slice(codes, index), select_slice(scales, index), type,
                 &output[output.size() / layout.shape[0] * index]);
    }
  });
}

TensorView select_slice(TensorView tensor, std::int64_t index) {
  const std::size_t slice_bytes = tensor.bytes.size() / tensor.shape.at(0);
  tensor.bytes = tensor.bytes.subspan(index * slice_bytes, slice_bytes);
  tensor.shape.erase(tensor.shape.begin());
  return tensor;
}

}  // namespace espalier
