#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/common/files.h"
#include "core/common/job.h"
#include "core/project/project.h"

namespace espalier {

/// An LRU cache of tensors, one file per block, shared by the runs of a project. Deleted entries are recomputed. It
/// keeps the `kMaxKeys` most recently used keys, and any that are in use.
class StatisticsCache {
 public:
  static constexpr std::size_t kMaxKeys = 3;

  StatisticsCache(const Project& project, const std::string& key);

  /// Whether the project has statistics under any key.
  static bool exists_in(const Project& project);

  bool has_block(int block_index) const;
  void write_block(int block_index, const NamedTensors& tensors) const;
  /// The tensors whose names start with `prefix`. A corrupt file is removed, so that the next attempt replaces it.
  NamedTensors read_block(int block_index, const std::string& prefix) const;

 private:
  std::filesystem::path get_block_path(int block_index) const;

  std::filesystem::path directory_;
  std::shared_ptr<FileDescriptor> shared_lock_;
};

/// Blocks until it holds the inter-process lock for the computation that `key` identifies. Processes that wait for it
/// then reuse the result stored in `project`.
FileDescriptor acquire_cache_lock(const std::string& key, const Project& project, const Job& job);

}  // namespace espalier
