#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/common/job.h"
#include "core/project/project.h"

namespace espalier {

/// Writes the files under `directory` to a new zip file, uncompressed because weights are nearly incompressible.
void zip_directory(const std::filesystem::path& directory, const std::filesystem::path& zip_file, const Job& job);

struct CopyOptions {
  bool include_weights = true;
  /// The user's tokens and texts, run notes, image masks and paths, and absolute paths.
  bool include_private_data = false;
};

struct CopyReport {
  int run_count = 0;
  std::vector<std::string> skipped_run_ids;  ///< The runs that cannot be read.
};

/// Such as "Wrote 3 runs to /home/study.zip."
std::string format_copy_report(const CopyReport& report, const std::string& destination);

/// Copies a snapshot of a project, without its cache. A run that is being written is copied as partial. The copy is
/// created atomically, and never overwrites an existing path.
class ProjectCopier {
 public:
  static CopyReport save_as(const Project& project, const std::filesystem::path& project_path, const Job& job);
  /// Writes a standard zip file, which extracts to a project with the same base name.
  static CopyReport write_archive(const Project& project, const std::filesystem::path& zip_file, CopyOptions options,
                                  const Job& job);

 private:
  ProjectCopier(const Project& project, CopyOptions options, const Job& job)
      : project_(project), options_(options), job_(job) {}

  /// Creates the run directories in `directory`, which must exist.
  CopyReport copy_runs(const std::filesystem::path& directory) const;
  void copy_run(const RunRecord& run, const std::filesystem::path& directory) const;
  void copy_public_artifacts(const RunRecord& run, const std::filesystem::path& directory) const;

  const Project& project_;
  CopyOptions options_;
  const Job& job_;
};

}  // namespace espalier
