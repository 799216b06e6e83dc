#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace espalier {

enum class DataType { f64, f32, f16, bf16, i64, i32, i16, i8, u8, boolean, f8_e4m3 };

std::size_t get_element_size(DataType type);

/// Returns nullopt if a dimension of `shape` is negative or the size overflows.
std::optional<std::size_t> compute_byte_size(DataType type, std::span<const std::int64_t> shape);

/// A row-major array in host memory, for passing tensors between files and Torch without a copy.
struct TensorView {
  DataType type = DataType::f32;
  std::vector<std::int64_t> shape;
  std::span<const std::byte> bytes;   ///< Aligned for `type`.
  std::shared_ptr<const void> owner;  ///< Keeps `bytes` alive.

  template <typename Element>
  std::span<const Element> as_span() const {
    return {reinterpret_cast<const Element*>(bytes.data()), bytes.size() / sizeof(Element)};
  }
};

/// Allocates uninitialized storage for the type and shape of `tensor`, which owns it. Returns a writable span.
std::span<std::byte> allocate_storage(TensorView& tensor);

using NamedTensors = std::map<std::string, TensorView>;

/// Memory-mapped tensors. Only the pages that are accessed become resident.
struct MappedTensors {
  NamedTensors tensors;
  /// Evicts the resident pages; the views stay valid. Thread-safe. Empty if nothing is mapped.
  std::function<void()> release_pages;
};

}  // namespace espalier
