#include "core/formats/float_types.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "core/formats/tensor_layout.h"

namespace espalier {
namespace {

ESPALIER_ALSO_FOR_AVX2 void convert_f16_to_f32(const Half* source, std::span<float> destination) {
  for (float& value : destination) value = *source++;
}

ESPALIER_ALSO_FOR_AVX2 void convert_bf16_to_f32(const std::uint16_t* source, std::span<float> destination) {
  for (float& value : destination) value = std::bit_cast<float>(std::uint32_t{*source++} << 16);
}

ESPALIER_ALSO_FOR_AVX2 void convert_f32_to_f16(std::span<const float> source, Half* destination) {
  for (const float value : source) *destination++ = static_cast<Half>(std::min(std::max(value, -kMaxHalf), kMaxHalf));
}

ESPALIER_ALSO_FOR_AVX2 void convert_f32_to_bf16(std::span<const float> source, std::uint16_t* destination) {
  for (const float value : source) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    *destination++ = static_cast<std::uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  }
}

}  // namespace

bool is_weight_type(DataType type) {
  return type == DataType::f32 || type == DataType::f16 || type == DataType::bf16;
}

void convert_to_f32(DataType type, const std::byte* source, std::span<float> destination) {
  if (type == DataType::f16) return convert_f16_to_f32(reinterpret_cast<const Half*>(source), destination);
  if (type == DataType::bf16) return convert_bf16_to_f32(reinterpret_cast<const std::uint16_t*>(source), destination);
  std::memcpy(destination.data(), source, destination.size_bytes());
}

void convert_from_f32(std::span<const float> source, DataType type, std::byte* destination) {
  if (type == DataType::f16) return convert_f32_to_f16(source, reinterpret_cast<Half*>(destination));
  if (type == DataType::bf16) return convert_f32_to_bf16(source, reinterpret_cast<std::uint16_t*>(destination));
  std::memcpy(destination, source.data(), source.size_bytes());
}

TensorView convert_dtype(const TensorView& tensor, DataType type) {
  if (tensor.type == type) return tensor;
  return make_tensor({type, tensor.shape}, [&](std::span<std::byte> result) {
    std::array<float, 1024> buffer{};
    const std::size_t element_count = result.size() / get_element_size(type);
    for (std::size_t offset = 0; offset < element_count; offset += buffer.size()) {
      const std::span values(buffer.data(), std::min(buffer.size(), element_count - offset));
      convert_to_f32(tensor.type, &tensor.bytes[offset * get_element_size(tensor.type)], values);
      convert_from_f32(values, type, &result[offset * get_element_size(type)]);
    }
  });
}

}  // namespace espalier
