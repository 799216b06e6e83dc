#include "core/project/hdf5_node.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <array>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/common/atomic_files.h"
#include "core/common/hash.h"
#include "core/project/hdf5_library.h"

namespace espalier::hdf5 {
namespace {

constexpr const char* kChecksumAttribute = "xxh3";
constexpr hsize_t kAlignmentThreshold = 4096;
constexpr hsize_t kAlignment = 64;
constexpr std::size_t kEarlyWritebackBytes = std::size_t{4} << 20;

/// Overlaps disk writes with hashing and copying the next tensor, instead of deferring them to the final fsync.
void start_writeback(hid_t node) {
  void* descriptor = nullptr;
  check_result(H5Fget_vfd_handle(Handle(H5Iget_file_id(node)), H5P_DEFAULT, &descriptor));
  sync_file_range(*static_cast<const int*>(descriptor), 0, 0, SYNC_FILE_RANGE_WRITE);
}

/// HDF5 keeps a variable-length string in a global heap that has no checksum. An integer attribute is in the object
/// header, which has one.
std::string get_checksum_name(const char* attribute_name) {
  return fmt::format("{}_{}", attribute_name, kChecksumAttribute);
}

std::int64_t compute_checksum(std::string_view text) {
  return static_cast<std::int64_t>(std::stoull(compute_hash(text), nullptr, 16));
}

Handle make_file_access_list() {
  Handle access(H5Pcreate(H5P_FILE_ACCESS));
  check_result(H5Pset_fapl_sec2(access));
  // The 1.8 format checksums its own structures.
  check_result(H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18));
  // Alignment lets a tensor be used directly from a memory mapping.
  check_result(H5Pset_alignment(access, kAlignmentThreshold, kAlignment));
  // No file is modified in place, so locking is unnecessary; it would only fail with readers and network file systems.
  check_result(H5Pset_file_locking(access, false, true));
  return access;
}

using Json = nlohmann::json;

struct Column {
  std::string name;
  std::optional<DataType> type;  ///< Unset for a string column.
  std::size_t offset = 0;
  std::size_t size = 0;
};

std::vector<Column> infer_columns(const Json& rows) {
  std::vector<Column> columns;
  std::size_t offset = 0;
  for (const auto& [name, first_value] : rows.front().items()) {
    Column column{.name = name, .offset = offset};
    if (first_value.is_string()) {
      for (const Json& row : rows) {
        column.size = std::max(column.size, row.at(name).get_ref<const std::string&>().size() + 1);
      }
    } else {
      const DataType number_type = first_value.is_number_integer() ? DataType::i64 : DataType::f64;
      column.type = first_value.is_boolean() ? DataType::boolean : number_type;
      column.size = get_element_size(*column.type);
    }
    offset += column.size;
    columns.push_back(std::move(column));
  }
  return columns;
}

std::vector<Column> read_columns(hid_t row_type) {
  std::vector<Column> columns(static_cast<std::size_t>(check_result(H5Tget_nmembers(row_type))));
  for (unsigned index = 0; index < columns.size(); ++index) {
    const Handle type(H5Tget_member_type(row_type, index));
    const std::unique_ptr<char, decltype(&H5free_memory)> name(H5Tget_member_name(row_type, index), H5free_memory);
    Column& column = columns[index];
    column = {.name = name.get(), .offset = H5Tget_member_offset(row_type, index), .size = H5Tget_size(type)};
    if (H5Tget_class(type) != H5T_STRING || H5Tis_variable_str(type) != 0) column.type = to_data_type(type);
    if (column.offset + column.size > H5Tget_size(row_type)) throw Error("a table's column lies outside its row");
  }
  return columns;
}

void write_cell(const Column& column, const Json& value, std::byte* row) {
  const auto store_scalar = [&](auto scalar) { std::memcpy(row + column.offset, &scalar, sizeof scalar); };
  if (!column.type) {
    std::memcpy(row + column.offset, value.get_ref<const std::string&>().data(),
                value.get_ref<const std::string&>().size());
  } else if (column.type == DataType::boolean) {
    store_scalar(value.get<bool>());
  } else if (column.type == DataType::i64) {
    store_scalar(value.get<std::int64_t>());
  } else {
    store_scalar(value.is_null() ? std::nan("") : value.get<double>());
  }
}

Json read_cell(const Column& column, const std::byte* row) {
  const auto* cell = reinterpret_cast<const char*>(row + column.offset);
  const auto load_scalar = [&](auto scalar) {
    std::memcpy(&scalar, cell, sizeof scalar);
    return scalar;
  };
  if (!column.type) return std::string(cell, strnlen(cell, column.size));
  if (column.type == DataType::boolean) return *cell != 0;
  if (column.type == DataType::i64) return load_scalar(std::int64_t{});
  if (column.type == DataType::f64) return load_scalar(double{});
  throw Error("a table's column has an unknown type");
}

}  // namespace

Node Node::open_file(const std::filesystem::path& path) {
  const auto lock = lock_library();
  return Node(H5Fopen(path.c_str(), H5F_ACC_RDONLY, make_file_access_list()));
}

void Node::write_file(const std::filesystem::path& path, const std::function<void(const Node&)>& write_contents,
                      OverwritePolicy overwrite_policy) {
  StagedPath staged(path);
  try {
    auto lock = lock_library();
    Node file(H5Fcreate(staged.get_path().c_str(), H5F_ACC_EXCL, H5P_DEFAULT, make_file_access_list()));
    lock.unlock();
    write_contents(file);
    file.handle_.close();
  } catch (const Error& error) {
    throw std::runtime_error(fmt::format("cannot write {}: {}", path.string(), error.what()));
  }
  staged.commit(overwrite_policy);
}

void Node::verify_datasets(const std::shared_ptr<const MappedFile>& mapping) const {
  for (const std::string& name : list_children()) {
    auto lock = lock_library();
    H5L_info_t link{};
    check_result(H5Lget_info(handle_, name.c_str(), &link, H5P_DEFAULT));
    if (link.type != H5L_TYPE_HARD) continue;
    const Node node = open_child(name);
    const bool is_dataset = H5Iget_type(node.handle_) == H5I_DATASET;
    lock.unlock();
    if (is_dataset) {
      node.read_dataset(node.get_dataset_type(), mapping);
    } else {
      node.verify_datasets(mapping);
    }
  }
}

bool Node::has_attribute(const char* name) const {
  const auto lock = lock_library();
  return check_result(H5Aexists(handle_, name)) > 0;
}

std::string Node::get_text(const char* name) const {
  std::string value = read_string(name);
  if (const std::string checksum_name = get_checksum_name(name);
      has_attribute(checksum_name.c_str()) && get_integer(checksum_name.c_str()) != compute_checksum(value)) {
    throw Error(fmt::format("its attribute {} does not match its checksum", name));
  }
  return value;
}

std::string Node::read_string(const char* name) const {
  const auto lock = lock_library();
  return read_variable_string(Handle(H5Aopen(handle_, name, H5P_DEFAULT)));
}

std::int64_t Node::get_integer(const char* name) const {
  const auto lock = lock_library();
  std::int64_t value = 0;
  read_attribute(name, H5T_STD_I64LE, &value);
  return value;
}

double Node::get_number(const char* name) const {
  const auto lock = lock_library();
  double value = 0;
  read_attribute(name, H5T_IEEE_F64LE, &value);
  return value;
}

void Node::set_text(const char* name, const std::string& value) const {
  write_string(name, value);
  // HDF5 stores a string up to its first NUL.
  set_integer(get_checksum_name(name).c_str(), compute_checksum(std::string_view(value).substr(0, value.find('\0'))));
}

void Node::write_string(const char* name, const std::string& value) const {
  const auto lock = lock_library();
  const char* c_string = value.c_str();
  write_attribute(name, make_string_type(H5T_VARIABLE), static_cast<const void*>(&c_string));
}

void Node::set_integer(const char* name, std::int64_t value) const {
  const auto lock = lock_library();
  write_attribute(name, H5T_STD_I64LE, &value);
}

void Node::set_number(const char* name, double value) const {
  const auto lock = lock_library();
  write_attribute(name, H5T_IEEE_F64LE, &value);
}

void Node::read_attribute(const char* name, hid_t type, void* value) const {
  const Handle attribute(H5Aopen(handle_, name, H5P_DEFAULT));
  if (H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute))) != 1) {
    throw Error(fmt::format("its attribute {} is not a scalar", name));
  }
  check_result(H5Aread(attribute, type, value));
}

void Node::write_attribute(const char* name, hid_t type, const void* value) const {
  const Handle attribute(H5Acreate2(handle_, name, type, Handle(H5Screate(H5S_SCALAR)), H5P_DEFAULT, H5P_DEFAULT));
  check_result(H5Awrite(attribute, type, value));
}

bool Node::has_child(const std::string& name) const {
  const auto lock = lock_library();
  return check_result(H5Lexists(handle_, name.c_str(), H5P_DEFAULT)) > 0;
}

std::vector<std::string> Node::list_children() const {
  const auto lock = lock_library();
  std::vector<std::string> names;
  const auto append_name = [](hid_t, const char* name, const H5L_info_t*, void* list) {
    static_cast<std::vector<std::string>*>(list)->emplace_back(name);
    return herr_t{0};
  };
  check_result(H5Literate(handle_, H5_INDEX_NAME, H5_ITER_INC, nullptr, append_name, &names));
  return names;
}

Node Node::open_child(const std::string& name) const {
  const auto lock = lock_library();
  const Handle access(H5Pcreate(H5P_LINK_ACCESS));
  const auto reject_external_link = [](const char*, const char*, const char*, const char*, unsigned*, hid_t, void*) {
    return herr_t{-1};
  };
  check_result(H5Pset_elink_cb(access, reject_external_link, nullptr));
  return Node(H5Oopen(handle_, name.c_str(), access));
}

Node Node::add_group(const std::string& name) const {
  const auto lock = lock_library();
  return Node(H5Gcreate2(handle_, name.c_str(), H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
}

void Node::add_link(const std::string& name, const std::filesystem::path& relative_file) const {
  const auto lock = lock_library();
  check_result(H5Lcreate_external(relative_file.c_str(), "/", handle_, name.c_str(), H5P_DEFAULT, H5P_DEFAULT));
}

void Node::add_dataset(const std::string& name, hid_t type, std::span<const std::int64_t> shape,
                       std::span<const std::byte> bytes) const {
  const std::string checksum = compute_hash(bytes);
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  const auto lock = lock_library();
  const Handle space(H5Screate_simple(static_cast<int>(extents.size()), extents.data(), nullptr));
  Node dataset(H5Dcreate2(handle_, name.c_str(), type, space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
  if (!bytes.empty()) check_result(H5Dwrite(dataset.handle_, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, bytes.data()));
  if (bytes.size() > kEarlyWritebackBytes) start_writeback(handle_);
  dataset.write_string(kChecksumAttribute, checksum);
  dataset.handle_.close();
}

Handle Node::get_dataset_type() const {
  const auto lock = lock_library();
  return Handle(H5Dget_type(handle_));
}

TensorView Node::read_dataset(hid_t type, const std::shared_ptr<const MappedFile>& mapping) const {
  auto lock = lock_library();
  const Handle space(H5Dget_space(handle_));
  std::vector<hsize_t> extents(static_cast<std::size_t>(check_result(H5Sget_simple_extent_ndims(space))));
  check_result(H5Sget_simple_extent_dims(space, extents.data(), nullptr));
  TensorView data{.type = DataType::u8, .shape = {extents.begin(), extents.end()}};
  data.shape.push_back(static_cast<std::int64_t>(H5Tget_size(type)));

  hsize_t file_size = 0;
  check_result(H5Fget_filesize(Handle(H5Iget_file_id(handle_)), &file_size));
  const std::size_t size = compute_byte_size(data.type, data.shape).value_or(SIZE_MAX);
  const haddr_t offset = H5Dget_offset(handle_);
  if (size > file_size || (size > 0 && offset == HADDR_UNDEF)) {
    throw Error("a dataset is not stored contiguously in the file");
  }
  const std::span<const std::byte> mapped = mapping ? mapping->get_bytes() : std::span<const std::byte>();
  if (offset % kAlignment == 0 && offset < mapped.size() && size <= mapped.size() - offset) {
    data.bytes = mapped.subspan(offset, size);
    data.owner = mapping;
  } else if (std::byte* const memory = allocate_storage(data).data(); size > 0) {
    check_result(H5Dread(handle_, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, memory));
  }
  data.shape.pop_back();
  lock.unlock();
  const auto release_pages = [&](std::span<const std::byte> chunk) {
    if (mapping) mapping->release_pages(chunk);
  };
  if (read_string(kChecksumAttribute) != compute_hash(data.bytes, release_pages))
    throw Error("a dataset does not match its checksum");
  return data;
}

void Node::add_tensor(const std::string& name, const TensorView& tensor) const {
  if (compute_byte_size(tensor.type, tensor.shape) != tensor.bytes.size()) {
    throw std::logic_error(
        fmt::format("the shape of {} does not match its size of {} bytes", name, tensor.bytes.size()));
  }
  auto lock = lock_library();
  const Handle type = to_hdf5_type(tensor.type);
  lock.unlock();
  add_dataset(name, type, tensor.shape, tensor.bytes);
}

TensorView Node::read_tensor(const std::string& name, const std::shared_ptr<const MappedFile>& mapping) const {
  auto lock = lock_library();
  const Node dataset = open_child(name);
  const Handle type = dataset.get_dataset_type();
  const DataType data_type = to_data_type(type);
  lock.unlock();
  TensorView data = dataset.read_dataset(type, mapping);
  data.type = data_type;
  return data;
}

void add_table(const Node& parent, const std::string& name, const Json& rows) {
  if (rows.empty()) return;
  const std::vector<Column> columns = infer_columns(rows);
  const std::size_t row_size = columns.back().offset + columns.back().size;
  std::vector<std::byte> bytes(rows.size() * row_size);
  const auto lock = lock_library();
  const Handle row_type(H5Tcreate(H5T_COMPOUND, row_size));
  for (const Column& column : columns) {
    const Handle type = column.type ? to_hdf5_type(*column.type) : make_string_type(column.size);
    check_result(H5Tinsert(row_type, column.name.c_str(), column.offset, type));
    for (std::size_t i = 0; i < rows.size(); ++i) write_cell(column, rows[i].at(column.name), &bytes[i * row_size]);
  }
  parent.add_dataset(name, row_type, std::array{static_cast<std::int64_t>(rows.size())}, bytes);
}

Json read_table(const Node& parent, const std::string& name) {
  Json rows = Json::array();
  if (!parent.has_child(name)) return rows;
  const auto lock = lock_library();
  const Node dataset = parent.open_child(name);
  const Handle row_type = dataset.get_dataset_type();
  const std::vector<Column> columns = read_columns(row_type);
  const TensorView data = dataset.read_dataset(row_type);
  const std::size_t row_size = H5Tget_size(row_type);
  for (std::size_t offset = 0; offset < data.bytes.size(); offset += row_size) {
    Json& row = rows.emplace_back();
    for (const Column& column : columns) row[column.name] = read_cell(column, &data.bytes[offset]);
  }
  return rows;
}

}  // namespace espalier::hdf5
