#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/common/tensor_view.h"

namespace espalier {

/// The dtype and shape of a tensor, without its data.
struct TensorLayout {
  DataType type = DataType::f32;
  std::vector<std::int64_t> shape;

  std::size_t get_byte_count() const { return compute_byte_size(type, shape).value(); }
  bool operator==(const TensorLayout&) const = default;
};

using NamedLayouts = std::map<std::string, TensorLayout>;

inline TensorLayout get_layout(const TensorView& tensor) {
  return {tensor.type, tensor.shape};
}

/// Allocates a tensor, and calls `fill` with its memory as a span of `Element`.
template <typename Element = std::byte, typename Fill>
TensorView make_tensor(const TensorLayout& layout, const Fill& fill) {
  TensorView tensor{.type = layout.type, .shape = layout.shape};
  const std::span<std::byte> bytes = allocate_storage(tensor);
  fill(std::span(reinterpret_cast<Element*>(bytes.data()), bytes.size() / sizeof(Element)));
  return tensor;
}

inline TensorView make_full_u8(const std::vector<std::int64_t>& shape, int value) {
  return make_tensor({DataType::u8, shape},
                     [value](std::span<std::byte> bytes) { std::ranges::fill(bytes, static_cast<std::byte>(value)); });
}

/// Returns i64 [values.size()].
inline TensorView make_i64_tensor(const std::vector<std::int64_t>& values) {
  return make_tensor<std::int64_t>({DataType::i64, {std::ssize(values)}}, [&](std::span<std::int64_t> elements) {
    std::ranges::copy(values, elements.begin());
  });
}

}  // namespace espalier
