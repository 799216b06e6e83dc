#include "core/formats/packing.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/common/errors.h"
#include "core/common/numbers.h"
#include "core/formats/float_types.h"
#include "core/formats/tensor_layout.h"

namespace espalier {
namespace {

// Eight codes occupy 8 bytes unpacked and `bits` bytes packed. Three shift-and-mask steps merge or split lanes.
constexpr std::size_t kCodesPerWord = 8;
constexpr std::uint64_t kLanes16 = 0x0001000100010001;
constexpr std::uint64_t kLanes32 = 0x0000000100000001;

constexpr std::uint64_t make_low_mask(int bit_count) {
  return (std::uint64_t{1} << bit_count) - 1;
}

std::uint64_t pack_word(std::uint64_t word, int bits) {
  word = (word & 0xFF * kLanes16) | (word >> 8 & 0xFF * kLanes16) << bits;
  word = (word & 0xFFFF * kLanes32) | (word >> 16 & 0xFFFF * kLanes32) << 2 * bits;
  return (word & make_low_mask(32)) | (word >> 32) << 4 * bits;
}

std::uint64_t unpack_word(std::uint64_t word, int bits) {
  word = (word & make_low_mask(4 * bits)) | (word >> 4 * bits & make_low_mask(4 * bits)) << 32;
  word = (word & make_low_mask(2 * bits) * kLanes32) | (word >> 2 * bits & make_low_mask(2 * bits) * kLanes32) << 16;
  return (word & make_low_mask(bits) * kLanes16) | (word >> bits & make_low_mask(bits) * kLanes16) << 8;
}

/// Applies `transform` to 64-bit words that are `source_stride` and `destination_stride` bytes apart. Partial words are
/// zero-extended or truncated, and the rest of `destination` is zeroed.
template <typename Transform>
void transform_words(std::span<const std::byte> source, std::size_t source_stride, std::span<std::byte> destination,
                     std::size_t destination_stride, Transform transform) {
  std::size_t read_offset = 0;
  std::size_t write_offset = 0;
  const auto transform_word = [&](std::size_t read_size, std::size_t write_size) {
    std::uint64_t word = 0;
    std::memcpy(&word, source.data() + read_offset, read_size);
    word = transform(word);
    std::memcpy(destination.data() + write_offset, &word, write_size);
    read_offset += source_stride;
    write_offset += destination_stride;
  };
  constexpr std::size_t kWordSize = sizeof(std::uint64_t);
  while (read_offset + kWordSize <= source.size() && write_offset + kWordSize <= destination.size())
    transform_word(kWordSize, kWordSize);
  while (read_offset < source.size() && write_offset < destination.size()) {
    transform_word(std::min(kWordSize, source.size() - read_offset),
                   std::min(kWordSize, destination.size() - write_offset));
  }
  if (write_offset < destination.size()) std::ranges::fill(destination.subspan(write_offset), std::byte{});
}

void pack_codes(std::span<const std::byte> codes, int bits, std::span<std::byte> packed) {
  transform_words(codes, kCodesPerWord, packed, bits, [bits](std::uint64_t word) { return pack_word(word, bits); });
}

constexpr std::size_t kWordBytes = sizeof(std::uint64_t);

/// Calls `visit` with an unsigned integer that has the element size of `type`.
template <typename Visitor>
auto dispatch_element_size(DataType type, const Visitor& visit) {
  if (get_element_size(type) == 1) return visit(std::uint8_t{});
  if (get_element_size(type) == 2) return visit(std::uint16_t{});
  return visit(std::uint32_t{});
}

[[gnu::always_inline]] inline std::uint64_t load_word(std::span<const std::byte> bytes, std::size_t offset) {
  std::uint64_t word = 0;
  if (offset + kWordBytes <= bytes.size()) {
    std::memcpy(&word, &bytes[offset], kWordBytes);
  } else {
    std::memcpy(&word, &bytes[offset], bytes.size() - offset);
  }
  return word;
}

ESPALIER_ALSO_FOR_AVX2 std::int64_t count_set_bits(std::span<const std::byte> bytes) {
  std::int64_t count = 0;
  for (std::size_t offset = 0; offset < bytes.size(); offset += kWordBytes) {
    count += std::popcount(load_word(bytes, offset));
  }
  return count;
}

/// Calls `visit` with the row-major index of each kept element.
template <typename Visitor>
void for_each_kept(const TensorView& mask, std::size_t columns, Visitor visit) {
  const auto rows = static_cast<std::size_t>(mask.shape.at(0));
  const auto row_bytes = static_cast<std::size_t>(mask.shape.at(1));
  for (std::size_t row = 0; row < rows; ++row) {
    const auto mask_row = mask.bytes.subspan(row * row_bytes, row_bytes);
    for (std::size_t offset = 0; offset < row_bytes; offset += kWordBytes) {
      std::uint64_t word = load_word(mask_row, offset);
      if (8 * offset + std::bit_width(word) > columns)
        throw InputError("a stored mask is corrupt: it has bits set past column {}", columns);
      for (; word != 0; word &= word - 1) visit(row * columns + 8 * offset + std::countr_zero(word));
    }
  }
}

}  // namespace

TensorLayout get_bitstream_layout(std::int64_t code_count, int bits) {
  return {DataType::u8, {ceil_div(code_count * bits, 8)}};
}

TensorView pack_bitstream(const TensorView& codes, int bits) {
  return make_tensor(get_bitstream_layout(std::ssize(codes.bytes), bits),
                     [&](std::span<std::byte> packed) { pack_codes(codes.bytes, bits, packed); });
}

TensorView unpack_bitstream(const TensorView& packed, int bits, const std::vector<std::int64_t>& shape) {
  return make_tensor({DataType::u8, shape}, [&](std::span<std::byte> codes) {
    transform_words(packed.bytes, bits, codes, kCodesPerWord,
                    [bits](std::uint64_t word) { return unpack_word(word, bits); });
  });
}

std::int64_t get_packed_word_count(std::int64_t code_count, int bits) {
  return ceil_div(code_count * bits, 32);
}

TensorView pack_rows(const TensorView& codes, int bits) {
  const std::int64_t rows = codes.shape.at(0);
  const std::int64_t columns = codes.shape.at(1);
  return make_tensor({DataType::i32, {rows, get_packed_word_count(columns, bits)}}, [&](std::span<std::byte> words) {
    const std::size_t row_bytes = words.size() / rows;
    for (std::int64_t row = 0; row < rows; ++row) {
      pack_codes(codes.bytes.subspan(row * columns, columns), bits, words.subspan(row * row_bytes, row_bytes));
    }
  });
}

TensorView transpose_matrix(const TensorView& matrix) {
  constexpr std::int64_t kTileRows = 16;
  const std::int64_t rows = matrix.shape.at(0);
  const std::int64_t columns = matrix.shape.at(1);
  return dispatch_element_size(matrix.type, [&]<typename Element>(Element) {
    return make_tensor<Element>({matrix.type, {columns, rows}},
                                [=, source = matrix.as_span<Element>()](std::span<Element> destination) {
                                  for (std::int64_t row_begin = 0; row_begin < rows; row_begin += kTileRows) {
                                    const std::int64_t row_end = std::min(rows, row_begin + kTileRows);
                                    for (std::int64_t column = 0; column < columns; ++column) {
                                      for (std::int64_t row = row_begin; row < row_end; ++row)
                                        destination[column * rows + row] = source[row * columns + column];
                                    }
                                  }
                                });
  });
}

std::int64_t count_kept(std::span<const std::byte> mask) {
  return count_set_bits(mask);
}

std::vector<std::int64_t> compute_row_offsets(const TensorView& mask) {
  const std::int64_t row_bytes = mask.shape.at(1);
  std::vector<std::int64_t> offsets(mask.shape.at(0));
  for (std::int64_t row = 1; row < std::ssize(offsets); ++row) {
    offsets[row] = offsets[row - 1] + count_kept(mask.bytes.subspan((row - 1) * row_bytes, row_bytes));
  }
  return offsets;
}

TensorView gather_kept(const TensorView& matrix, const TensorView& mask) {
  return dispatch_element_size(matrix.type, [&]<typename Element>(Element) {
    return make_tensor<Element>({matrix.type, {count_kept(mask.bytes)}}, [&](std::span<Element> values) {
      for_each_kept(mask, matrix.shape.at(1),
                    [source = matrix.as_span<Element>(), destination = values.data()](std::size_t index) mutable {
                      *destination++ = source[index];
                    });
    });
  });
}

void scatter_kept(const TensorView& values, const TensorView& mask, std::int64_t columns, std::span<std::byte> matrix) {
  if (values.shape != std::vector{count_kept(mask.bytes)}) throw InputError("a stored mask does not match its values");
  dispatch_element_size(values.type, [&]<typename Element>(Element) {
    for_each_kept(mask, columns,
                  [source = values.as_span<Element>().data(), destination = reinterpret_cast<Element*>(matrix.data())](
                      std::size_t index) mutable { destination[index] = *source++; });
  });
}

}  // namespace espalier
