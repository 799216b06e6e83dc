#include "core/backend/cpu_matmul.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>

#include "core/backend/cpu_threads.h"
#include "core/backend/torch_private.h"

namespace espalier::panels {

MatrixView MatrixView::slice(std::int64_t first_row, std::int64_t max_row_count, std::int64_t first_column,
                             std::int64_t max_column_count) const {
  const std::int64_t offset = first_row * row_stride + first_column * column_stride;
  return {dtype,
          static_cast<const std::byte*>(data) + offset * c10::elementSize(dtype),
          std::min(max_row_count, row_count - first_row),
          std::min(max_column_count, column_count - first_column),
          row_stride,
          column_stride};
}

void pack_panel(const MatrixView& right, std::int64_t panel_index, Word* panel) {
  const MatrixView source = right.slice(0, right.row_count, panel_index * kPanelWidth, kPanelWidth);
  const std::int64_t word_element_count = get_elements_per_word(source.dtype);
  const auto* words = static_cast<const Word*>(source.data);

  if (source.column_stride != 1) {
    get_cpu_kernels().transpose_words(words, source.column_stride / word_element_count, source.column_count,
                                      source.row_count / word_element_count, panel, kPanelWidth);
  } else if (source.dtype == at::kFloat) {
    for (std::int64_t row = 0; row < source.row_count; ++row) {
      std::copy_n(words + row * source.row_stride, source.column_count, panel + row * kPanelWidth);
    }
  } else {
    static constexpr std::array<std::uint16_t, kPanelWidth> kZeros{};
    const auto interleave = get_cpu_kernels().interleave_16bit;
    for (std::int64_t row = 0; row < source.row_count; row += 2) {
      const std::uint16_t* low = static_cast<const std::uint16_t*>(source.data) + row * source.row_stride;
      interleave(low, row + 1 < source.row_count ? low + source.row_stride : kZeros.data(), source.column_count,
                 panel + row / 2 * kPanelWidth);
    }
  }
}

void matmul_panel(const MatrixView& left, const Word* panel, std::int64_t column_count, float* output,
                  std::int64_t output_stride, bool accumulate) {
  run_micro_kernel({left.dtype, left.row_count, column_count, left.column_count, left.data, left.row_stride, panel,
                    kPanelWidth, output, output_stride, accumulate});
}

}  // namespace espalier::panels

namespace espalier::cpu {
namespace {

using panels::kPanelWidth;
using panels::Word;

// A kInnerTileWords slice of one panel and of one row tile of the left operand fit in the L2 cache together.
constexpr std::int64_t kInnerTileWords = 512;
constexpr std::int64_t kTileRows = 128;

panels::MatrixView to_matrix_view(const at::Tensor& matrix) {
  return {matrix.scalar_type(), matrix.const_data_ptr(), matrix.size(0),
          matrix.size(1),       matrix.stride(0),        matrix.stride(1)};
}

Word* get_word_data(const at::Tensor& tensor) {
  return static_cast<Word*>(tensor.data_ptr());
}

bool is_row_major(const at::Tensor& matrix) {
  return matrix.stride(1) == 1 && matrix.stride(0) >= matrix.size(1);
}

bool is_column_major_in_words(const at::Tensor& matrix) {
  const std::int64_t word_element_count = panels::get_elements_per_word(matrix.scalar_type());
  return matrix.stride(0) == 1 && matrix.stride(1) % word_element_count == 0 &&
         matrix.storage_offset() % word_element_count == 0;
}

/// Returns `matrix`^T as a left operand, by transposing its `packed` panels word by word.
at::Tensor transpose_packed(const at::Tensor& packed, const at::Tensor& matrix) {
  const std::int64_t word_count = packed.size(1);
  const std::int64_t column_count = matrix.size(1);
  // The padding avoids cache set conflicts between rows whose length is a power of two.
  const std::int64_t stride = word_count + kernels::kMaxLanes;
  const at::Tensor left = at::empty({column_count, stride}, at::kInt);
  parallel_for_each(packed.size(0), [&](std::int64_t panel) {
    get_cpu_kernels().transpose_words(get_word_data(packed) + panel * word_count * kPanelWidth, kPanelWidth, word_count,
                                      std::min(kPanelWidth, column_count - panel * kPanelWidth),
                                      get_word_data(left) + panel * kPanelWidth * stride, stride);
  });
  return left.narrow(1, 0, word_count).view(matrix.scalar_type());
}

/// The region of a matmul that is computed.
enum class MatmulRegion { full, upper_triangle_of_result, lower_triangle_of_left };

void matmul_region(const Backend& backend, const panels::MatrixView& left, const at::Tensor& packed,
                   const at::Tensor& output, bool accumulate, MatmulRegion region) {
  const std::int64_t word_element_count = panels::get_elements_per_word(left.dtype);
  const std::int64_t panel_count = packed.size(0);
  const std::int64_t inner_word_count = packed.size(1);
  const std::int64_t inner_tile_words = ceil_div(inner_word_count, ceil_div(inner_word_count, kInnerTileWords));
  const bool is_upper = region == MatmulRegion::upper_triangle_of_result;
  const std::int64_t tile_rows = region == MatmulRegion::full ? kTileRows : kPanelWidth;
  const std::int64_t tile_count = ceil_div(left.row_count, tile_rows);
  // A task reuses its cached row tile for consecutive panels, limited so that every thread gets enough tasks.
  const std::int64_t panels_per_task =
      std::clamp<std::int64_t>(tile_count * panel_count / at::get_num_threads() / 32, 1, 16);
  const std::int64_t panel_range_count = ceil_div(panel_count, panels_per_task);
  const Word* right = get_word_data(packed);
  float* output_data = output.data_ptr<float>();
  const std::int64_t column_count = output.size(1);
  const std::int64_t stride = std::max(output.stride(0), column_count);

  parallel_for_each(tile_count * panel_range_count, [&](std::int64_t task) {
    if (backend.stop_token.stop_requested()) return;
    const std::int64_t tile_index = task % tile_count;
    const std::int64_t range_start = task / tile_count * panels_per_task;
    const std::int64_t first = is_upper ? std::max(range_start, tile_index) : range_start;
    const std::int64_t inner_dim =
        region == MatmulRegion::lower_triangle_of_left ? (tile_index + 1) * tile_rows : left.column_count;
    const panels::MatrixView left_rows = left.slice(tile_index * tile_rows, tile_rows, 0, inner_dim);
    for (std::int64_t word = 0; word * word_element_count < left_rows.column_count; word += inner_tile_words) {
      const panels::MatrixView inner_tile =
          left_rows.slice(0, tile_rows, word * word_element_count, inner_tile_words * word_element_count);
      for (std::int64_t panel = first; panel < std::min(range_start + panels_per_task, panel_count); ++panel) {
        panels::matmul_panel(inner_tile, right + (panel * inner_word_count + word) * kPanelWidth,
                             std::min(kPanelWidth, column_count - panel * kPanelWidth),
                             output_data + tile_index * tile_rows * stride + panel * kPanelWidth, stride,
                             accumulate || word > 0);
      }
    }
  });
  backend.throw_if_stopped();
}

}  // namespace

at::Tensor pack_matrix(const at::Tensor& right) {
  const at::Tensor source = is_row_major(right) || is_column_major_in_words(right) ? right : right.contiguous();
  const std::int64_t word_count = ceil_div(source.size(0), panels::get_elements_per_word(source.scalar_type()));
  at::Tensor packed = at::empty({ceil_div(source.size(1), kPanelWidth), word_count, kPanelWidth}, at::kInt);
  parallel_for_each(packed.size(0), [&](std::int64_t panel) {
    panels::pack_panel(to_matrix_view(source), panel, get_word_data(packed) + panel * word_count * kPanelWidth);
  });
  return packed;
}

void matmul(const Backend& backend, const at::Tensor& left, const at::Tensor& packed, const at::Tensor& output,
            bool accumulate) {
  const at::Tensor left_rows = is_row_major(left) ? left : left.clone(at::MemoryFormat::Contiguous);
  matmul_region(backend, to_matrix_view(left_rows), packed, output, accumulate, MatmulRegion::full);
}

void matmul_lower_triangular(const Backend& backend, const at::Tensor& lower, const at::Tensor& packed,
                             const at::Tensor& output) {
  matmul_region(backend, to_matrix_view(lower.contiguous()), packed, output, /*accumulate=*/false,
                MatmulRegion::lower_triangle_of_left);
}

void accumulate_upper_gram(const Backend& backend, const at::Tensor& inputs, const at::Tensor& accumulator) {
  const at::Tensor packed = pack_matrix(inputs.contiguous());
  matmul_region(backend, to_matrix_view(transpose_packed(packed, inputs)), packed, accumulator, /*accumulate=*/true,
                MatmulRegion::upper_triangle_of_result);
}

void accumulate_transposed_matmul(const Backend& backend, const at::Tensor& left, const at::Tensor& right,
                                  const at::Tensor& accumulator) {
  matmul_region(backend, to_matrix_view(transpose_packed(pack_matrix(left.contiguous()), left)),
                pack_matrix(right.contiguous()), accumulator,
                /*accumulate=*/true, MatmulRegion::full);
}

at::Tensor transpose_copy(const at::Tensor& matrix) {
  const std::int64_t row_count = matrix.size(0);
  const std::int64_t column_count = matrix.size(1);
  at::Tensor result = at::empty({column_count, row_count}, at::kFloat);
  parallel_for_each(ceil_div(column_count, kPanelWidth), [&](std::int64_t tile_index) {
    const std::int64_t first = tile_index * kPanelWidth;
    get_cpu_kernels().transpose_words(get_word_data(matrix) + first, matrix.stride(0), row_count,
                                      std::min(kPanelWidth, column_count - first),
                                      get_word_data(result) + first * row_count, row_count);
  });
  return result;
}

}  // namespace espalier::cpu
