#pragma once

#include <ctime>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/common/tensor_view.h"
#include "core/config/run_record.h"

namespace espalier {

/// A run id is a UTC timestamp, such as 20270102-153332, so ids sort chronologically.
std::string format_run_id(std::time_t time);

/// Returns nullopt if `text` is not a run id.
std::optional<std::time_t> parse_run_id(const std::string& text);

/// Sets `run.created_at`, and a `run.id` that sorts after `existing_ids`, which must be sorted.
void assign_run_id(RunRecord& run, const std::vector<std::string>& existing_ids);

struct RunArtifact;

/// An index file, study.h5, and its sibling runs directory, study.runs. Thread-safe.
class Project {
 public:
  /// Whether the name ends in .h5 or .hdf5, as a new project's must.
  static bool has_project_extension(const std::filesystem::path& path);

  static Project open(const std::filesystem::path& project_path);
  /// Throws what `open_or_create` would, without creating anything.
  static void validate_writable(const std::filesystem::path& project_path);
  static Project open_or_create(const std::filesystem::path& project_path);

  const std::filesystem::path& get_path() const { return path_; }

  /// Oldest first. A run that cannot be read is listed as failed, with the reason.
  std::vector<RunRecord> list_runs() const;
  /// The newest readable run that satisfies `predicate`. Reads only headers, so records have no layers or metadata.
  std::optional<RunRecord> find_run(const std::function<bool(const RunRecord&)>& predicate) const;
  /// The run with `id` or, if `id` is unset, the newest.
  RunRecord read_run(const std::optional<std::string>& id) const;

  /// i32 [sample_count, sequence_length]. For Segment Anything, each row holds the hash of one image.
  TensorView read_calibration_tokens(const std::string& run_id) const;
  /// The tensors of `layer` in `names`, or all of them if `names` is empty. Names that the layer lacks are skipped.
  NamedTensors read_layer_tensors(const std::string& run_id, const LayerRecord& layer,
                                  const std::vector<std::string>& names = {}) const;

  /// Replaces an earlier evaluation of the same data.
  void add_evaluation(const std::string& run_id, const Evaluation& evaluation) const;
  /// Replaces an earlier measurement on the same device.
  void add_speed_measurement(const std::string& run_id, const SpeedMeasurement& speed) const;

  /// Stores the changes that `update` makes to the run's metadata fields. Changes to other fields are ignored.
  void update_metadata(const std::string& run_id, const std::function<void(RunRecord&)>& update) const;

  /// `name` becomes the file name, so it must never come from user input.
  void write_artifact(const std::string& run_id, const std::string& name, const RunArtifact& artifact) const;
  /// Returns an empty artifact if `name` does not exist.
  RunArtifact read_artifact(const std::string& run_id, const std::string& name) const;

  // These three reject a run that is still being written.
  void remove_run(const std::string& run_id) const;
  /// Returns the copy, which is the newest run.
  RunRecord duplicate_run(const std::string& run_id) const;
  /// Deletes a finished run's values and codes. It can still be inspected, but not exported or evaluated again.
  void discard_weights(const std::string& run_id) const;

 private:
  friend class ProjectCopier;
  friend class RunWriter;
  friend class StatisticsCache;

  explicit Project(const std::filesystem::path& project_path);

  std::filesystem::path get_runs_directory() const;
  /// Rejects an id that is not in the directory listing, which prevents path traversal.
  std::filesystem::path get_run_directory(const std::string& run_id) const;
  std::vector<std::string> list_run_ids() const;
  /// The caller must hold the lock on the runs directory.
  void write_index() const;
  /// Incremental `write_index` after `run` was added. Reads no other run, unless the index is stale.
  void add_to_index(const RunRecord& run) const;

  std::filesystem::path path_;
};

/// Zero-copy variant of Project::read_layer_tensors for all tensors of `layer`. Verifies their checksums.
MappedTensors map_layer_tensors(const Project& project, const std::string& run_id, const LayerRecord& layer);

}  // namespace espalier
