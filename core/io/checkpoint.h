#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/common/errors.h"
#include "core/common/files.h"
#include "core/common/tensor_view.h"
#include "core/formats/tensor_layout.h"
#include "core/io/compressed_layer.h"
#include "core/io/source_quantization.h"

namespace espalier {

/// Detects that another process wrote, truncated, replaced or removed a model's files while they are in use.
class SourceGuard {
 public:
  /// Records the current version of `path`. Call it before the file is read.
  void watch_file(const std::filesystem::path& path);
  /// Watches and maps `path`. After a truncation, the lost pages read as zeros instead of raising SIGBUS.
  std::shared_ptr<const MappedFile> map_file(const std::filesystem::path& path);

  /// Throws std::runtime_error that names the first changed file. Call it after reading and before storing a result.
  void require_unchanged() const;

 private:
  class ProtectedMapping;

  std::vector<std::pair<std::filesystem::path, FileVersion>> versions_;
  std::vector<std::shared_ptr<const ProtectedMapping>> mappings_;
};

/// Returns a view of `tensor` that evicts its pages in `files` from resident memory when its last copy is destroyed.
TensorView borrow_tensor(TensorView tensor, const std::vector<std::shared_ptr<const MappedFile>>& files);

/// Evicts the pages of a tensor from `borrow_tensor` now; the view stays valid. A no-op for other tensors.
void release_pages(const TensorView& tensor);

/// The memory-mapped tensors of a model: safetensors or PyTorch files, optionally sharded, or a packed export.
/// Non-contiguous or misaligned tensors are copied into memory instead.
class Checkpoint {
 public:
  /// `model_path` is a model directory or one weights file in it. Throws InputError with the cause if it is unreadable.
  explicit Checkpoint(const std::filesystem::path& model_path);

  /// The directory that contains config.json and the tokenizer files.
  const std::filesystem::path& get_directory() const { return directory_; }

  /// The dtype and shape of each tensor. A packed layer or a `QuantizedSource` is listed as its dequantized weight.
  const NamedLayouts& get_layouts() const { return layouts_; }
  /// Returns a tensor of `get_layouts`, unpacked if necessary. Its pages are evicted with the last copy of the view.
  TensorView load_tensor(const std::string& name) const;
  /// Entry `index` of the first axis  of a tensor. Reads and dequantizes only that entry.
  TensorView load_slice(const std::string& name, std::int64_t index) const;

  /// Throws if a weights file or a companion file has changed since the checkpoint was opened.
  void require_unchanged() const { guard_.require_unchanged(); }
  /// Returns `read()`, unless the files have changed. That error takes precedence over one that the change caused.
  auto read_unchanged(const auto& read) const {
    try {
      auto result = read();
      require_unchanged();
      return result;
    } catch (const Cancelled&) {
      throw;
    } catch (const std::exception&) {
      require_unchanged();
      throw;
    }
  }
  /// Hashes the companion files that affect preprocessing and generation, excluding config.json.
  std::string hash_companion_files() const;

  /// The tensors as stored in the files, with wrapper-module prefixes removed from their names.
  const NamedTensors& get_raw_tensors() const { return tensors_; }
  const CompressedLayers& get_packed_layers() const { return packed_layers_; }

 private:
  std::filesystem::path directory_;
  SourceGuard guard_;
  std::vector<std::shared_ptr<const MappedFile>> files_;
  NamedTensors tensors_;
  NamedLayouts layouts_;
  CompressedLayers packed_layers_;
  std::map<std::string, QuantizedSource> quantized_sources_;
};

}  // namespace espalier
