#include "core/io/tensor_reader.h"

#include <algorithm>
#include <cstring>

namespace espalier {
namespace {

constexpr std::size_t kMaxRank = 16;

bool is_row_major(const StridedTensor& tensor) {
  std::int64_t expected_stride = 1;
  for (std::size_t axis = tensor.strides.size(); axis-- > 0;) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != expected_stride) return false;
    expected_stride *= tensor.shape[axis];
  }
  return true;
}

bool are_strides_in_bounds(const StridedTensor& tensor) {
  if (tensor.strides.empty()) return true;
  if (tensor.strides.size() != tensor.shape.size()) return false;
  std::int64_t last_offset = 0;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    std::int64_t axis_offset = 0;
    if (tensor.strides[axis] < 0 ||
        __builtin_mul_overflow(tensor.shape[axis] - 1, tensor.strides[axis], &axis_offset) ||
        __builtin_add_overflow(last_offset, axis_offset, &last_offset)) {
      return false;
    }
  }
  return static_cast<std::size_t>(last_offset) < tensor.storage.size() / get_element_size(tensor.type);
}

std::byte* copy_strided(const StridedTensor& tensor, std::size_t axis, const std::byte* source,
                        std::byte* destination) {
  const std::size_t element_size = get_element_size(tensor.type);
  if (axis == tensor.shape.size())
    return static_cast<std::byte*>(std::memcpy(destination, source, element_size)) + element_size;
  for (std::int64_t index = 0; index < tensor.shape[axis]; ++index) {
    destination = copy_strided(tensor, axis + 1, source + index * tensor.strides[axis] * element_size, destination);
  }
  return destination;
}

}  // namespace

TensorView make_tensor_view(const StridedTensor& tensor, std::string_view name,
                            const std::shared_ptr<const MappedFile>& file) {
  const std::optional<std::size_t> size = compute_byte_size(tensor.type, tensor.shape);
  const bool is_in_bounds = size && tensor.shape.size() <= kMaxRank && *size <= tensor.storage.size() &&
                            (*size == 0 || are_strides_in_bounds(tensor));
  ByteReader(*file).require(is_in_bounds, fmt::format("the shape of {} does not match its data size", name));

  TensorView view{.type = tensor.type, .shape = tensor.shape, .owner = file};
  if (*size == 0) return view;
  const auto file_bytes = std::as_bytes(std::span(tensor.storage)).first(*size);
  if (!is_row_major(tensor)) {
    copy_strided(tensor, 0, file_bytes.data(), allocate_storage(view).data());
  } else if (reinterpret_cast<std::uintptr_t>(file_bytes.data()) % get_element_size(tensor.type) != 0) {
    std::memcpy(allocate_storage(view).data(), file_bytes.data(), file_bytes.size());
    file->release_pages(file_bytes);
  } else {
    view.bytes = file_bytes;
  }
  return view;
}

}  // namespace espalier
