#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "core/common/errors.h"
#include "core/common/files.h"
#include "core/common/tensor_view.h"

namespace espalier {

static_assert(std::endian::native == std::endian::little,
              "checkpoints are little-endian and mapped without conversion");

/// A bounds-checked cursor over a byte range of a file. Reading past the range throws InputError.
class ByteReader {
 public:
  explicit ByteReader(const MappedFile& file) : ByteReader(file, file.get_text()) {}
  ByteReader(const MappedFile& file, std::string_view range) : file_(&file), remaining_(range) {}

  std::string_view get_remaining() const { return remaining_; }

  std::string_view read_bytes(std::uint64_t byte_count) {
    if (byte_count > remaining_.size()) throw_truncated();
    const std::string_view bytes = remaining_.substr(0, byte_count);
    remaining_.remove_prefix(byte_count);
    return bytes;
  }

  template <typename Number>
  Number read() {
    std::array<char, sizeof(Number)> bytes{};
    read_bytes(bytes.size()).copy(bytes.data(), bytes.size());
    return std::bit_cast<Number>(bytes);
  }

  /// Returns a copy of this reader, advanced by `offset` bytes.
  ByteReader at_offset(std::uint64_t offset) const {
    ByteReader reader = *this;
    reader.read_bytes(offset);
    return reader;
  }

  std::string get_file_name() const { return file_->get_path().string(); }

  [[noreturn]] void throw_truncated() const {
    throw InputError("{} is truncated at {} bytes. Download or copy it again", get_file_name(),
                     file_->get_bytes().size());
  }

  void require(bool condition, std::string_view reason) const {
    if (!condition) throw InputError("{} is corrupt: {}. Download or copy it again", get_file_name(), reason);
  }

 private:
  const MappedFile* file_;
  std::string_view remaining_;
};

/// A tensor's layout as read from a file, not yet validated.
struct StridedTensor {
  DataType type = DataType::f32;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;  ///< In elements. Empty for row-major.
  std::string_view storage;           ///< The file's bytes from the first element to the end of the storage.
};

/// Validates `tensor`. Returns a zero-copy view of `file` if it is row-major and aligned, and a copy otherwise.
TensorView make_tensor_view(const StridedTensor& tensor, std::string_view name,
                            const std::shared_ptr<const MappedFile>& file);

}  // namespace espalier
