#include "core/formats/weight_format.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cmath>
#include <numeric>
#include <ranges>
#include <set>

#include "core/common/errors.h"
#include "core/formats/gguf_blocks.h"

namespace espalier {
namespace {

constexpr int kQ8ZeroPoint = 128;
constexpr float kQ8MaxLevel = 127;

ESPALIER_ALSO_FOR_AVX2 void dequantize_integers(const std::uint8_t* __restrict codes, int zero_point, float scale,
                                                std::span<float> weights) {
  for (float& weight : weights) weight = static_cast<float>(*codes++ - zero_point) * scale;
}

ESPALIER_ALSO_FOR_AVX2 void round_q8_0(std::span<const float> row, std::uint8_t* __restrict codes, Half* scales) {
  for (const float* block = row.data(); block != row.data() + row.size(); block += kGgufBlockSize) {
    // Non-negative floats order like their bit patterns, and an integer max reduction vectorizes.
    std::int32_t max_abs_bits = 0;
#pragma GCC unroll 4
    for (int i = 0; i < kGgufBlockSize; ++i)
      max_abs_bits = std::max(max_abs_bits, std::bit_cast<std::int32_t>(std::abs(block[i])));
    const auto scale = static_cast<Half>(std::min(std::bit_cast<float>(max_abs_bits) / kQ8MaxLevel, kMaxHalf));
    const float inverse_scale = scale > 0 ? 1 / static_cast<float>(scale) : 0;
#pragma GCC unroll 4
    for (int i = 0; i < kGgufBlockSize; ++i) {
      const float level = std::min(std::max(block[i] * inverse_scale, -kQ8MaxLevel), kQ8MaxLevel);
      *codes++ = static_cast<std::uint8_t>(static_cast<int>(level + (kQ8ZeroPoint + 0.5F)));
    }
    *scales++ = scale;
  }
}

template <int kCount, int kFirstLevel>
constexpr auto kUniformLevels = [] {
  std::array<float, kCount> levels{};
  std::iota(levels.begin(), levels.end(), static_cast<float>(kFirstLevel));
  return levels;
}();

constexpr std::array<float, 16> kIq4Levels{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

constexpr WeightFormat make_symmetric_format(std::string_view name, int bits, GgufBlockType gguf) {
  return {.name = name,
          .code_bits = bits,
          .block_size = kGgufBlockSize,
          .scale_fit = ScaleFit::signed_absmax,
          .round_row = bits == 8 ? round_q8_0 : nullptr,
          .gguf = gguf};
}

struct TwoLevelScales {
  int block_size = kGgufBlockSize;
  int group_size = kGgufBlockSize;
  int min_scale = 1;
  int max_scale = 1;
  int max_zero_point = 0;
};

constexpr WeightFormat make_two_level_format(std::string_view name, std::span<const float> levels,
                                             TwoLevelScales scales, GgufBlockType gguf,
                                             std::string_view fallback_name = {}) {
  return {.name = name,
          .code_bits = std::bit_width(levels.size() - 1),
          .block_size = scales.block_size,
          .scale_fit = ScaleFit::two_level,
          .represents_zero = scales.max_zero_point == 0 && std::ranges::contains(levels, 0.F),
          .levels = levels,
          .level_spacing = levels[1] - levels[0] == 1 ? LevelSpacing::uniform : LevelSpacing::table,
          .group_size = scales.group_size,
          .min_scale = scales.min_scale,
          .max_scale = scales.max_scale,
          .max_zero_point = scales.max_zero_point,
          .fallback_name = fallback_name,
          .gguf = gguf};
}

constexpr WeightFormat make_float_format(std::string_view name, int bits, int group_size, ScaleFit scale_fit) {
  return {.name = name,
          .code_bits = bits,
          .block_size = std::max(group_size, 1),
          .scale_fit = scale_fit,
          .levels = bits == 4 ? std::span<const float>(kE2m1Values) : kE4m3Values,
          .level_spacing = bits == 4 ? LevelSpacing::e2m1 : LevelSpacing::e4m3,
          .group_size = group_size};
}

template <typename Layout>
constexpr GgufBlockType make_gguf_type(std::uint32_t tensor_type, std::uint32_t file_type) {
  return {tensor_type, file_type, Layout::kByteCount, gguf::pack_row<Layout>, gguf::unpack_row<Layout>};
}

constexpr std::array kWeightFormats{
    WeightFormat{"int2", 2},
    WeightFormat{"int3", 3},
    WeightFormat{"int4", 4},
    WeightFormat{"int5", 5},
    WeightFormat{"int6", 6},
    WeightFormat{"int7", 7},
    WeightFormat{"int8", 8},
    make_symmetric_format("q4_0", 4, make_gguf_type<gguf::SmallBlock<4, false>>(2, 2)),
    make_symmetric_format("q5_0", 5, make_gguf_type<gguf::SmallBlock<5, false>>(6, 8)),
    make_symmetric_format("q8_0", 8, make_gguf_type<gguf::SmallBlock<8, false>>(8, 7)),
    make_two_level_format("q4_1", kUniformLevels<16, 0>, {.max_zero_point = 1},
                          make_gguf_type<gguf::SmallBlock<4, true>>(3, 3)),
    make_two_level_format("q5_1", kUniformLevels<32, 0>, {.max_zero_point = 1},
                          make_gguf_type<gguf::SmallBlock<5, true>>(7, 9)),
    make_two_level_format("q2_k", kUniformLevels<4, 0>, {256, 16, 1, 15, 15}, make_gguf_type<gguf::Q2KBlock>(10, 10),
                          "iq4_nl"),
    make_two_level_format("q3_k", kUniformLevels<8, -4>, {256, 16, -32, 31}, make_gguf_type<gguf::Q3KBlock>(11, 12),
                          "q4_0"),
    make_two_level_format("q4_k", kUniformLevels<16, 0>, {256, 32, 1, 63, 63},
                          make_gguf_type<gguf::OffsetKBlock<4>>(12, 15), "iq4_nl"),
    make_two_level_format("q5_k", kUniformLevels<32, 0>, {256, 32, 1, 63, 63},
                          make_gguf_type<gguf::OffsetKBlock<5>>(13, 17), "q5_0"),
    make_two_level_format("q6_k", kUniformLevels<64, -32>, {256, 16, -128, 127}, make_gguf_type<gguf::Q6KBlock>(14, 18),
                          "q8_0"),
    make_two_level_format("iq4_nl", kIq4Levels, {}, make_gguf_type<gguf::SmallBlock<4, false>>(20, 25)),
    make_two_level_format("iq4_xs", kIq4Levels, {256, 32, -32, 31}, make_gguf_type<gguf::Iq4XsBlock>(23, 30), "iq4_nl"),
    make_float_format("nvfp4", 4, 16, ScaleFit::e4m3),
    make_float_format("mxfp4", 4, 32, ScaleFit::power_of_two),
    make_float_format("fp8", 8, 0, ScaleFit::row_absmax),
};

}  // namespace

std::span<const WeightFormat> get_weight_formats() {
  return kWeightFormats;
}

const WeightFormat* find_weight_format(std::string_view name) {
  const auto* found = std::ranges::find_if(kWeightFormats, [&](const WeightFormat& format) {
    return std::ranges::equal(name, format.name, {}, [](unsigned char character) { return std::tolower(character); });
  });
  return found == kWeightFormats.end() ? nullptr : found;
}

const WeightFormat& get_weight_format(std::string_view name) {
  if (const WeightFormat* format = find_weight_format(name)) return *format;
  throw InputError("there is no weight format \"{}\". Use one of: {}", name,
                   format_weight_format_names([](const WeightFormat&) { return true; }));
}

const WeightFormat& get_integer_format(int bits) {
  return get_weight_format(fmt::format("int{}", bits));
}

const WeightFormat* find_gguf_format(int code_bits) {
  const auto* found = std::ranges::find_if(kWeightFormats, [&](const WeightFormat& format) {
    return format.gguf && !format.has_levels() && format.code_bits >= code_bits;
  });
  return found == kWeightFormats.end() ? nullptr : found;
}

std::string format_weight_format_names(const std::function<bool(const WeightFormat&)>& predicate) {
  auto names = kWeightFormats | std::views::filter(predicate) | std::views::transform(&WeightFormat::name);
  return fmt::to_string(fmt::join(names, ", "));
}

std::vector<float> list_sorted_levels(const WeightFormat& format) {
  const std::set<float> levels(std::from_range,
                               format.levels | std::views::filter([](float level) { return !std::isnan(level); }));
  return {levels.begin(), levels.end()};
}

void dequantize_row(const WeightFormat& format, const QuantizedRow& row, std::int64_t first_column,
                    std::span<float> weights) {
  const std::uint8_t* codes = row.codes + first_column;
  std::int64_t group = first_column / row.group_size;
  for (std::int64_t begin = 0, end = 0; begin < std::ssize(weights); begin = end, ++group) {
    end = std::min((group + 1) * row.group_size - first_column, std::ssize(weights));
    const float scale = row.get_scale(group);
    if (!format.has_levels()) {
      dequantize_integers(codes + begin, row.zero_points[group], scale, weights.subspan(begin, end - begin));
      continue;
    }
    const float offset = row.get_offset(group);
    const std::size_t code_mask = format.levels.size() - 1;
    for (std::int64_t index = begin; index < end; ++index)
      weights[index] = format.levels[codes[index] & code_mask] * scale + offset;
  }
}

}  // namespace espalier
