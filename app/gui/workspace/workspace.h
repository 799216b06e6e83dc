#pragma once

#include <QObject>

#include "app/gui/workspace/job_runner.h"
#include "app/gui/workspace/recipe_draft.h"
#include "app/gui/workspace/run_list.h"
#include "app/gui/workspace/slurm_monitor.h"
#include "views/common/selection.h"

namespace espalier::gui {

struct LoadedModel {
  QString name;  ///< A Hugging Face id or a path. Empty when no model is open.
  QString description;
  ModelKind kind = ModelKind::language;
  bool has_experts = false;
};

/// The state of one main window and its worker threads. It owns no widgets and outlives all of them.
class Workspace : public QObject {
  Q_OBJECT

 public:
  Workspace();

  /// Path of the project's HDF5 index file. Empty if no project is open.
  const QString& get_project_path() const { return project_path_; }
  /// The project that new runs are written to: the open one, or else a new path in the documents directory, shared by
  /// all queued jobs.
  QString get_output_project_path();
  const LoadedModel& get_model() const { return model_; }
  const QString& get_device() const { return device_; }
  /// The selected run's model kind, or the open model's if no run is selected.
  ModelKind get_active_model_kind() const { return selection_.get_run() ? selection_.get_run()->kind : model_.kind; }
  RecipeDraft& get_recipe_draft() { return recipe_draft_; }
  RunListModel& get_run_list() { return run_list_; }
  views::Selection& get_selection() { return selection_; }
  JobRunner& get_job_runner() { return job_runner_; }
  SlurmMonitor& get_slurm_monitor() { return slurm_monitor_; }
  /// Queue for project I/O. It is separate from the job runner, so reads never wait for a long job.
  WorkQueue& get_io_queue() { return io_queue_; }

  void open_project(const QString& path);
  /// Opens `path` if it already exists; never overwrites it.
  void create_project(const QString& path);
  /// Makes `path` the open project, preserving the recipe, the model and the selection.
  void switch_to_copy(const QString& path);
  void reload_runs();

  /// Changing the model kind resets the recipe to that kind's default and clears the undo stack.
  void set_model(const LoadedModel& model);
  /// `device` is "cpu", "cuda", "cuda:N", or empty for automatic. Emits `device_detected` or `device_rejected` later.
  void set_device(const QString& device);

  /// Sets the model to that of `run`, at its revision, and the recipe draft to `recipe`.
  void load_run_recipe(const RunRecord& run, const Recipe& recipe, const QString& description);
  /// Loads the selected run's recipe plus the rule that `add_rule` appends. Successive rules for one run accumulate.
  void apply_layer_rule(const std::function<Recipe(Recipe)>& add_rule, const QString& description);

  /// Updates the run that the worker is writing. The first update selects it, unless the user selected another run
  /// while it was queued.
  void handle_run_progress(const QString& project_path, const RunRecord& run);
  /// Adds or updates `run` in the run list and the selection.
  void upsert_run(const RunRecord& run);
  /// Removes a deleted run from the list. If it was selected, selects an adjacent run.
  void remove_run(const std::string& id);
  /// Does nothing for an unknown `id`.
  void select_run(const std::string& id);

 signals:
  void project_changed();
  /// Emitted after `project_changed` if the user opened the project. Its newest run is selected.
  void project_opened();
  /// A run was added, removed or updated.
  void runs_changed();
  void sweep_started();
  void model_changed();
  /// Any object may emit these two, to activate the Layer tab and to show `message` in the status bar.
  void layer_view_requested();
  void status_message_posted(const QString& message);
  void device_detected(const QString& name);
  void device_rejected(const QString& error_message);
  void failed(const QString& title, const QString& error_message);

 private:
  void load_project(const QString& path, bool may_create);
  std::string get_selected_run_id() const;
  void set_project(const QString& path, std::vector<RunRecord> runs);

  QString project_path_;
  QString new_project_path_;
  std::string auto_selected_run_id_;
  LoadedModel model_;
  QString device_;
  RecipeDraft recipe_draft_;
  std::string recipe_run_id_;  ///< The run last passed to `load_run_recipe`.
  RunListModel run_list_;
  views::Selection selection_;
  WorkQueue io_queue_;
  WorkQueue device_queue_;  ///< Dedicated, because GPU initialization takes seconds.
  JobRunner job_runner_;
  SlurmMonitor slurm_monitor_;
};

}  // namespace espalier::gui
