#pragma once

#include <QString>
#include <functional>

#include "app/gui/workspace/job_runner.h"
#include "core/config/run_record.h"

namespace espalier::tasks {
struct Sweep;
}

/// The GUI's long-running operations. Each queues a job and stores its result in the workspace.
namespace espalier::gui {

class Workspace;

inline constexpr const char* kSampleModel = "HuggingFaceTB/SmolLM2-135M";

/// Returns a failure callback that shows an error dialog with `title`.
WorkQueue::OnFailure make_error_handler(Workspace& workspace, const QString& title);

void start_model_load(Workspace& workspace, const QString& name, const std::function<void()>& on_loaded = {});
/// Compresses the workspace's model with its current recipe.
void start_run(Workspace& workspace);
/// Imports an export of the workspace's model, with the calibration and evaluation of its current recipe.
void start_import(Workspace& workspace, const QString& path);
/// Loads `kSampleModel` and prunes it with a small calibration set.
void start_sample_run(Workspace& workspace);
void start_sweep(Workspace& workspace, const tasks::Sweep& sweep);
void start_slurm_sweep(Workspace& workspace, const tasks::Sweep& sweep, const std::vector<std::string>& sbatch_options);
void start_resume(Workspace& workspace, const std::string& run_id);
/// Only `settings.evaluation` and the COCO paths in `settings.sam` are used.
void start_evaluation(Workspace& workspace, const RunRecord& run, const Recipe& settings);
void start_ablation(Workspace& workspace, const std::string& run_id);
void start_speed_benchmark(Workspace& workspace, const std::string& run_id);
void start_run_duplication(Workspace& workspace, const std::string& run_id);

}  // namespace espalier::gui
