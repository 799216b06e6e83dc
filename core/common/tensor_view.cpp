#include "core/common/tensor_view.h"

#include <stdexcept>

namespace espalier {

std::size_t get_element_size(DataType type) {
  switch (type) {
    case DataType::f64:
    case DataType::i64:
      return 8;
    case DataType::f32:
    case DataType::i32:
      return 4;
    case DataType::f16:
    case DataType::bf16:
    case DataType::i16:
      return 2;
    case DataType::i8:
    case DataType::u8:
    case DataType::boolean:
    case DataType::f8_e4m3:
      return 1;
  }
  throw std::logic_error("unknown data type");
}

std::optional<std::size_t> compute_byte_size(DataType type, std::span<const std::int64_t> shape) {
  auto byte_size = static_cast<std::int64_t>(get_element_size(type));
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(byte_size, extent, &byte_size)) return std::nullopt;
  }
  return byte_size;
}

std::span<std::byte> allocate_storage(TensorView& tensor) {
  const std::size_t size = compute_byte_size(tensor.type, tensor.shape).value();
  const std::shared_ptr<std::byte[]> memory = std::make_unique_for_overwrite<std::byte[]>(size);
  tensor.bytes = {memory.get(), size};
  tensor.owner = memory;
  return {memory.get(), size};
}

}  // namespace espalier
