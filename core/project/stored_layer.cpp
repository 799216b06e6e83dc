#include "core/project/stored_layer.h"

#include <algorithm>

#include "core/common/errors.h"

namespace espalier {
namespace {

template <typename Element>
const Element* find_row(const TensorView& tensor, std::int64_t row, std::int64_t row_size) {
  return tensor.bytes.empty() ? nullptr : &tensor.as_span<Element>()[row * row_size];
}

}  // namespace

QuantizedMatrix::QuantizedMatrix(const WeightFormat& format, const NamedTensors& tensors, std::int64_t row_count,
                                 std::int64_t column_count, const std::string& module)
    : format_(&format), row_count_(row_count), column_count_(column_count) {
  const auto get_row_size = [&](const char* name, DataType type) {
    const std::int64_t byte_count = tensors.contains(name) ? std::ssize(tensors.at(name).bytes) : 0;
    return std::max<std::int64_t>(1, byte_count / row_count / static_cast<std::int64_t>(get_element_size(type)));
  };
  const auto get_tensor = [&](const char* name, DataType type, std::int64_t row_size, bool is_consistent = true) {
    const auto found = tensors.find(name);
    if (found == tensors.end() || found->second.type != type || !is_consistent ||
        found->second.bytes.size() != row_count * row_size * get_element_size(type)) {
      throw InputError("the stored tensor {} of layer {} is missing or has the wrong dtype or shape", name, module);
    }
    return found->second;
  };
  group_count_ = get_row_size(stored::kScales, DataType::f16);
  const bool has_format_groups = format.group_size == 0 || group_count_ * format.group_size == column_count;
  scales_ = get_tensor(stored::kScales, DataType::f16, group_count_, has_format_groups);
  zero_points_ = get_tensor(stored::kZeros, DataType::u8, group_count_);
  if (tensors.contains(stored::kCodes)) codes_ = get_tensor(stored::kCodes, DataType::u8, column_count);
  if (!format.has_levels() && !tensors.contains(stored::kSuperScales)) return;

  super_block_count_ = get_row_size(stored::kSuperScales, DataType::f32);
  const bool has_format_blocks = !format.gguf || super_block_count_ * format.block_size == column_count;
  super_scales_ = get_tensor(stored::kSuperScales, DataType::f32, super_block_count_,
                             has_format_blocks && group_count_ % super_block_count_ == 0);
  if (format.has_offsets()) super_offsets_ = get_tensor(stored::kSuperOffsets, DataType::f32, super_block_count_);
}

QuantizedRow QuantizedMatrix::get_row(std::int64_t row) const {
  return {find_row<std::uint8_t>(codes_, row, column_count_),
          find_row<Half>(scales_, row, group_count_),
          find_row<std::uint8_t>(zero_points_, row, group_count_),
          get_group_size(),
          find_row<float>(super_scales_, row, super_block_count_),
          find_row<float>(super_offsets_, row, super_block_count_),
          group_count_ / super_block_count_};
}

}  // namespace espalier
