#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/common/job.h"
#include "core/formats/tensor_layout.h"

namespace espalier {

/// A group of tensors, such as one layer's, that `produce` creates lazily. `produce` may run on any thread.
struct PlannedTensors {
  NamedLayouts layouts;
  std::function<NamedTensors()> produce;

  std::uintmax_t get_byte_count() const;
};

PlannedTensors plan_tensor(const std::string& name, const TensorLayout& layout, std::function<TensorView()> produce);

/// A header followed by tensor data. Gaps are zero-filled.
struct PlannedFile {
  std::string name;
  std::string header;
  std::map<std::string, std::uintmax_t> offsets;  ///< Each tensor's byte offset from the start of the file.
  std::uintmax_t byte_count = 0;
};

using SmallFiles = std::map<std::filesystem::path, std::string>;

/// The name and size of every file of an export, computed before any weight is read.
struct ExportPlan {
  SmallFiles small_files;
  std::vector<PlannedFile> files;
  std::vector<PlannedTensors> tensors;
  bool is_single_file = false;  ///< The destination is the path of the only entry of `files`, not a directory.

  /// Throws if the files that `tensors` read have changed.
  std::function<void()> require_source_unchanged = [] {};

  std::uintmax_t get_byte_count() const;
};

/// Throws if `destination` exists, lacks free disk space, or is inside `source` (the model's directory or only file).
void validate_destination(const ExportPlan& plan, const std::filesystem::path& source,
                          const std::filesystem::path& destination);

/// Validates `destination` and writes the export atomically, with at most three layers in memory.
void write_export(const ExportPlan& plan, const std::filesystem::path& source, const std::filesystem::path& destination,
                  const Job& job);

}  // namespace espalier
