#include "core/io/native_layer.h"

#include <algorithm>
#include <cmath>

#include "core/formats/packing.h"

namespace espalier::native {
namespace {

template <typename Element>
Element* add_tensor(NamedTensors& tensors, const char* name, const TensorLayout& layout) {
  TensorView& tensor = tensors[name] = {.type = layout.type, .shape = layout.shape};
  return reinterpret_cast<Element*>(allocate_storage(tensor).data());
}

std::uint8_t encode_scale(const WeightFormat& format, const QuantizedRow& row, std::int64_t group) {
  if (format.scale_fit == ScaleFit::power_of_two) return std::ilogb(row.get_scale(group)) + kE8m0Bias;
  const auto magnitudes = std::span(kE4m3Values).first(kE4m3Values.size() / 2 - 1);
  return std::ranges::lower_bound(magnitudes, float{row.scales[group]}) - magnitudes.begin();
}

NamedTensors unpack_gguf(const WeightFormat& format, const TensorView& blocks, std::int64_t column_count) {
  const std::int64_t row_count = blocks.shape.at(0);
  const std::int64_t block_count = column_count / format.block_size;
  const std::int64_t group_count = format.has_levels() ? column_count / format.group_size : block_count;
  NamedTensors tensors;
  const TensorLayout super_layout{DataType::f32, {row_count, block_count}};
  QuantizedRowBuffers row{add_tensor<std::uint8_t>(tensors, stored::kCodes, {DataType::u8, {row_count, column_count}}),
                          add_tensor<Half>(tensors, stored::kScales, {DataType::f16, {row_count, group_count}}),
                          add_tensor<std::uint8_t>(tensors, stored::kZeros, {DataType::u8, {row_count, group_count}}),
                          add_tensor<float>(tensors, stored::kSuperScales, super_layout),
                          add_tensor<float>(tensors, stored::kSuperOffsets, super_layout)};
  for (std::int64_t index = 0; index < row_count; ++index) {
    format.gguf->unpack_row(format, &blocks.bytes[index * blocks.shape.at(1)], column_count, row);
    row = {row.codes + column_count, row.scales + group_count, row.zero_points + group_count,
           row.super_scales + block_count, row.super_offsets + block_count};
  }
  if (!format.has_levels()) tensors.erase(stored::kSuperScales);
  if (!format.has_offsets()) tensors.erase(stored::kSuperOffsets);
  return tensors;
}

}  // namespace

NamedLayouts get_layouts(const WeightFormat& format, std::int64_t row_count, std::int64_t column_count) {
  if (format.gguf)
    return {{kCodes, {DataType::u8, {row_count, column_count / format.block_size * format.gguf->block_bytes}}}};
  if (format.scale_fit == ScaleFit::row_absmax)
    return {{kCodes, {DataType::u8, {row_count, column_count}}}, {kScales, {DataType::f32, {row_count, 1}}}};
  NamedLayouts layouts{{kCodes, {DataType::u8, {row_count, column_count / 2}}},
                       {kScales, {DataType::u8, {row_count, column_count / format.group_size}}}};
  if (format.scale_fit == ScaleFit::e4m3) layouts[kGlobalScale] = {DataType::f32, {1}};
  return layouts;
}

NamedTensors pack_matrix(const WeightFormat& format, const QuantizedMatrix& matrix) {
  const auto [row_count, column_count] = matrix.get_shape();
  const NamedLayouts layouts = get_layouts(format, row_count, column_count);
  NamedTensors tensors;
  if (format.gguf) {
    auto* const blocks = add_tensor<std::byte>(tensors, kCodes, layouts.at(kCodes));
    for (std::int64_t row = 0; row < row_count; ++row)
      format.gguf->pack_row(format, matrix.get_row(row), column_count, blocks + row * layouts.at(kCodes).shape[1]);
    return tensors;
  }
  tensors[kCodes] = pack_bitstream(matrix.get_codes(), format.code_bits);
  tensors[kCodes].shape = layouts.at(kCodes).shape;
  if (format.scale_fit == ScaleFit::row_absmax) {
    auto* const scales = add_tensor<float>(tensors, kScales, layouts.at(kScales));
    for (std::int64_t row = 0; row < row_count; ++row) scales[row] = matrix.get_row(row).get_scale(0);
    return tensors;
  }
  auto* scale = add_tensor<std::uint8_t>(tensors, kScales, layouts.at(kScales));
  for (std::int64_t index = 0; index < row_count; ++index) {
    const QuantizedRow row = matrix.get_row(index);
    for (std::int64_t group = 0; group < matrix.get_group_count(); ++group) *scale++ = encode_scale(format, row, group);
  }
  if (layouts.contains(kGlobalScale))
    *add_tensor<float>(tensors, kGlobalScale, layouts.at(kGlobalScale)) = 1 / matrix.get_row(0).super_scales[0];
  return tensors;
}

NamedTensors unpack_matrix(const WeightFormat& format, const NamedTensors& tensors, std::int64_t column_count) {
  const TensorView& codes = tensors.at(kCodes);
  if (format.gguf) return unpack_gguf(format, codes, column_count);

  const std::int64_t row_count = codes.shape.at(0);
  const TensorView& scales = tensors.at(kScales);
  NamedTensors unpacked{{stored::kCodes, unpack_bitstream(codes, format.code_bits, {row_count, column_count})},
                        {stored::kZeros, make_full_u8(scales.shape, 0)}};
  auto* const group_scales = add_tensor<Half>(unpacked, stored::kScales, {DataType::f16, scales.shape});
  const std::span<const std::uint8_t> scale_codes = scales.as_span<std::uint8_t>();
  if (format.scale_fit == ScaleFit::e4m3) {
    std::ranges::transform(scale_codes, group_scales,
                           [](std::uint8_t code) { return static_cast<Half>(kE4m3Values[code]); });
    std::fill_n(add_tensor<float>(unpacked, stored::kSuperScales, {DataType::f32, {row_count, 1}}), row_count,
                1 / tensors.at(kGlobalScale).as_span<float>()[0]);
    return unpacked;
  }
  std::fill_n(group_scales, row_count * scales.shape.at(1), Half{1});
  if (format.scale_fit == ScaleFit::row_absmax) {
    unpacked[stored::kSuperScales] = scales;
  } else {
    std::ranges::transform(scale_codes,
                           add_tensor<float>(unpacked, stored::kSuperScales, {DataType::f32, scales.shape}),
                           [](std::uint8_t code) { return std::ldexp(1.F, code - kE8m0Bias); });
  }
  return unpacked;
}

}  // namespace espalier::native
