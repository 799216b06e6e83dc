#include "app/gui/workspace/actions.h"

#include <QMainWindow>
#include <QMenuBar>
#include <QToolBar>
#include <QUndoStack>

#include "app/gui/workspace/workspace.h"
#include "core/config/run_record.h"

namespace espalier::gui {
namespace {

QAction* make_action(QMainWindow& window, const char* name, const QString& text, const QString& shortcut = {},
                     const QString& icon = {}, const QString& tooltip = {}) {
  auto* action = new QAction(text, &window);
  action->setObjectName(name);
  action->setShortcut(shortcut);
  if (!icon.isEmpty()) {
    action->setIcon(QIcon(":/icons/" + icon + ".svg"));
    action->setIconText(action->iconText().remove("…"));
    action->setToolTip(shortcut.isEmpty() ? tooltip : QString("%1 (%2)").arg(tooltip, shortcut));
  }
  return action;
}

QMenu* make_menu(QMainWindow& window, const char* name, const QString& title) {
  auto* menu = new QMenu(title, &window);
  menu->setObjectName(name);
  return menu;
}

}  // namespace

Actions::Actions(QMainWindow& window)
    : open_model(make_action(window, "open_model", "Open &model…", "Ctrl+M", "model",
                             "Open a Hugging Face id, a directory or a checkpoint file")),
      new_project(make_action(window, "new_project", "&New project…", "Ctrl+N")),
      open_project(
          make_action(window, "open_project", "&Open project…", "Ctrl+O", "project", "Open an existing project")),
      recent_projects(make_menu(window, "recent_projects", "Open &recent")),
      reload_runs(make_action(window, "reload", "Re&load runs", "F5")),
      save_project_as(make_action(window, "save_project_as", "Save project &as…")),
      archive_project(make_action(window, "archive", "Arc&hive project…")),
      load_recipe(make_action(window, "load_recipe", "Load rec&ipe…", "Ctrl+L")),
      save_recipe(make_action(window, "save_recipe", "&Save recipe…", "Ctrl+S")),
      copy_command(make_action(window, "copy_command", "&Copy recipe as a command line", "Ctrl+Shift+C")),
      save_figure(make_menu(window, "save_figure", "Save &figure")),
      save_table(make_menu(window, "save_table", "Save &table")),
      save_report(make_action(window, "save_report", "Save re&port…", "Ctrl+P")),
      import_model(make_action(window, "import", "Import a &baseline…")),
      export_run(make_action(window, "export", "&Export…", "Ctrl+E", "export", "Export the selected run as a model")),
      quit(make_action(window, "quit", "&Quit", "Ctrl+Q")),
      undo(make_action(window, "undo", "&Undo", "Ctrl+Z")),
      redo(make_action(window, "redo", "&Redo", "Ctrl+Shift+Z")),
      reuse_recipe(make_action(window, "reuse_recipe", "Use this run's model and re&cipe", "Ctrl+U")),
      edit_notes(make_action(window, "annotate", "&Name and notes…", "F2")),
      duplicate_run(make_action(window, "duplicate", "Du&plicate run", "Ctrl+D")),
      delete_run(make_action(window, "delete", "&Delete run…", "Del")),
      run(make_action(window, "run", "&Run", "Ctrl+R", "run",
                      "Queue a run that compresses the open model with the current recipe")),
      sweep(make_action(window, "sweep", "S&weep…", "Ctrl+Shift+S", "sweep",
                        "Queue runs over lists of models, methods, sparsities and bits")),
      stop(make_action(window, "stop", "&Stop", "Ctrl+.", "stop",
                       "Stop the running job, keep its finished blocks, and clear the queue")),
      resume(make_action(window, "resume", "Res&ume", "Ctrl+Shift+R", "resume",
                         "Resume the selected run from its last saved block")),
      evaluate(make_action(window, "evaluate", "&Evaluate…", "Ctrl+Shift+E", "evaluate",
                           "Evaluate the selected run on another dataset")),
      run_ablation(
          make_action(window, "find_damage", "Run a&blation", "Ctrl+Shift+D", "damage",
                      "Rank the selected run's blocks and projections by their contribution to KL divergence")),
      measure_speed(make_action(window, "measure_speed", "&Measure speed")),
      view_menu(make_menu(window, "view", "&View")),
      show_inspector(make_action(window, "show_inspector", "&Inspector", "Ctrl+I")),
      dark_theme(make_action(window, "dark_colors", "&Dark theme")),
      reset_layout(make_action(window, "reset_layout", "&Reset layout")),
      sample_run(
          make_action(window, "sample_run", "Try a &sample run", {}, "run", "Prune a small model on a few tokens")),
      about(make_action(window, "about", "&About Espalier")) {
  for (QAction* action : {show_inspector, dark_theme}) action->setCheckable(true);
  recent_projects->setToolTipsVisible(true);
}

void Actions::add_to_window(QMainWindow& window, QWidget* trailing_widget) const {
  const auto make_separator = [&] {
    auto* action = new QAction(&window);
    action->setSeparator(true);
    return action;
  };
  QMenuBar* menu_bar = window.menuBar();
  menu_bar->addMenu("&File")->addActions({open_model,
                                          make_separator(),
                                          new_project,
                                          open_project,
                                          recent_projects->menuAction(),
                                          reload_runs,
                                          save_project_as,
                                          archive_project,
                                          make_separator(),
                                          load_recipe,
                                          save_recipe,
                                          copy_command,
                                          make_separator(),
                                          save_figure->menuAction(),
                                          save_table->menuAction(),
                                          save_report,
                                          import_model,
                                          export_run,
                                          make_separator(),
                                          quit});
  menu_bar->addMenu("&Edit")->addActions(
      {undo, redo, reuse_recipe, make_separator(), edit_notes, duplicate_run, delete_run});
  menu_bar->addMenu("&Run")->addActions(
      {run, sweep, stop, resume, make_separator(), evaluate, run_ablation, measure_speed});
  view_menu->addActions({make_separator(), show_inspector, dark_theme, reset_layout});
  menu_bar->addMenu(view_menu);
  menu_bar->addMenu("&Help")->addActions({sample_run, about});

  QToolBar* toolbar = window.addToolBar("Toolbar");
  toolbar->setObjectName("toolbar");
  toolbar->setMovable(false);
  toolbar->setToolButtonStyle(Qt::ToolButtonTextBesideIcon);
  toolbar->setIconSize({18, 18});
  toolbar->addActions({open_model, make_separator(), run, sweep, stop, resume, make_separator(), evaluate, export_run});
  toolbar->addWidget(trailing_widget);
}

void Actions::update_enabled_state(Workspace& workspace, bool has_valid_recipe) const {
  const bool is_idle = !workspace.get_job_runner().is_busy();
  const RunRecord* selected_run = workspace.get_selection().get_run();
  const bool is_inactive = selected_run && selected_run->id != workspace.get_run_list().get_running_id();
  // The model name is empty if the run record failed to load.
  const bool is_readable = selected_run && !selected_run->model.name.empty();
  const bool is_ready = is_readable && is_inactive && has_final_weights(*selected_run);

  for (QAction* action : {open_model, new_project, open_project, sample_run}) action->setEnabled(is_idle);
  recent_projects->menuAction()->setEnabled(is_idle && !recent_projects->isEmpty());
  for (QAction* action : {reload_runs, archive_project}) action->setEnabled(!workspace.get_project_path().isEmpty());
  save_project_as->setEnabled(is_idle && !workspace.get_project_path().isEmpty());
  for (QAction* action : {run, sweep, copy_command}) {
    action->setEnabled(has_valid_recipe && !workspace.get_model().name.isEmpty());
  }
  save_recipe->setEnabled(has_valid_recipe);
  stop->setEnabled(!is_idle || workspace.get_slurm_monitor().is_active());
  resume->setEnabled(is_idle && is_readable && is_resumable(*selected_run));
  for (QAction* action : {evaluate, export_run}) action->setEnabled(is_ready);
  for (QAction* action : {run_ablation, measure_speed}) {
    action->setEnabled(is_ready && selected_run->kind == ModelKind::language);
  }
  save_report->setEnabled(is_readable);
  reuse_recipe->setEnabled(is_readable && selected_run->recipe.method != Method::imported);
  import_model->setEnabled(!workspace.get_model().name.isEmpty() && workspace.get_model().kind == ModelKind::language);
  for (QAction* action : {edit_notes, duplicate_run}) action->setEnabled(is_readable && is_inactive);
  delete_run->setEnabled(is_inactive);

  const QUndoStack& undo_stack = workspace.get_recipe_draft().get_undo_stack();
  undo->setEnabled(undo_stack.canUndo());
  undo->setText("&Undo " + undo_stack.undoText());
  redo->setEnabled(undo_stack.canRedo());
  redo->setText("&Redo " + undo_stack.redoText());
}

}  // namespace espalier::gui
