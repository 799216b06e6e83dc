#include "app/gui/workspace/workspace.h"

#include <QFileInfo>
#include <QUndoStack>
#include <algorithm>

#include "app/gui/common/paths.h"
#include "app/inputs/inputs.h"
#include "core/api/engine.h"
#include "core/project/project.h"

namespace espalier::gui {
namespace {

constexpr const char* kProjectTag = "project";
constexpr const char* kReloadTag = "reload";

}  // namespace

Workspace::Workspace() {
  connect(&job_runner_, &JobRunner::failed, this, &Workspace::failed);
  connect(&slurm_monitor_, &SlurmMonitor::failed, this, &Workspace::failed);
  connect(&slurm_monitor_, &SlurmMonitor::status_changed, this, [this](const QString& message) {
    reload_runs();
    if (!job_runner_.is_busy()) emit status_message_posted(message);
  });
  connect(&job_runner_, &JobRunner::job_submitted, this, [this] {
    if (job_runner_.get_queue().size() == 1) auto_selected_run_id_ = get_selected_run_id();
  });
  connect(&job_runner_, &JobRunner::job_finished, this, [this] {
    if (run_list_.get_running_id().empty()) return;
    run_list_.set_running_id({});
    reload_runs();
  });
}

QString Workspace::get_output_project_path() {
  if (!project_path_.isEmpty()) return project_path_;
  if (!job_runner_.is_busy() || new_project_path_.isEmpty()) new_project_path_ = make_project_path(model_.name);
  return new_project_path_;
}

std::string Workspace::get_selected_run_id() const {
  return selection_.get_run() ? selection_.get_run()->id : "";
}

void Workspace::open_project(const QString& path) {
  load_project(path, false);
}

void Workspace::create_project(const QString& path) {
  load_project(path, true);
}

void Workspace::switch_to_copy(const QString& path) {
  const std::string selected_run_id = get_selected_run_id();
  set_project(QFileInfo(path).absoluteFilePath(), run_list_.get_runs());
  select_run(selected_run_id);
  reload_runs();
}

void Workspace::load_project(const QString& path, bool may_create) {
  const QString absolute_path = QFileInfo(path).absoluteFilePath();
  io_queue_.post(
      kProjectTag,
      [project_path = absolute_path.toStdString(), may_create] {
        return (may_create ? Project::open_or_create(project_path) : Project::open(project_path)).list_runs();
      },
      [this, absolute_path](const std::vector<RunRecord>& runs) {
        set_project(absolute_path, runs);
        emit project_opened();
      },
      [this](const Failure& failure) { emit failed("The project cannot be opened.", failure.message); });
}

void Workspace::set_project(const QString& path, std::vector<RunRecord> runs) {
  io_queue_.discard(kReloadTag);
  selection_.set_run(std::nullopt);
  project_path_ = path;
  run_list_.set_runs(std::move(runs));
  slurm_monitor_.watch_project(path);
  emit project_changed();
  emit runs_changed();
  if (!run_list_.get_runs().empty()) selection_.set_run(run_list_.get_runs().back());
}

void Workspace::reload_runs() {
  std::vector<std::string> known_ids;
  for (const RunRecord& run : run_list_.get_runs()) known_ids.push_back(run.id);
  io_queue_.post(
      kReloadTag, [project_path = project_path_.toStdString()] { return Project::open(project_path).list_runs(); },
      [this, known_ids](const std::vector<RunRecord>& runs) {
        for (const std::string& id : known_ids) {
          if (!std::ranges::contains(runs, id, &RunRecord::id)) remove_run(id);
        }
        for (const RunRecord& run : runs) {
          const RunRecord* existing = run_list_.find_run(run.id);
          if (run.id != run_list_.get_running_id() && (!existing || *existing != run)) upsert_run(run);
        }
      },
      [this](const Failure& failure) { emit failed("The project cannot be read.", failure.message); });
}

void Workspace::set_model(const LoadedModel& model) {
  if (std::exchange(model_, model).kind != model.kind) {
    recipe_draft_.push_edit(apply_default_compression({}, model.kind), {});
    recipe_draft_.get_undo_stack().clear();
  }
  emit model_changed();
}

void Workspace::set_device(const QString& device) {
  device_ = device;
  device_queue_.post(
      "device", [name = device.toStdString()] { return engine::summarize_device(name); },
      [this](const engine::DeviceSummary& summary) { emit device_detected(QString::fromStdString(summary.name)); },
      [this](const Failure& failure) { emit device_rejected(failure.message); });
}

void Workspace::load_run_recipe(const RunRecord& run, const Recipe& recipe, const QString& description) {
  const QString model = QString::fromStdString(pin_revision(run.model.name, run.model.revision));
  if (model != model_.name) set_model({model, "From the project", run.kind, run.has_experts()});
  recipe_run_id_ = run.id;
  recipe_draft_.push_edit(recipe, description);
}

void Workspace::apply_layer_rule(const std::function<Recipe(Recipe)>& add_rule, const QString& description) {
  const RunRecord run = *selection_.get_run();
  Recipe base = run.recipe;
  base.layer_rules = recipe_draft_.value().layer_rules;
  const bool continues_draft = recipe_run_id_ == run.id && base == recipe_draft_.value();
  const Recipe recipe = add_rule(continues_draft ? base : run.recipe);
  load_run_recipe(run, recipe, description);
  emit status_message_posted("Added to the run's recipe: " +
                             QString::fromStdString(to_string(recipe.layer_rules.back())));
}

void Workspace::handle_run_progress(const QString& project_path, const RunRecord& run) {
  if (project_path != project_path_) {
    set_project(project_path, {});
    reload_runs();
  }
  const bool is_first_update = run_list_.get_running_id() != run.id;
  run_list_.set_running_id(run.id);
  upsert_run(run);
  if (is_first_update && (get_selected_run_id() == auto_selected_run_id_ || get_selected_run_id() == run.id)) {
    auto_selected_run_id_ = run.id;
    selection_.set_run(run);
  }
}

void Workspace::upsert_run(const RunRecord& run) {
  run_list_.upsert_run(run);
  if (!selection_.get_run() || selection_.get_run()->id == run.id) selection_.set_run(run);
  emit runs_changed();
}

void Workspace::remove_run(const std::string& id) {
  const int row = run_list_.find_row(id);
  if (row < 0) return;
  if (get_selected_run_id() == id) {
    const int adjacent_row = row > 0 ? row - 1 : 1;
    selection_.set_run(adjacent_row < run_list_.rowCount() ? std::optional(run_list_.get_runs()[adjacent_row])
                                                           : std::nullopt);
  }
  run_list_.remove_run(id);
  emit runs_changed();
}

void Workspace::select_run(const std::string& id) {
  if (const RunRecord* run = run_list_.find_run(id)) selection_.set_run(*run);
}

}  // namespace espalier::gui
