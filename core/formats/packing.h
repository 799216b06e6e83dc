#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/common/tensor_view.h"
#include "core/formats/tensor_layout.h"

/// Converts codes of up to 8 bits between one code per byte and an LSB-first bitstream.
namespace espalier {

/// Returns u8 [ceil(code_count * bits / 8)].
TensorLayout get_bitstream_layout(std::int64_t code_count, int bits);
TensorView pack_bitstream(const TensorView& codes, int bits);
/// `packed` must have the layout that `get_bitstream_layout` gives for the element count of `shape`.
TensorView unpack_bitstream(const TensorView& packed, int bits, const std::vector<std::int64_t>& shape);

/// Returns the number of 32-bit words in a packed row of `code_count` codes.
std::int64_t get_packed_word_count(std::int64_t code_count, int bits);
/// Returns i32 [rows, words]. Each row is a separate bitstream.
TensorView pack_rows(const TensorView& codes, int bits);

// Dtype-agnostic transpose, gather and scatter for elements of 1, 2 or 4 bytes. A mask is
// u8 [rows, ceil(columns / 8)], LSB first, with 1 for a kept element.

TensorView transpose_matrix(const TensorView& matrix);

std::int64_t count_kept(std::span<const std::byte> mask);
/// Returns each row's offset in the array of kept elements (CSR row offsets).
std::vector<std::int64_t> compute_row_offsets(const TensorView& mask);

/// Returns the kept elements in row-major order.
TensorView gather_kept(const TensorView& matrix, const TensorView& mask);
/// The inverse of `gather_kept`; other elements of `matrix` are unchanged. Throws InputError for an inconsistent mask.
void scatter_kept(const TensorView& values, const TensorView& mask, std::int64_t columns, std::span<std::byte> matrix);

}  // namespace espalier
