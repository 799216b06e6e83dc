#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <vector>

#include "core/common/atomic_files.h"
#include "core/common/files.h"
#include "core/project/hdf5_library.h"

namespace espalier::hdf5 {

/// An HDF5 file, group or dataset. Its methods acquire the library lock themselves, and throw Error.
class Node {
 public:
  static Node open_file(const std::filesystem::path& path);
  /// Atomically replaces the file at `path` with the one that `write_contents` writes.
  static void write_file(const std::filesystem::path& path, const std::function<void(const Node&)>& write_contents,
                         OverwritePolicy overwrite_policy = OverwritePolicy::replace);

  /// Verifies the checksum of every dataset below this node. `mapping` is that of its file.
  void verify_datasets(const std::shared_ptr<const MappedFile>& mapping) const;

  bool has_attribute(const char* name) const;
  /// Verifies the checksum that `set_text` stored, if the file has one.
  std::string get_text(const char* name) const;
  std::int64_t get_integer(const char* name) const;
  double get_number(const char* name) const;
  void set_text(const char* name, const std::string& value) const;
  void set_integer(const char* name, std::int64_t value) const;
  void set_number(const char* name, double value) const;

  bool has_child(const std::string& name) const;
  std::vector<std::string> list_children() const;
  /// Does not follow external links.
  Node open_child(const std::string& name) const;
  Node add_group(const std::string& name) const;
  void add_link(const std::string& name, const std::filesystem::path& relative_file) const;

  /// Datasets are contiguous, and carry a checksum that reading verifies.
  void add_dataset(const std::string& name, hid_t type, std::span<const std::int64_t> shape,
                   std::span<const std::byte> bytes) const;
  Handle get_dataset_type() const;
  /// The bytes and shape of this dataset, whose elements are plain data of `type`.
  TensorView read_dataset(hid_t type, const std::shared_ptr<const MappedFile>& mapping = {}) const;

  void add_tensor(const std::string& name, const TensorView& tensor) const;
  /// If `mapping` maps this node's file, the result is a view into it, with no pages left resident.
  TensorView read_tensor(const std::string& name, const std::shared_ptr<const MappedFile>& mapping = {}) const;

 private:
  explicit Node(hid_t id) : handle_(id) {}

  std::string read_string(const char* name) const;
  void write_string(const char* name, const std::string& value) const;
  void read_attribute(const char* name, hid_t type, void* value) const;
  void write_attribute(const char* name, hid_t type, const void* value) const;

  Handle handle_;
};

/// Stores flat objects that have the same keys as a compound dataset, which h5py reads as a structured array. Null
/// becomes NaN. With no rows, nothing is stored.
void add_table(const Node& parent, const std::string& name, const nlohmann::json& rows);

nlohmann::json read_table(const Node& parent, const std::string& name);

}  // namespace espalier::hdf5
