#include "core/project/run_writer.h"

#include <algorithm>

#include "core/common/atomic_files.h"
#include "core/common/errors.h"
#include "core/project/project.h"
#include "core/project/project_files.h"
#include "core/project/run_artifact.h"

namespace espalier {

RunWriter::RunWriter(Project project, RunRecord record, const TensorView& calibration_tokens)
    : RunWriter(std::move(project), std::move(record), calibration_tokens, {}) {}

RunWriter::RunWriter(Project project, RunRecord record, const TensorView& calibration_tokens,
                     const std::map<std::string, RunArtifact>& artifacts)
    : project_(std::move(project)), record_(std::move(record)) {
  const FileDescriptor project_lock = lock_directory(project_.get_runs_directory());
  remove_stale_staging_files(project_.get_runs_directory());

  assign_run_id(record_, project_.list_run_ids());
  record_.state = RunState::partial;
  record_.layers.clear();
  record_.evaluations.clear();

  StagedPath staged(project_.get_runs_directory() / record_.id);
  std::filesystem::create_directory(staged.get_path());
  lock_ = lock_directory(staged.get_path());
  project_files::write_run(staged.get_path(), record_, calibration_tokens);
  for (const auto& [name, artifact] : artifacts) project_files::write_artifact(staged.get_path(), name, artifact);
  if (!record_.name.empty()) project_files::write_metadata(staged.get_path(), record_);
  staged.commit();
  project_.add_to_index(record_);
}

RunWriter::RunWriter(Project project, const std::string& run_id, const std::string& device)
    : project_(std::move(project)) {
  const std::filesystem::path directory = project_.get_run_directory(run_id);
  require_writable(directory);
  lock_ = try_lock_directory(directory);
  if (!lock_) throw InputError("run {} is still being written by another process", run_id);
  record_ = project_files::read_run(directory);
  if (record_.state == RunState::done) throw InputError("run {} is already done", run_id);
  if (!record_.has_weights) throw InputError("run {} was stored without its weights; run its recipe again", run_id);

  remove_stale_staging_files(directory);
  RunRecord resumed = record_;
  resumed.state = RunState::partial;
  resumed.failure_reason.clear();
  if (!resumed.device.ends_with(device)) resumed.device += "; then " + device;
  save_record(std::move(resumed));
}

void RunWriter::set_plan(CompressionPlan plan) {
  RunRecord planned = record_;
  planned.plan = std::move(plan);
  save_record(std::move(planned));
}

void RunWriter::add_block(const std::vector<StoredLayer>& layers, double seconds) {
  const auto is_in_next_block = [&](const StoredLayer& layer) {
    return layer.record.block_index == record_.get_finished_block_count();
  };
  if (layers.empty() || !std::ranges::all_of(layers, is_in_next_block)) {
    throw std::logic_error("a run's blocks must be added in order");
  }
  project_files::write_block(project_.get_run_directory(record_.id), layers, seconds);
  for (const StoredLayer& layer : layers) record_.layers.push_back(layer.record);
  record_.compress_seconds = seconds;
}

void RunWriter::mark_done(double seconds, std::optional<ExportSizes> sizes) {
  RunRecord finished = record_;
  finished.state = RunState::done;
  finished.compress_seconds = seconds;
  if (sizes) {
    finished.packed_bytes = sizes->packed_bytes;
    finished.export_bytes = sizes->export_bytes;
  }
  save_record(std::move(finished));
}

void RunWriter::mark_failed(const std::string& reason) {
  RunRecord failed = record_;
  failed.state = RunState::failed;
  failed.failure_reason = reason;
  try {
    save_record(failed);
  } catch (const std::runtime_error&) {
    // The caller is about to report the original error, which this one must not mask.
    record_ = failed;
  }
}

void RunWriter::save_record(RunRecord record) {
  project_files::write_run(project_.get_run_directory(record.id), record, project_.read_calibration_tokens(record.id));
  record_ = std::move(record);
}

}  // namespace espalier
