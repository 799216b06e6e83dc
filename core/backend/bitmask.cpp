#include "core/backend/bitmask.h"

#include <ATen/ATen.h>

#include <bit>
#include <numeric>
#include <span>

#include "core/backend/cpu_threads.h"
#include "core/common/errors.h"

namespace espalier {
namespace {

at::Tensor make_bit_values(const at::TensorOptions& options) {
  return at::pow(2, at::arange(8, options));
}

at::Tensor unpack_bits(const at::Tensor& bitmask, std::int64_t column_count) {
  return (bitmask.unsqueeze(2) & make_bit_values(bitmask.options())).flatten(1).slice(1, 0, column_count).to(at::kBool);
}

/// Iterates over set bits on the CPU, where LibTorch's masked operators are serial and mispredict half their branches.
class BitmaskIndex {
 public:
  explicit BitmaskIndex(const at::Tensor& bitmask) : bitmask_(bitmask.contiguous()), row_offsets_(bitmask.size(0) + 1) {
    parallel_for_each(bitmask.size(0), [&](std::int64_t row) {
      for_each_word(row, [&](std::int64_t, std::uint64_t bits) { row_offsets_[row + 1] += std::popcount(bits); });
    });
    std::partial_sum(row_offsets_.begin(), row_offsets_.end(), row_offsets_.begin());
  }

  const std::vector<std::int64_t>& get_row_offsets() const { return row_offsets_; }
  std::int64_t get_nonzero_count() const { return row_offsets_.back(); }

  /// Calls `visit` with each element of `matrix` whose bit is set and the corresponding element of `values`.
  template <typename Visit>
  void for_each_nonzero(const at::Tensor& matrix, const at::Tensor& values, const Visit& visit) const {
    const std::int64_t column_count = matrix.size(1);
    const auto visit_rows = [&]<typename Element>(Element* entries) {
      parallel_for_each(matrix.size(0), [&](std::int64_t row) {
        Element* value = static_cast<Element*>(values.data_ptr()) + row_offsets_[row];
        for_each_word(row, [&](std::int64_t first_column, std::uint64_t bits) {
          if (first_column + std::bit_width(bits) > column_count)
            throw InputError("the stored bitmask is corrupt: row {} has a bit set beyond its {} columns", row,
                             column_count);
          for (; bits != 0; bits &= bits - 1)
            visit(entries[row * column_count + first_column + std::countr_zero(bits)], *value++);
        });
      });
    };
    if (matrix.itemsize() == 1) {
      visit_rows(static_cast<std::uint8_t*>(matrix.data_ptr()));
    } else if (matrix.itemsize() == 2) {
      visit_rows(static_cast<std::uint16_t*>(matrix.data_ptr()));
    } else {
      visit_rows(static_cast<std::uint32_t*>(matrix.data_ptr()));
    }
  }

 private:
  template <typename Visit>
  void for_each_word(std::int64_t row, const Visit& visit) const {
    const std::int64_t row_bytes = bitmask_.size(1);
    const std::uint8_t* row_data = bitmask_.const_data_ptr<std::uint8_t>() + row * row_bytes;
    for (std::int64_t byte_offset = 0; byte_offset < row_bytes; byte_offset += 8) {
      std::uint64_t bits = 0;
      std::memcpy(&bits, row_data + byte_offset, std::min<std::int64_t>(8, row_bytes - byte_offset));
      visit(byte_offset * 8, bits);
    }
  }

  at::Tensor bitmask_;
  std::vector<std::int64_t> row_offsets_;
};

}  // namespace

at::Tensor pack_bits(const at::Tensor& keep_mask) {
  const std::int64_t padding = -keep_mask.size(1) & 7;
  const at::Tensor padded = padding > 0 ? at::constant_pad_nd(keep_mask, {0, padding}) : keep_mask;
  return at::mv(padded.reshape({-1, 8}), make_bit_values(keep_mask.options()))
      .to(at::kByte)
      .view({keep_mask.size(0), -1});
}

at::Tensor gather_masked(const at::Tensor& matrix, const at::Tensor& bitmask) {
  if (!matrix.is_cpu()) return matrix.flatten().masked_select(unpack_bits(bitmask, matrix.size(1)).flatten());
  const BitmaskIndex bitmask_index(bitmask);
  at::Tensor values = at::empty({bitmask_index.get_nonzero_count()}, matrix.options());
  bitmask_index.for_each_nonzero(matrix.contiguous(), values, [](const auto& entry, auto& value) { value = entry; });
  return values;
}

at::Tensor compute_row_offsets(const at::Tensor& bitmask) {
  return at::tensor(BitmaskIndex(bitmask).get_row_offsets()).slice(0, 0, -1);
}

at::Tensor scatter_masked(const at::Tensor& values, const at::Tensor& bitmask, std::int64_t column_count) {
  at::Tensor matrix = at::zeros({bitmask.size(0), column_count}, values.options());
  const auto validate_count = [&](std::int64_t count) {
    if (count != values.numel())
      throw InputError("the stored bitmask does not match its values: {} set bits, {} values", count, values.numel());
  };
  if (!values.is_cpu()) {
    const at::Tensor mask = unpack_bits(bitmask, column_count);
    validate_count(mask.count_nonzero().item<std::int64_t>());
    return matrix.masked_scatter_(mask, values);
  }
  const BitmaskIndex bitmask_index(bitmask);
  validate_count(bitmask_index.get_nonzero_count());
  bitmask_index.for_each_nonzero(matrix, values, [](auto& entry, const auto& value) { entry = value; });
  return matrix;
}

}  // namespace espalier
