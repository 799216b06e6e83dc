#include "core/formats/weight_format.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <vector>

#include "core/io/native_layer.h"
#include "tests/support/fixtures.h"

namespace espalier::test {
namespace {

constexpr std::int64_t kColumnCount = 512;

/// Random bytes in the layout of `format`. Clearing bit 6 of the odd bytes keeps every fp16 field finite.
NamedTensors make_random_native_tensors(const WeightFormat& format, std::int64_t row_count) {
  std::mt19937 random(format.code_bits);
  NamedTensors tensors;
  for (const auto& [name, layout] : native::get_layouts(format, row_count, kColumnCount)) {
    tensors[name] = make_tensor<std::uint8_t>(layout, [&](std::span<std::uint8_t> bytes) {
      for (std::size_t index = 0; index < bytes.size(); ++index)
        bytes[index] = random() & (format.gguf && index % 2 == 0 ? 0xFF : 0x3F);
    });
  }
  if (tensors.contains(native::kGlobalScale))
    tensors[native::kGlobalScale] =
        make_tensor<float>({DataType::f32, {1}}, [](std::span<float> scale) { scale[0] = 64; });
  return tensors;
}

TEST(WeightFormats, PackingInvertsUnpacking) {
  constexpr std::int64_t kRowCount = 3;
  for (const WeightFormat& format : get_weight_formats()) {
    if (format.is_integer()) continue;
    const NamedTensors original = make_random_native_tensors(format, kRowCount);
    const QuantizedMatrix matrix(format, native::unpack_matrix(format, original, kColumnCount), kRowCount, kColumnCount,
                                 "layer");
    const NamedTensors packed = native::pack_matrix(format, matrix);
    ASSERT_EQ(packed.size(), original.size());
    for (const auto& [name, tensor] : packed) {
      EXPECT_EQ(get_layout(tensor), get_layout(original.at(name))) << format.name << name;
      EXPECT_TRUE(std::ranges::equal(tensor.bytes, original.at(name).bytes)) << format.name << name;
    }
  }
}

TEST(WeightFormats, DequantizeAnyColumnRange) {
  for (const WeightFormat& format : get_weight_formats()) {
    if (format.is_integer()) continue;
    const NamedTensors tensors = native::unpack_matrix(format, make_random_native_tensors(format, 1), kColumnCount);
    const QuantizedRow row = QuantizedMatrix(format, tensors, 1, kColumnCount, "layer").get_row(0);
    for (const auto& [first_column, count] : {std::pair(0, 512), std::pair(255, 2), std::pair(70, 300)}) {
      std::vector<float> weights(count);
      dequantize_row(format, row, first_column, weights);
      for (int column = first_column; column < first_column + count; ++column) {
        const std::int64_t group = column / row.group_size;
        const float level = format.has_levels() ? format.levels[row.codes[column]]
                                                : static_cast<float>(row.codes[column] - row.zero_points[group]);
        ASSERT_EQ(weights[column - first_column], level * row.get_scale(group) + row.get_offset(group)) << format.name;
      }
    }
  }
}

TEST(WeightFormats, RejectsStoredTensorsOfAnotherFormat) {
  const WeightFormat& format = get_weight_format("Q3_K");
  const NamedTensors tensors = native::unpack_matrix(format, make_random_native_tensors(format, 1), kColumnCount);
  for (const char* name : {"q2_k", "q4_k", "iq4_nl"}) {
    EXPECT_THAT([&] { return QuantizedMatrix(get_weight_format(name), tensors, 1, kColumnCount, "layer"); },
                throws_input_error("wrong dtype or shape"));
  }
}

TEST(WeightFormats, AreFoundByNameAndBits) {
  for (const WeightFormat& format : get_weight_formats()) EXPECT_EQ(&get_weight_format(format.name), &format);
  EXPECT_EQ(get_integer_format(3).name, "int3");
  EXPECT_EQ(find_gguf_format(3)->name, "q4_0");
  EXPECT_EQ(find_gguf_format(6)->name, "q8_0");
  EXPECT_EQ(find_gguf_format(9), nullptr);
  EXPECT_THAT([] { get_weight_format("q9"); }, throws_input_error("int2, int3"));
}

}  // namespace
}  // namespace espalier::test
