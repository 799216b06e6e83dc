#include "core/heatmap/stored_sources.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "core/common/errors.h"

namespace espalier::heatmaps {
namespace {

constexpr int kF16MantissaShift = 13;
constexpr int kBf16MantissaShift = 16;

constexpr auto kUnpackedBytes = [] {
  std::array<std::array<float, kBitsPerByte>, 256> table{};
  for (std::size_t byte = 0; byte < table.size(); ++byte) {
    for (int bit = 0; bit < kBitsPerByte; ++bit) table[byte][bit] = static_cast<float>((byte >> bit) & 1);
  }
  return table;
}();

std::uint32_t get_bit(const std::uint8_t* bytes, std::uint64_t index) {
  return (bytes[index / kBitsPerByte] >> (index % kBitsPerByte)) & 1U;
}

/// Vectorizes, whereas a cast from _Float16 is a library call per element.
float f16_to_f32(std::uint16_t half) {
  constexpr float kExponentBias = 0x1p112F;
  const std::uint32_t sign = (half & 0x8000U) << 16;
  return std::bit_cast<float>(sign | (half & 0x7fffU) << kF16MantissaShift) * kExponentBias;
}

float bf16_to_f32(std::uint16_t half) {
  return std::bit_cast<float>(std::uint32_t{half} << kBf16MantissaShift);
}

constexpr auto kWeightTypes = {DataType::f32, DataType::f16, DataType::bf16};
/// The offset into the kept values is indexed once per this many columns.
constexpr std::int64_t kColumnsPerOffset = 512;

}  // namespace

void read_as_f32(const TensorView& tensor, std::int64_t offset, std::span<float> values) {
  if (tensor.type == DataType::f32) {
    std::ranges::copy(tensor.as_span<float>().subspan(offset, values.size()), values.begin());
    return;
  }
  const auto halves = tensor.as_span<std::uint16_t>().subspan(offset, values.size());
  if (tensor.type == DataType::f16) {
    std::ranges::transform(halves, values.begin(), [](std::uint16_t half) { return f16_to_f32(half); });
  } else {
    std::ranges::transform(halves, values.begin(), [](std::uint16_t half) { return bf16_to_f32(half); });
  }
}

void round_to_dtype(DataType type, std::span<float> values) {
  if (type != DataType::f16 && type != DataType::bf16) return;
  const int dropped_bits = type == DataType::f16 ? kF16MantissaShift : kBf16MantissaShift;
  const std::uint32_t rounding_bias = (1U << (dropped_bits - 1)) - 1;
  for (float& value : values) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    // Round half to even.
    value =
        std::bit_cast<float>((bits + rounding_bias + ((bits >> dropped_bits) & 1U)) >> dropped_bits << dropped_bits);
  }
}

std::int64_t count_bits(const std::uint8_t* bytes, std::int64_t count) {
  constexpr std::int64_t kBitsPerWord = 64;
  std::int64_t set_count = 0;
  std::int64_t index = 0;
  for (; index + kBitsPerWord <= count; index += kBitsPerWord) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes + index / kBitsPerByte, sizeof word);
    set_count += std::popcount(word);
  }
  for (; index < count; ++index) set_count += get_bit(bytes, index);
  return set_count;
}

void unpack_bits(const std::uint8_t* bytes, std::int64_t offset, std::span<float> values) {
  for (std::int64_t index = 0; index < std::ssize(values);) {
    if ((offset + index) % kBitsPerByte == 0 && index + kBitsPerByte <= std::ssize(values)) {
      std::ranges::copy(kUnpackedBytes[bytes[(offset + index) / kBitsPerByte]], &values[index]);
      index += kBitsPerByte;
    } else {
      values[index] = static_cast<float>(get_bit(bytes, offset + index));
      ++index;
    }
  }
}

void expand_by_mask(const std::uint8_t* bytes, std::int64_t offset, std::int64_t count, std::span<float> values) {
  // Iterating backwards makes the expansion safe in place. It is branchless, as half the branches would mispredict.
  for (std::int64_t index = std::ssize(values) - 1; index >= 0; --index) {
    const std::uint32_t bit = get_bit(bytes, offset + index);
    count -= bit;
    values[index] = std::bit_cast<float>(std::bit_cast<std::uint32_t>(values[count]) & -bit);
  }
}

float QuantParams::get_scale(const Position& position) const {
  return matrix.get_row(position.row).get_scale(position.column / group_size);
}

int QuantParams::get_level_count() const {
  return sorted_levels.empty() ? 1 << matrix.get_format().code_bits : static_cast<int>(sorted_levels.size());
}

float QuantParams::compute_level_index(float weight, const Position& position) const {
  const QuantizedRow row = matrix.get_row(position.row);
  const std::int64_t group = position.column / group_size;
  const float level = (weight - row.get_offset(group)) / row.get_scale(group);
  if (sorted_levels.empty()) return level + static_cast<float>(row.zero_points[group]);
  const auto below = std::upper_bound(sorted_levels.begin() + 1, sorted_levels.end() - 1, level) - 1;
  return static_cast<float>(below - sorted_levels.begin()) + (level - below[0]) / (below[1] - below[0]);
}

StoredSources::StoredSources(LayerRecord layer, MappedTensors stored)
    : layer_(std::move(layer)), stored_(std::move(stored)) {
  if (!stored_.release_pages) stored_.release_pages = [] {};
}

TensorView StoredSources::get_validated_tensor(const char* name, std::initializer_list<DataType> types,
                                               std::int64_t element_count) const {
  const auto found = stored_.tensors.find(name);
  if (found == stored_.tensors.end() || !std::ranges::contains(types, found->second.type) ||
      std::cmp_not_equal(found->second.bytes.size() / get_element_size(found->second.type), element_count)) {
    throw InputError("the run is corrupt: {} of layer {} is missing or does not match its {} x {} weights", name,
                     layer_.name, layer_.row_count, layer_.column_count);
  }
  return found->second;
}

TensorView StoredSources::get_mask_bits() const {
  return get_validated_tensor(stored::kMask, {DataType::u8},
                              layer_.row_count * ceil_div(layer_.column_count, kBitsPerByte));
}

SharedSource StoredSources::make_source(decltype(HeatmapSource::read_row) read, Pooling pooling) const {
  return std::make_shared<const HeatmapSource>(HeatmapSource{
      {.bottom = layer_.row_count, .right = layer_.column_count}, pooling, std::move(read), stored_.release_pages});
}

SharedSource StoredSources::make_mask_source() const {
  if (!has_tensor(stored::kMask)) return nullptr;
  return make_source(
      [bits = get_mask_bits(), stride = ceil_div(layer_.column_count, kBitsPerByte)](
          std::int64_t row, std::int64_t first_column, std::span<float> values) {
        unpack_bits(&bits.as_span<std::uint8_t>()[row * stride], first_column, values);
      },
      Pooling::mean);
}

SharedSource StoredSources::make_error_source() const {
  if (!has_tensor(stored::kErrorCodes)) return nullptr;
  const float max_error = get_validated_tensor(stored::kMaxError, {DataType::f32}, 1).as_span<float>()[0];
  std::array<float, stored::kMaxErrorCode + 1> errors{};
  for (std::size_t code = 0; code < errors.size(); ++code) {
    errors[code] = static_cast<float>(stored::decode_error(code, max_error));
  }
  return make_source(
      [codes = get_validated_tensor(stored::kErrorCodes, {DataType::u8}, layer_.row_count * layer_.column_count),
       errors, columns = layer_.column_count](std::int64_t row, std::int64_t first_column, std::span<float> values) {
        std::ranges::transform(codes.as_span<std::uint8_t>().subspan(row * columns + first_column, values.size()),
                               values.begin(), [&](std::uint8_t code) { return errors[code]; });
      });
}

SharedSource StoredSources::make_reference_source() const {
  if (!has_tensor(stored::kOriginal)) return nullptr;
  return make_source(
      [weights = get_validated_tensor(stored::kOriginal, kWeightTypes, layer_.row_count * layer_.column_count),
       columns = layer_.column_count](std::int64_t row, std::int64_t first_column, std::span<float> values) {
        read_as_f32(weights, row * columns + first_column, values);
      });
}

std::optional<DataType> StoredSources::get_reference_dtype() const {
  if (!has_tensor(stored::kOriginal)) return std::nullopt;
  return stored_.tensors.at(stored::kOriginal).type;
}

SharedSource StoredSources::make_weight_source(const std::optional<QuantScheme>& scheme, DataType model_dtype) const {
  if (has_tensor(stored::kCodes)) return make_quantized_source(scheme, model_dtype);
  return has_tensor(stored::kValues) ? make_sparse_source() : nullptr;
}

SharedSource StoredSources::make_sparse_source() const {
  const TensorView bits = get_mask_bits();
  const std::int64_t stride = ceil_div(layer_.column_count, kBitsPerByte);
  const std::int64_t offsets_per_row = ceil_div(layer_.column_count, kColumnsPerOffset);
  std::vector<std::int64_t> offsets;
  offsets.reserve(layer_.row_count * offsets_per_row);
  std::int64_t kept_count = 0;
  for (std::int64_t row = 0; row < layer_.row_count; ++row) {
    for (std::int64_t first_column = 0; first_column < layer_.column_count; first_column += kColumnsPerOffset) {
      offsets.push_back(kept_count);
      kept_count += count_bits(&bits.as_span<std::uint8_t>()[row * stride + first_column / kBitsPerByte],
                               std::min(kColumnsPerOffset, layer_.column_count - first_column));
    }
  }
  stored_.release_pages();

  return make_source([bits, stride, offsets_per_row, offsets = std::move(offsets),
                      weights = get_validated_tensor(stored::kValues, kWeightTypes, kept_count)](
                         std::int64_t row, std::int64_t first_column, std::span<float> values) {
    const std::uint8_t* row_data = &bits.as_span<std::uint8_t>()[row * stride];
    const std::int64_t offset_index = first_column / kColumnsPerOffset;
    const std::uint8_t* segment_bits = row_data + offset_index * kColumnsPerOffset / kBitsPerByte;
    const std::int64_t skipped_count = count_bits(segment_bits, first_column % kColumnsPerOffset);
    const std::int64_t count =
        count_bits(segment_bits, first_column % kColumnsPerOffset + std::ssize(values)) - skipped_count;
    read_as_f32(weights, offsets[row * offsets_per_row + offset_index] + skipped_count, values.first(count));
    expand_by_mask(row_data, first_column, count, values);
  });
}

SharedSource StoredSources::make_quantized_source(const std::optional<QuantScheme>& scheme,
                                                  DataType model_dtype) const {
  const std::optional<QuantParams> quant_params = get_quant_params(scheme);
  if (!quant_params) {
    throw InputError("the run is corrupt: layer {} has codes but no {}", layer_.name,
                     scheme ? "scales" : "weight format");
  }
  return make_source([matrix = quant_params->matrix, model_dtype](std::int64_t row, std::int64_t first_column,
                                                                  std::span<float> values) {
    dequantize_row(matrix.get_format(), matrix.get_row(row), first_column, values);
    round_to_dtype(model_dtype, values);
  });
}

std::optional<QuantParams> StoredSources::get_quant_params(const std::optional<QuantScheme>& scheme) const {
  if (!scheme || !has_tensor(stored::kScales)) return std::nullopt;
  const QuantizedMatrix matrix(scheme->get_format(), stored_.tensors, layer_.row_count, layer_.column_count,
                               layer_.name);
  return QuantParams{matrix.get_group_count(), matrix.get_group_size(), matrix,
                     list_sorted_levels(matrix.get_format())};
}

std::vector<float> StoredSources::read_column_values(const char* name) const {
  if (!has_tensor(name)) return {};
  const TensorView tensor = get_validated_tensor(name, {DataType::f32}, layer_.column_count);
  return {tensor.as_span<float>().begin(), tensor.as_span<float>().end()};
}

}  // namespace espalier::heatmaps
