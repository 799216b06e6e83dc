#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "core/common/errors.h"

/// Wrappers of Slurm commands. An array is identified by a unique job name, because Slurm can reuse a job id.
namespace espalier::slurm {

/// A Slurm command failed. A retry may succeed, because the controller can be busy or restarting.
class Error : public InputError {
 public:
  using InputError::InputError;
};

bool is_installed();

/// Each task runs `command` in a shell and appends its output to task-INDEX.log in `log_directory`. Returns "JOB_ID" or
/// "JOB_ID;CLUSTER". From an --array in `sbatch_options`, only the limit on simultaneous tasks is kept.
std::string submit_array(const std::string& job_name, std::size_t task_count, const std::string& command,
                         const std::filesystem::path& log_directory, const std::vector<std::string>& sbatch_options);
std::filesystem::path get_log_path(const std::filesystem::path& log_directory, std::size_t task_index);

/// Whether `sbatch_options` or the SBATCH_* environment variables request a GPU.
bool requests_gpu(const std::vector<std::string>& sbatch_options);

/// Returns the indices of pending and running tasks. `submission` is the return value of `submit_array`.
std::set<std::size_t> list_queued_tasks(const std::string& job_name, const std::string& submission);
/// Returns the arguments for scancel.
std::vector<std::string> make_cancel_arguments(const std::string& job_name, const std::string& submission);
void cancel_array(const std::string& job_name, const std::string& submission);

}  // namespace espalier::slurm
