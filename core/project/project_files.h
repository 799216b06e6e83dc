#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "core/common/job.h"
#include "core/common/tensor_view.h"
#include "core/project/run_writer.h"

/// Serialization of a project's HDF5 files, as specified in docs/formats.md. Readers throw InputError naming the file.
namespace espalier::project_files {

inline constexpr int kFormatVersion = 2;

std::filesystem::path get_runs_directory(const std::filesystem::path& project_path);
/// Creates `kind`/`name` in the runs directory. Rejects a symlink in that path, which could point outside the project.
std::filesystem::path create_internal_directory(const std::filesystem::path& project_path, const char* kind,
                                                const std::string& name);

/// Rejects a file that is not a project index, or whose format version exceeds `kFormatVersion`.
void validate_index(const std::filesystem::path& project_path);
struct Index {
  std::vector<std::string> run_ids;  ///< Sorted.
  std::vector<ModelIdentity> models;

  void add_run(const RunRecord& run);
};
Index read_index(const std::filesystem::path& path);
void write_index(const std::filesystem::path& path, const Index& index,
                 OverwritePolicy overwrite_policy = OverwritePolicy::replace);

/// Copies the HDF5 files of a run for which `is_selected(file_name)` holds, and verifies each copy. Throws InputError
/// if one is corrupt, or if a block of `run` is missing.
void copy_run_files(const std::filesystem::path& source, const std::filesystem::path& destination, const RunRecord& run,
                    const std::function<bool(const std::string&)>& is_selected, const Job& job);

void write_run(const std::filesystem::path& run_directory, const RunRecord& record,
               const TensorView& calibration_tokens);
/// For an unfinished run, `layers` and `compress_seconds` come from its existing block files.
RunRecord read_run(const std::filesystem::path& run_directory);
/// Only the attributes of run.h5: no layers and no metadata.
RunRecord read_run_header(const std::filesystem::path& run_directory);
TensorView read_calibration_tokens(const std::filesystem::path& run_directory);

void write_block(const std::filesystem::path& run_directory, const std::vector<StoredLayer>& layers, double seconds);
NamedTensors read_layer(const std::filesystem::path& run_directory, const LayerRecord& layer,
                        const std::vector<std::string>& names);
MappedTensors map_layer(const std::filesystem::path& run_directory, const LayerRecord& layer);
/// Rewrites a block without its layers' values and codes.
void drop_weights(const std::filesystem::path& run_directory, int block_index);
/// Deletes the artifacts that hold the codes of the embedding and lm_head.
void drop_embeddings(const std::filesystem::path& run_directory);

void write_artifact(const std::filesystem::path& run_directory, const std::string& name, const RunArtifact& artifact);
RunArtifact read_artifact(const std::filesystem::path& run_directory, const std::string& name);

/// Replaces notes.h5, which holds the fields that may change after a run is done.
void write_metadata(const std::filesystem::path& run_directory, const RunRecord& record);

}  // namespace espalier::project_files
