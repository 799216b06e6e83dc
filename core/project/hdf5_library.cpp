#include "core/project/hdf5_library.h"

#include <unistd.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace espalier::hdf5 {
namespace {

constexpr std::array kDataTypes{DataType::u8,  DataType::f32, DataType::f16, DataType::bf16, DataType::f64,
                                DataType::i64, DataType::i32, DataType::i16, DataType::i8,   DataType::boolean};

Handle make_half_type(std::size_t exponent_bits) {
  constexpr std::size_t kSignBit = 15;
  const std::size_t mantissa_bits = kSignBit - exponent_bits;
  Handle type(H5Tcopy(H5T_IEEE_F32LE));
  check_result(H5Tset_fields(type, kSignBit, mantissa_bits, exponent_bits, 0, mantissa_bits));
  check_result(H5Tset_size(type, 2));
  check_result(H5Tset_ebias(type, (1U << (exponent_bits - 1)) - 1));
  return type;
}

// h5py reads this enumeration as NumPy's bool.
Handle make_boolean_type() {
  constexpr std::int8_t kFalse = 0;
  constexpr std::int8_t kTrue = 1;
  Handle type(H5Tenum_create(H5T_STD_I8LE));
  check_result(H5Tenum_insert(type, "FALSE", &kFalse));
  check_result(H5Tenum_insert(type, "TRUE", &kTrue));
  return type;
}

// For a failed system call, HDF5 embeds the errno message in a dump of the call's arguments.
std::string extract_error_cause(std::string_view description) {
  constexpr std::string_view kMessagePrefix = "error message = '";
  const std::size_t prefix_position = description.find(kMessagePrefix);
  if (prefix_position == std::string_view::npos) return std::string(description);
  description.remove_prefix(prefix_position + kMessagePrefix.size());
  return std::string(description.substr(0, description.find('\'')));
}

// The layouts are those of the HDF5 file format specification, "Global Heap", with 8-byte offsets and lengths.
struct [[gnu::packed]] HeapReference {
  std::uint32_t length;
  std::uint64_t collection_address;
  std::uint32_t object_index;
};

struct CollectionHeader {
  std::array<char, 8> signature;
  std::uint64_t size;
};

struct ObjectHeader {
  std::uint16_t index;  ///< 0 marks the free space, which ends the collection.
  std::array<std::uint16_t, 3> unused;
  std::uint64_t size;
};

constexpr std::uint64_t kObjectAlignment = 8;

/// A no-op conversion from a string to opaque bytes, which exposes the heap reference as stored in the file.
herr_t preserve_reference(hid_t source, hid_t /*destination*/, H5T_cdata_t* data, std::size_t /*count*/,
                          std::size_t /*stride*/, std::size_t /*background_stride*/, void* /*buffer*/,
                          void* /*background*/, hid_t /*transfer*/) {
  return data->command != H5T_CONV_INIT || H5Tis_variable_str(source) > 0 ? 0 : -1;
}

HeapReference read_reference(hid_t attribute) {
  const Handle opaque(H5Tcreate(H5T_OPAQUE, sizeof(HeapReference)));
  [[maybe_unused]] static const herr_t registered = check_result(
      H5Tregister(H5T_PERS_SOFT, "heap reference", make_string_type(H5T_VARIABLE), opaque, preserve_reference));
  if (H5Aget_storage_size(attribute) != sizeof(HeapReference)) throw Error("a text attribute is not a scalar string");
  HeapReference reference{};
  check_result(H5Aread(attribute, opaque, &reference));
  return reference;
}

[[noreturn]] void throw_corrupt_heap() {
  throw Error("the storage of its text attributes is corrupt");
}

void read_exactly(int file, std::uint64_t offset, void* buffer, std::size_t size) {
  if (pread(file, buffer, size, static_cast<off_t>(offset)) != static_cast<ssize_t>(size)) throw_corrupt_heap();
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_library() {
  static std::recursive_mutex mutex;
  std::unique_lock lock(mutex);
  // After a failed close, HDF5's atexit handler would crash on the half-closed file.
  [[maybe_unused]] static const herr_t atexit_disabled = H5dont_atexit();
  [[maybe_unused]] thread_local const herr_t auto_print_disabled = H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  return lock;
}

void throw_last_error() {
  std::string innermost_message = "HDF5 failed";
  const auto store_message = [](unsigned, const H5E_error2_t* error, void* text) {
    if (error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return herr_t{0};
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_DOWNWARD, store_message, &innermost_message);
  throw Error(extract_error_cause(innermost_message));
}

Handle::~Handle() {
  if (id_ == H5I_INVALID_HID) return;
  const auto lock = lock_library();
  H5Idec_ref(id_);
}

void Handle::close() {
  const auto lock = lock_library();
  check_result(H5Idec_ref(std::exchange(id_, H5I_INVALID_HID)));
}

Handle to_hdf5_type(DataType type) {
  switch (type) {
    case DataType::f64:
      return Handle(H5Tcopy(H5T_IEEE_F64LE));
    case DataType::f32:
      return Handle(H5Tcopy(H5T_IEEE_F32LE));
    case DataType::f16:
      return make_half_type(5);
    case DataType::bf16:
      return make_half_type(8);
    case DataType::i64:
      return Handle(H5Tcopy(H5T_STD_I64LE));
    case DataType::i32:
      return Handle(H5Tcopy(H5T_STD_I32LE));
    case DataType::i16:
      return Handle(H5Tcopy(H5T_STD_I16LE));
    case DataType::i8:
      return Handle(H5Tcopy(H5T_STD_I8LE));
    case DataType::u8:
      return Handle(H5Tcopy(H5T_STD_U8LE));
    case DataType::boolean:
      return make_boolean_type();
    case DataType::f8_e4m3:
      break;
  }
  throw std::logic_error("unknown data type");
}

DataType to_data_type(hid_t type) {
  for (const DataType candidate : kDataTypes) {
    if (check_result(H5Tequal(type, to_hdf5_type(candidate))) > 0) return candidate;
  }
  throw Error("it contains data of an unknown type");
}

Handle make_string_type(std::size_t size) {
  Handle type(H5Tcopy(H5T_C_S1));
  check_result(H5Tset_size(type, size));
  check_result(H5Tset_cset(type, H5T_CSET_UTF8));
  return type;
}

std::string read_variable_string(hid_t attribute) {
  const auto lock = lock_library();
  const HeapReference reference = read_reference(attribute);
  if (reference.length == 0) return "";
  const Handle file(H5Iget_file_id(attribute));
  hsize_t file_size = 0;
  check_result(H5Fget_filesize(file, &file_size));
  void* handle = nullptr;
  check_result(H5Fget_vfd_handle(file, H5P_DEFAULT, &handle));
  const int descriptor = *static_cast<const int*>(handle);

  CollectionHeader header{};
  read_exactly(descriptor, reference.collection_address, &header, sizeof header);
  if (std::string_view(header.signature.data(), 4) != "GCOL" || header.size > file_size) throw_corrupt_heap();
  std::string collection(header.size, '\0');
  read_exactly(descriptor, reference.collection_address, collection.data(), collection.size());

  ObjectHeader object{};
  for (std::uint64_t offset = sizeof header; offset + sizeof object <= collection.size();) {
    offset += collection.copy(reinterpret_cast<char*>(&object), sizeof object, offset);
    if (object.index == 0 || object.size > collection.size() - offset) break;
    if (object.index == reference.object_index && object.size == reference.length)
      return collection.substr(offset, object.size);
    offset += (object.size + kObjectAlignment - 1) / kObjectAlignment * kObjectAlignment;
  }
  throw_corrupt_heap();
}

}  // namespace espalier::hdf5
