#pragma once

#include <algorithm>
#include <bit>
#include <random>

#include "core/common/tensor_view.h"
#include "core/config/run_record.h"
#include "core/project/stored_layer.h"

namespace espalier::test {

/// Returns `count` elements from `generator()`. For speed, the values repeat after `kPeriod` elements.
template <typename Generator>
TensorView generate_tensor(DataType type, std::int64_t count, Generator generator) {
  constexpr std::int64_t kPeriod = 1'000'003;
  TensorView tensor{type, {count}};
  auto* elements = reinterpret_cast<decltype(generator())*>(allocate_storage(tensor).data());
  std::generate_n(elements, std::min(count, kPeriod), generator);
  for (std::int64_t offset = kPeriod; offset < count; offset += kPeriod) {
    std::copy_n(elements, std::min(count - offset, kPeriod), elements + offset);
  }
  return tensor;
}

inline constexpr std::int64_t kSyntheticGroupSize = 32;
inline constexpr int kSyntheticBits = 4;

/// Returns seeded random tensors of a stored bfloat16 layer with 50% sparsity, including its reference weights.
inline NamedTensors make_synthetic_layer(const LayerRecord& layer, bool is_quantized) {
  std::mt19937_64 rng(1);
  const auto make_byte_generator = [&](unsigned bound) {
    return [&rng, bound] { return std::uint8_t(rng() % bound); };
  };
  // bfloat16 bits with a random sign and a magnitude in [2^-8, 1).
  const auto sample_weight = [&] { return std::uint16_t(0x3b80 + (rng() & 0x83ff)); };
  const auto sample_positive = [&] { return std::uniform_real_distribution(0.5F, 2.0F)(rng); };
  const std::int64_t element_count = layer.row_count * layer.column_count;

  NamedTensors tensors{
      {stored::kMask, generate_tensor(DataType::u8, element_count / 8, make_byte_generator(256))},
      {stored::kErrorCodes, generate_tensor(DataType::u8, element_count, make_byte_generator(200))},
      {stored::kMaxError, generate_tensor(DataType::f32, 1, sample_positive)},
      {stored::kInputSecondMoment, generate_tensor(DataType::f32, layer.column_count, sample_positive)},
      {stored::kInverseDiagonal, generate_tensor(DataType::f32, layer.column_count, sample_positive)},
      {stored::kOriginal, generate_tensor(DataType::bf16, element_count, sample_weight)}};
  if (is_quantized) {
    // fp16 bits of a value in [2^-4, 2^-3).
    const auto sample_scale = [&] { return std::uint16_t(0x2c00 + (rng() & 0x3ff)); };
    tensors[stored::kCodes] = generate_tensor(DataType::u8, element_count, make_byte_generator(1 << kSyntheticBits));
    tensors[stored::kScales] = generate_tensor(DataType::f16, element_count / kSyntheticGroupSize, sample_scale);
    tensors[stored::kZeros] =
        generate_tensor(DataType::u8, element_count / kSyntheticGroupSize, make_byte_generator(1 << kSyntheticBits));
  } else {
    std::int64_t kept_count = 0;
    for (const std::uint8_t byte : tensors[stored::kMask].as_span<std::uint8_t>()) kept_count += std::popcount(byte);
    tensors[stored::kValues] = generate_tensor(DataType::bf16, kept_count, sample_weight);
  }
  return tensors;
}

}  // namespace espalier::test
