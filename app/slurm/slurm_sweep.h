#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "app/tasks/sweep.h"

namespace espalier::tasks {

/// A sweep that runs as one Slurm job array, with one task per run. All its state is stored in a directory of the
/// project, so any process with access to the project can monitor it.
class SlurmSweep {
 public:
  struct Status {
    std::size_t queued_count = 0;  ///< Number of pending or running tasks.
    /// One record per exited task. An incomplete run has the state `failed`, and the log's tail as its failure.
    std::vector<RunRecord> finished_runs;
  };

  /// Runs all validation that needs no cluster device, and downloads the tasks' models and datasets. Model commits and
  /// recipe defaults are resolved once, here, so that all tasks use the same values.
  static SlurmSweep submit(const Sweep& sweep, const std::filesystem::path& project_path, const std::string& device,
                           const std::vector<std::string>& sbatch_options, const Job& job);
  /// Returns the project's sweeps whose completion has not been reported yet.
  static std::vector<SlurmSweep> list_active(const std::filesystem::path& project_path);

  SlurmSweep(const std::filesystem::path& project_path, const std::string& name);

  /// The Slurm job name of the array.
  const std::string& get_name() const { return name_; }
  std::size_t get_task_count() const;

  Status get_status() const;
  void cancel() const;
  /// Returns the scancel command line that is equivalent to `cancel`.
  std::string get_cancel_command() const;
  /// Removes the sweep from `list_active`. Keeps the logs.
  void mark_inactive() const;

  /// Runs one array task. After a requeue, resumes the task's existing run.
  RunRecord run_task(std::size_t task_index, const Job& job, const engine::RunObserver& observer) const;

 private:
  std::string read_submission() const;
  std::filesystem::path get_run_id_path(std::size_t task_index) const;
  std::optional<RunRecord> find_task_run(std::size_t task_index) const;

  std::filesystem::path project_path_;
  std::string name_;
  std::filesystem::path directory_;
};

}  // namespace espalier::tasks
