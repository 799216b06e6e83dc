#pragma once

#include <hdf5.h>

#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/common/tensor_view.h"

namespace espalier::hdf5 {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// HDF5 is not thread-safe, even across files. Every call into it is made under this lock.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_library();

[[noreturn]] void throw_last_error();

template <typename Result>
Result check_result(Result result) {
  if (result < 0) throw_last_error();
  return result;
}

/// RAII owner of an HDF5 identifier of any kind.
class Handle {
 public:
  explicit Handle(hid_t id) : id_(check_result(id)) {}
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  ~Handle();

  operator hid_t() const { return id_; }

  /// Closes the identifier and, unlike the destructor, throws on failure. A full disk may first be reported here.
  void close();

 private:
  hid_t id_;
};

/// Half-precision types are described by their bit fields, which every HDF5 reader converts with no plugin.
Handle to_hdf5_type(DataType type);
DataType to_data_type(hid_t type);

/// UTF-8, of `size` bytes or H5T_VARIABLE.
Handle make_string_type(std::size_t size);

/// Reads a scalar attribute that is a variable-length string. Throws Error if its storage is corrupt.
///
/// Such strings are in a global heap that has no checksum, and a corrupt size there causes an infinite loop or a buffer
/// overrun in HDF5. This gets only the string's heap reference from HDF5, and reads the heap with bounds checks.
std::string read_variable_string(hid_t attribute);

}  // namespace espalier::hdf5
