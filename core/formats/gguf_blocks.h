#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/formats/weight_format.h"

/// The bit layouts of GGUF's blocks. Each is described once, by `visit_fields`, for both packing and unpacking.
namespace espalier::gguf {

/// A block with one byte per integer.
struct BlockFields {
  std::array<std::uint8_t, 256> codes;
  std::array<std::uint8_t, 16> scales;
  std::array<std::uint8_t, 16> zero_points;
  Half super_scale;
  Half super_offset;
};

/// Consecutive values, each of which has `width` bits at bit `shift` of consecutive bytes from `byte_offset` on.
struct BitRun {
  int byte_offset;
  int shift;
  int width;
  int value_shift = 0;  ///< The position of these bits in each value.
};

template <bool kPacks>
struct BlockCodec {
  std::conditional_t<kPacks, std::uint8_t, const std::uint8_t>* bytes;

  /// The destination must be zeroed.
  [[gnu::always_inline]] void transfer_bits(BitRun run, std::uint8_t* __restrict values, int count) const {
    const int mask = (1 << run.width) - 1;
#pragma GCC unroll 1
    for (int index = 0; index < count; ++index) {
      if constexpr (kPacks) {
        bytes[run.byte_offset + index] |= (values[index] >> run.value_shift & mask) << run.shift;
      } else {
        values[index] |= (bytes[run.byte_offset + index] >> run.shift & mask) << run.value_shift;
      }
    }
  }

  void transfer_half(int byte_offset, Half& value) const {
    if constexpr (kPacks) {
      std::memcpy(bytes + byte_offset, &value, sizeof value);
    } else {
      std::memcpy(&value, bytes + byte_offset, sizeof value);
    }
  }
};

/// Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and IQ4_NL.
template <int kBits, bool kHasOffset>
struct SmallBlock {
  static constexpr int kHeaderBytes = kHasOffset ? 4 : 2;
  static constexpr int kByteCount = kHeaderBytes + 4 * kBits;
  static constexpr int kWeightCount = 32;
  static constexpr int kScaleBias = 0;

  static void visit_fields(const auto& codec, BlockFields& block) {
    codec.transfer_half(0, block.super_scale);
    if (kHasOffset) codec.transfer_half(2, block.super_offset);
    if (kBits == 8) return codec.transfer_bits({kHeaderBytes, 0, 8}, block.codes.data(), 32);
    for (int index = 0; kBits == 5 && index < 32; ++index)
      codec.transfer_bits({kHeaderBytes + index / 8, index % 8, 1, 4}, &block.codes[index], 1);
    codec.transfer_bits({kByteCount - 16, 0, 4}, block.codes.data(), 16);
    codec.transfer_bits({kByteCount - 16, 4, 4}, &block.codes[16], 16);
  }
};

template <int kBytes, int kBias = 0>
struct SuperBlock {
  static constexpr int kByteCount = kBytes;
  static constexpr int kWeightCount = 256;
  static constexpr int kScaleBias = kBias;  ///< Added to each stored scale.

  /// `get_run` maps the index of 32 consecutive codes to their bits.
  static void visit_codes(const auto& codec, BlockFields& block, const auto& get_run) {
#pragma GCC unroll 8
    for (int part = 0; part < 8; ++part)
      codec.transfer_bits(get_run(part), block.codes.data() + std::ptrdiff_t{32} * part, 32);
  }
};

struct Q2KBlock : SuperBlock<84> {
  static void visit_fields(const auto& codec, BlockFields& block) {
    codec.transfer_bits({0, 0, 4}, block.scales.data(), 16);
    codec.transfer_bits({0, 4, 4}, block.zero_points.data(), 16);
    visit_codes(codec, block, [](int part) { return BitRun{16 + 32 * (part / 4), 2 * (part % 4), 2}; });
    codec.transfer_half(80, block.super_scale);
    codec.transfer_half(82, block.super_offset);
  }
};

struct Q3KBlock : SuperBlock<110, 32> {
  static void visit_fields(const auto& codec, BlockFields& block) {
    visit_codes(codec, block, [](int part) { return BitRun{0, part, 1, 2}; });
    visit_codes(codec, block, [](int part) { return BitRun{32 + 32 * (part / 4), 2 * (part % 4), 2}; });
    codec.transfer_bits({96, 0, 4}, block.scales.data(), 8);
    codec.transfer_bits({96, 4, 4}, &block.scales[8], 8);
    for (int first = 0; first < 16; first += 4) codec.transfer_bits({104, first / 2, 2, 4}, &block.scales[first], 4);
    codec.transfer_half(108, block.super_scale);
  }
};

/// Q4_K and Q5_K.
template <int kBits>
struct OffsetKBlock : SuperBlock<16 + 32 * kBits> {
  static void visit_fields(const auto& codec, BlockFields& block) {
    codec.transfer_half(0, block.super_scale);
    codec.transfer_half(2, block.super_offset);
    for (const int index : {0, 1}) {
      std::uint8_t* values = (index == 0 ? block.scales : block.zero_points).data();
      codec.transfer_bits({4 + 4 * index, 0, 6}, values, 4);
      codec.transfer_bits({12, 4 * index, 4}, values + 4, 4);
      codec.transfer_bits({4 + 4 * index, 6, 2, 4}, values + 4, 4);
    }
    if (kBits == 5) OffsetKBlock::visit_codes(codec, block, [](int part) { return BitRun{16, part, 1, 4}; });
    OffsetKBlock::visit_codes(
        codec, block, [](int part) { return BitRun{(kBits == 5 ? 48 : 16) + 32 * (part / 2), 4 * (part % 2), 4}; });
  }
};

struct Q6KBlock : SuperBlock<210> {
  static void visit_fields(const auto& codec, BlockFields& block) {
    visit_codes(codec, block,
                [](int part) { return BitRun{64 * (part / 4) + 32 * (part % 2), 4 * (part / 2 % 2), 4}; });
    visit_codes(codec, block, [](int part) { return BitRun{128 + 32 * (part / 4), 2 * (part % 4), 2, 4}; });
    codec.transfer_bits({192, 0, 8}, block.scales.data(), 16);
    codec.transfer_half(208, block.super_scale);
  }
};

struct Iq4XsBlock : SuperBlock<136, 32> {
  static void visit_fields(const auto& codec, BlockFields& block) {
    codec.transfer_half(0, block.super_scale);
    for (int group = 0; group < 8; ++group) {
      std::uint8_t* codes = block.codes.data() + std::ptrdiff_t{32} * group;
      codec.transfer_bits({2 + group / 4, 2 * (group % 4), 2, 4}, &block.scales[group], 1);
      codec.transfer_bits({4 + group / 2, 4 * (group % 2), 4}, &block.scales[group], 1);
      codec.transfer_bits({8 + 16 * group, 0, 4}, codes, 16);
      codec.transfer_bits({8 + 16 * group, 4, 4}, codes + 16, 16);
    }
  }
};

/// The stored code of level 0 in a format without `levels`. Q8_0's codes are signed.
inline int get_stored_zero_point(const WeightFormat& format) {
  return format.code_bits == 8 ? 0 : 1 << (format.code_bits - 1);
}

/// A block of 32 weights adds its offset, and a super-block subtracts it.
template <typename Layout>
constexpr float kOffsetSign = Layout::kWeightCount == kGgufBlockSize ? -1 : 1;

template <typename Layout>
void pack_row(const WeightFormat& format, const QuantizedRow& row, std::int64_t column_count, std::byte* blocks) {
  std::fill_n(blocks, column_count / Layout::kWeightCount * Layout::kByteCount, std::byte{});
  BlockFields block{};
  for (std::int64_t index = 0; index < column_count / Layout::kWeightCount; ++index, blocks += Layout::kByteCount) {
    std::memcpy(block.codes.data(), row.codes + index * Layout::kWeightCount, Layout::kWeightCount);
    const std::int64_t first_group = index * Layout::kWeightCount / row.group_size;
    if (format.has_levels()) {
      block.super_scale = static_cast<Half>(row.super_scales[index]);
      if (format.has_offsets()) block.super_offset = static_cast<Half>(kOffsetSign<Layout> * row.super_offsets[index]);
      for (int group = 0; group < Layout::kWeightCount / format.group_size; ++group) {
        block.scales[group] = static_cast<int>(row.scales[first_group + group]) + Layout::kScaleBias;
        block.zero_points[group] = row.zero_points[first_group + group];
      }
    } else {
      block.super_scale = row.scales[first_group];
      const int code_shift = get_stored_zero_point(format) - row.zero_points[first_group];
      for (int column = 0; column < Layout::kWeightCount; ++column) block.codes[column] += code_shift;
    }
    Layout::visit_fields(BlockCodec<true>{reinterpret_cast<std::uint8_t*>(blocks)}, block);
  }
}

template <typename Layout>
void unpack_row(const WeightFormat& format, const std::byte* blocks, std::int64_t column_count,
                const QuantizedRowBuffers& row) {
  for (std::int64_t index = 0; index < column_count / Layout::kWeightCount; ++index, blocks += Layout::kByteCount) {
    BlockFields block{};
    Layout::visit_fields(BlockCodec<false>{reinterpret_cast<const std::uint8_t*>(blocks)}, block);
    if (format.has_levels()) {
      row.super_scales[index] = block.super_scale;
      if (format.has_offsets()) row.super_offsets[index] = kOffsetSign<Layout> * block.super_offset;
      const int group_count = Layout::kWeightCount / format.group_size;
      for (int group = 0; group < group_count; ++group) {
        const int scale = group_count == 1 ? 1 : static_cast<std::int8_t>(block.scales[group]) - Layout::kScaleBias;
        row.scales[index * group_count + group] = static_cast<Half>(scale);
        row.zero_points[index * group_count + group] =
            group_count == 1 ? format.max_zero_point : block.zero_points[group];
      }
    } else {
      row.scales[index] = block.super_scale;
      row.zero_points[index] = 1 << (format.code_bits - 1);
      const int code_shift = row.zero_points[index] - get_stored_zero_point(format);
      for (int column = 0; column < Layout::kWeightCount; ++column) block.codes[column] += code_shift;
    }
    std::memcpy(row.codes + index * Layout::kWeightCount, block.codes.data(), Layout::kWeightCount);
  }
}

}  // namespace espalier::gguf
