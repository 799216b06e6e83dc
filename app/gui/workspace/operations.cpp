#include "app/gui/workspace/operations.h"

#include "app/gui/workspace/slurm_monitor.h"
#include "app/gui/workspace/workspace.h"
#include "app/inputs/inputs.h"
#include "app/slurm/slurm_sweep.h"
#include "app/tasks/sweep.h"
#include "app/tasks/tasks.h"
#include "views/common/format.h"

namespace espalier::gui {
namespace {

using views::to_qstring;

QString format_model_summary(const engine::ModelSummary& model) {
  const double millions = static_cast<double>(model.parameter_count) / 1e6;
  const QString size =
      millions < 1000 ? views::format_number(millions) + 'M' : views::format_number(millions / 1000) + 'B';
  return QString("%1, %2, %3 blocks, %4")
      .arg(to_qstring(model.family), size, QString::number(model.block_count), to_qstring(model.data_type));
}

engine::RunObserver make_run_observer(Workspace& workspace, const QString& project_path) {
  return [&workspace, project_path](const RunRecord& run) {
    QMetaObject::invokeMethod(&workspace,
                              [&workspace, project_path, run] { workspace.handle_run_progress(project_path, run); });
  };
}

/// The workspace state that a task needs, copied for use on the worker thread.
struct TaskContext {
  std::filesystem::path project_path;
  std::string device;
};

TaskContext get_task_context(Workspace& workspace) {
  return {workspace.get_output_project_path().toStdString(), workspace.get_device().toStdString()};
}

QString report_sweep_result(Workspace& workspace, const std::vector<RunRecord>& runs) {
  const SweepSummary summary(runs);
  if (!summary.failures.isEmpty()) emit workspace.failed(summary.title, summary.failures);
  return summary.title;
}

/// Completion callback for a job that updates a run's metadata: reloads the runs and returns the job's status message.
auto make_reload_callback(Workspace& workspace) {
  return [&workspace](const QString& status_message) {
    workspace.reload_runs();
    return status_message;
  };
}

auto make_run_finished_callback(Workspace& workspace) {
  return [&workspace](const RunRecord& run) -> QString {
    workspace.upsert_run(run);
    return "Finished " + to_qstring(get_run_title(run)) + '.';
  };
}

}  // namespace

WorkQueue::OnFailure make_error_handler(Workspace& workspace, const QString& title) {
  return [&workspace, title](const Failure& failure) { emit workspace.failed(title, failure.message); };
}

void start_model_load(Workspace& workspace, const QString& name, const std::function<void()>& on_loaded) {
  workspace.get_job_runner().submit(
      "Opening the model", [model = name.toStdString()](const Job& job) { return tasks::open_model(model, job); },
      [&workspace, on_loaded, is_pinned = name.contains('@')](const engine::ModelSummary& model) -> QString {
        workspace.set_model({to_qstring(pin_revision(model.source.name, is_pinned ? model.source.revision : "")),
                             format_model_summary(model), model.kind, model.expert_count > 0});
        if (on_loaded) on_loaded();
        return "Opened " + workspace.get_model().name + '.';
      });
}

void start_run(Workspace& workspace) {
  const Recipe& recipe = workspace.get_recipe_draft().value();
  const TaskContext context = get_task_context(workspace);
  workspace.get_job_runner().submit(
      to_qstring(format_recipe(recipe)),
      [recipe, context, model = workspace.get_model().name.toStdString(),
       observer = make_run_observer(workspace, to_qstring(context.project_path.string()))](const Job& job) {
        std::filesystem::create_directories(context.project_path.parent_path());
        return tasks::compress_model(model, recipe, context.project_path, context.device, job, observer);
      },
      make_run_finished_callback(workspace));
}

void start_import(Workspace& workspace, const QString& path) {
  const TaskContext context = get_task_context(workspace);
  workspace.get_job_runner().submit(
      "Importing " + views::get_basename(path),
      [path = path.toStdString(), recipe = workspace.get_recipe_draft().value(), context,
       model = workspace.get_model().name.toStdString(),
       observer = make_run_observer(workspace, to_qstring(context.project_path.string()))](const Job& job) {
        std::filesystem::create_directories(context.project_path.parent_path());
        return tasks::import_model(path, model, recipe, context.project_path, context.device, job, observer);
      },
      make_run_finished_callback(workspace));
}

void start_sample_run(Workspace& workspace) {
  start_model_load(workspace, kSampleModel, [&workspace] {
    const Recipe sample_recipe{.method = Method::sparsegpt,
                               .calibration = {.sample_count = 16, .sequence_length = 256}};
    workspace.get_recipe_draft().push_edit(apply_default_compression(sample_recipe), "the sample recipe");
    start_run(workspace);
  });
}

void start_sweep(Workspace& workspace, const tasks::Sweep& sweep) {
  QStringList steps;
  for (const tasks::PlannedRun& run : tasks::plan_sweep(sweep)) {
    steps.append(to_qstring(format_recipe(run.recipe)) + ", " + views::get_basename(to_qstring(run.model)));
  }
  const TaskContext context = get_task_context(workspace);
  const auto on_start = [&workspace](std::size_t /*index*/) {
    QMetaObject::invokeMethod(&workspace, [&workspace] { workspace.get_job_runner().advance_step(); });
  };
  const tasks::SweepObserver observer{on_start,
                                      make_run_observer(workspace, to_qstring(context.project_path.string()))};
  workspace.get_job_runner().submit(
      "Sweep of " + views::format_count_with_noun(steps.size(), "run"),
      [sweep, context, observer](const Job& job) {
        std::filesystem::create_directories(context.project_path.parent_path());
        return tasks::run_sweep(sweep, context.project_path, context.device, job, observer);
      },
      [&workspace](const std::vector<RunRecord>& runs) { return report_sweep_result(workspace, runs); }, steps);
  emit workspace.sweep_started();
}

void start_slurm_sweep(Workspace& workspace, const tasks::Sweep& sweep,
                       const std::vector<std::string>& sbatch_options) {
  const TaskContext context = get_task_context(workspace);
  workspace.get_job_runner().submit(
      "Submitting the sweep",
      [sweep, context, sbatch_options](const Job& job) {
        return tasks::SlurmSweep::submit(sweep, context.project_path, context.device, sbatch_options, job).get_name();
      },
      [&workspace, project_path = to_qstring(context.project_path.string())](const std::string& name) -> QString {
        if (workspace.get_project_path() == project_path) {
          workspace.get_slurm_monitor().watch_project(project_path);
        } else {
          workspace.open_project(project_path);
        }
        emit workspace.sweep_started();
        return "Submitted to Slurm as " + to_qstring(name) + '.';
      });
}

void start_resume(Workspace& workspace, const std::string& run_id) {
  workspace.get_run_list().set_running_id(run_id);
  workspace.get_job_runner().submit(
      "Resuming",
      [run_id, context = get_task_context(workspace),
       observer = make_run_observer(workspace, workspace.get_project_path())](const Job& job) {
        return tasks::resume_run(context.project_path, run_id, context.device, job, observer);
      },
      make_run_finished_callback(workspace));
}

void start_evaluation(Workspace& workspace, const RunRecord& run, const Recipe& settings) {
  workspace.get_job_runner().submit(
      "Evaluating",
      [id = run.id, settings, context = get_task_context(workspace)](const Job& job) -> QString {
        const Evaluation evaluation = tasks::evaluate_run(context.project_path, id, settings, context.device, job);
        return QString("Evaluated on %1: %2.")
            .arg(to_qstring(evaluation.data_name), to_qstring(format_headline(evaluation)));
      },
      make_reload_callback(workspace));
}

void start_ablation(Workspace& workspace, const std::string& run_id) {
  workspace.get_job_runner().submit(
      "Running the ablation",
      [run_id, context = get_task_context(workspace)](const Job& job) {
        const std::vector<Ablation> ablations =
            tasks::run_ablation(context.project_path, run_id, std::nullopt, context.device, job);
        return QString("Ranked %1 components by recovered KL divergence.").arg(ablations.size());
      },
      make_reload_callback(workspace));
}

void start_speed_benchmark(Workspace& workspace, const std::string& run_id) {
  workspace.get_job_runner().submit(
      "Measuring the speed",
      [run_id, context = get_task_context(workspace)](const Job& job) -> QString {
        return "The run is " +
               to_qstring(format_speed(tasks::measure_speed(context.project_path, run_id, context.device, job))) + '.';
      },
      make_reload_callback(workspace));
}

void start_run_duplication(Workspace& workspace, const std::string& run_id) {
  workspace.get_job_runner().submit(
      "Duplicating",
      [run_id, context = get_task_context(workspace)](const Job& /*job*/) {
        return Project::open(context.project_path).duplicate_run(run_id);
      },
      [&workspace](const RunRecord& copy) {
        workspace.upsert_run(copy);
        workspace.select_run(copy.id);
        return QString("Duplicated the run.");
      });
}

}  // namespace espalier::gui
