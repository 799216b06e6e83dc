#include "app/gui/main_window.h"

#include <QBoxLayout>
#include <QCloseEvent>
#include <QCoreApplication>
#include <QDockWidget>
#include <QFileInfo>
#include <QMenu>
#include <QMimeData>
#include <QProcess>
#include <QProgressBar>
#include <QUndoStack>

#include "app/gui/commands/file_commands.h"
#include "app/gui/commands/run_commands.h"
#include "app/gui/common/dialogs.h"
#include "app/gui/common/paths.h"
#include "app/gui/common/settings.h"
#include "app/gui/pages/layer_page.h"
#include "app/gui/pages/view_tabs.h"
#include "app/gui/recipe/recipe_panel.h"
#include "app/gui/workspace/run_list.h"
#include "app/gui/workspace/workspace.h"
#include "views/common/format.h"

namespace espalier::gui {
namespace {

constexpr int kProgressSteps = 1000;

constexpr QSize kDefaultWindowSize(1340, 720);
constexpr int kDockWidth = 280;

}  // namespace

StatusBar::StatusBar(Workspace& workspace) : progress_bar_(new QProgressBar) {
  activity_label_->setObjectName("activity");
  activity_label_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
  progress_bar_->setTextVisible(false);
  progress_bar_->setFixedSize(180, fontMetrics().height() - 2);
  eta_label_->setMinimumWidth(fontMetrics().horizontalAdvance("00 min 00 s left "));
  auto* project_label = new views::ElidedLabel;
  project_label->setObjectName("project_path");
  project_label->setAlignment(Qt::AlignRight | Qt::AlignVCenter);
  project_label->setForegroundRole(QPalette::PlaceholderText);

  setContentsMargins(6, 0, 6, 0);
  setSizeGripEnabled(false);
  addWidget(progress_bar_);
  addWidget(eta_label_);
  addWidget(activity_label_, 1);
  addPermanentWidget(project_label);
  show_status_message({});

  connect(&workspace.get_job_runner(), &JobRunner::progress_changed, this, &StatusBar::show_progress);
  connect(&workspace.get_job_runner(), &JobRunner::job_finished, this, &StatusBar::show_status_message);
  connect(&workspace, &Workspace::status_message_posted, activity_label_, &views::ElidedLabel::show_text);
  connect(&workspace, &Workspace::project_changed, this,
          [&workspace, project_label] { project_label->show_text("Saved in " + workspace.get_project_path()); });
}

void StatusBar::show_progress(const Progress& progress) {
  // A range of (0, 0) makes the progress bar indeterminate.
  progress_bar_->setRange(0, progress.fraction > 0 ? kProgressSteps : 0);
  progress_bar_->setValue(qRound(progress.fraction * kProgressSteps));
  progress_bar_->show();
  eta_label_->setText(progress.remaining_seconds ? views::format_duration(*progress.remaining_seconds) + " left"
                                                 : QString());
  eta_label_->show();
  activity_label_->show_text(views::to_qstring(progress.message));
}

void StatusBar::show_status_message(const QString& status_message) {
  progress_bar_->hide();
  eta_label_->hide();
  activity_label_->show_text(status_message);
}

QWidget* make_device_badge(Workspace& workspace) {
  QLabel* name_label = views::make_plain_label("Detecting the device…");
  name_label->setObjectName("device_name");
  name_label->setToolTip("The device that runs use. Change it under Advanced.");
  QLabel* error_label = views::make_warning_label();
  error_label->setObjectName("device_problem");
  error_label->hide();

  auto* badge = new QWidget;
  badge->setSizePolicy(QSizePolicy::Expanding, QSizePolicy::Preferred);
  auto* layout = new QHBoxLayout(badge);
  layout->setContentsMargins(12, 0, 8, 0);
  layout->addWidget(error_label, 1);
  layout->addWidget(name_label, 0, Qt::AlignRight);

  QObject::connect(&workspace, &Workspace::device_detected, badge, [=](const QString& device) {
    name_label->setText(device);
    name_label->show();
    error_label->hide();
  });
  QObject::connect(&workspace, &Workspace::device_rejected, badge, [=](const QString& error_message) {
    error_label->setText("No usable device: " + error_message + ". You can choose another under Advanced.");
    error_label->show();
    name_label->hide();
  });
  return badge;
}

MainWindow::MainWindow(Workspace& workspace)
    : workspace_(workspace),
      actions_(*this),
      recipe_panel_(new RecipePanel(workspace)),
      tabs_(new ViewTabs(workspace, actions_, *actions_.view_menu)) {
  actions_.add_to_window(*this, make_device_badge(workspace));
  setStatusBar(new StatusBar(workspace));
  setCentralWidget(tabs_);
  setAcceptDrops(true);
  resize(kDefaultWindowSize);
  add_docks();
  connect_file_commands(*this, actions_, workspace);
  connect_copy_commands(*this, actions_, workspace);
  connect_run_commands(*this, actions_, workspace);
  connect_view_actions();
  connect_workspace_signals();
  update_recent_projects_menu();
  update_ui_state();
  workspace.set_device({});
}

QDockWidget* MainWindow::add_dock(const QString& title, QWidget* content, Qt::DockWidgetArea area) {
  auto* dock = new QDockWidget(title);
  dock->setObjectName(title);
  dock->setFeatures(QDockWidget::DockWidgetMovable);
  dock->setWidget(content);
  addDockWidget(area, dock);
  return dock;
}

void MainWindow::add_docks() {
  auto* run_list = new RunList(workspace_);
  run_list->addActions({actions_.reuse_recipe, actions_.edit_notes, actions_.duplicate_run, actions_.resume,
                        actions_.evaluate, actions_.save_report, actions_.export_run, actions_.delete_run});
  connect(run_list, &RunList::doubleClicked, actions_.reuse_recipe, &QAction::trigger);
  auto* runs_panel = new QWidget;
  auto* runs_layout = new QVBoxLayout(runs_panel);
  runs_layout->setContentsMargins({});
  runs_layout->setSpacing(0);
  runs_layout->addWidget(run_list, 1);
  runs_layout->addWidget(make_queue_list(workspace_.get_job_runner()));

  const QList<QDockWidget*> left_docks{add_dock("Recipe", recipe_panel_, Qt::LeftDockWidgetArea),
                                       add_dock("Runs", runs_panel, Qt::LeftDockWidgetArea)};
  inspector_dock_ = add_dock("Inspector", make_inspector(workspace_), Qt::RightDockWidgetArea);
  resizeDocks(left_docks + QList{inspector_dock_}, {kDockWidth, kDockWidth, kDockWidth}, Qt::Horizontal);
  resizeDocks(left_docks, {480, 180}, Qt::Vertical);
}

void MainWindow::connect_view_actions() {
  actions_.show_inspector->setChecked(true);
  connect(actions_.reset_layout, &QAction::triggered, this, [this, default_layout = get_layout(*this)] {
    apply_layout(*this, default_layout);
    update_ui_state();
  });
  restore_layout(*this);

  actions_.dark_theme->setChecked(is_dark_theme_enabled());
  connect(actions_.dark_theme, &QAction::triggered, this, set_dark_theme);
  connect(actions_.show_inspector, &QAction::toggled, this, &MainWindow::update_ui_state);
  connect(actions_.undo, &QAction::triggered, &workspace_.get_recipe_draft().get_undo_stack(), &QUndoStack::undo);
  connect(actions_.redo, &QAction::triggered, &workspace_.get_recipe_draft().get_undo_stack(), &QUndoStack::redo);
  connect(actions_.about, &QAction::triggered, this, [this] { show_about_dialog(this); });
}

void MainWindow::connect_workspace_signals() {
  connect(&workspace_, &Workspace::project_changed, this, &MainWindow::handle_project_change);
  connect(&workspace_, &Workspace::project_opened, actions_.reuse_recipe, &QAction::trigger);
  connect(&workspace_, &Workspace::failed, this, [this](const QString& title, const QString& error_message) {
    show_error_dialog(this, title, error_message);
  });

  connect(&workspace_.get_job_runner(), &JobRunner::device_lost, this, &MainWindow::show_restart_dialog);

  connect(&workspace_.get_slurm_monitor(), &SlurmMonitor::status_changed, this, &MainWindow::update_ui_state);
  connect(&workspace_, &Workspace::model_changed, this, &MainWindow::update_ui_state);
  connect(&workspace_, &Workspace::runs_changed, this, &MainWindow::update_ui_state);
  connect(&workspace_.get_selection(), &views::Selection::run_changed, this, &MainWindow::update_ui_state);
  connect(&workspace_.get_job_runner(), &JobRunner::job_submitted, this, &MainWindow::update_ui_state);
  connect(&workspace_.get_job_runner(), &JobRunner::job_finished, this, &MainWindow::update_ui_state);
  connect(&workspace_.get_recipe_draft().get_undo_stack(), &QUndoStack::indexChanged, this,
          &MainWindow::update_ui_state);
  connect(recipe_panel_, &RecipePanel::validated, this, &MainWindow::update_ui_state);
  connect(tabs_, &QTabWidget::currentChanged, this, &MainWindow::update_ui_state);
}

void MainWindow::show_restart_dialog(const QString& title, const QString& error_message) {
  const QString message = QString(
                              "%1\n\n%2\n\nThe GPU cannot be used again until Espalier restarts. The run keeps its "
                              "finished blocks, and Resume continues from them. Restarting discards the queued jobs.")
                              .arg(title, error_message.section('\n', 0, 0));
  show_confirmation_dialog(this, message, "Restart", "Not now", [this] {
    save_layout(*this);
    const QString& project = workspace_.get_project_path();
    QProcess::startDetached(QCoreApplication::applicationFilePath(),
                            project.isEmpty() ? QStringList() : QStringList{project});
    QCoreApplication::exit();
  });
}

void MainWindow::handle_project_change() {
  setWindowTitle(QFileInfo(workspace_.get_project_path()).fileName());
  add_recent_project(workspace_.get_project_path());
  update_recent_projects_menu();
  update_ui_state();
}

void MainWindow::update_recent_projects_menu() {
  actions_.recent_projects->clear();
  for (const QString& path : get_recent_projects()) {
    QAction* action = actions_.recent_projects->addAction(views::escape_mnemonics(QFileInfo(path).fileName()), this,
                                                          [this, path] { workspace_.open_project(path); });
    action->setToolTip(views::escape_tooltip(path));
  }
}

void MainWindow::update_ui_state() {
  actions_.update_enabled_state(workspace_, recipe_panel_->is_valid());
  inspector_dock_->setVisible(actions_.show_inspector->isChecked() && tabs_->uses_inspector());
}

void MainWindow::contextMenuEvent(QContextMenuEvent* event) {
  event->setAccepted(show_save_context_menu(*this, workspace_, event->pos()));
}

void MainWindow::dragEnterEvent(QDragEnterEvent* event) {
  if (!get_dropped_path(*event).isEmpty()) accept_as_copy(*event);
}

void MainWindow::dropEvent(QDropEvent* event) {
  accept_as_copy(*event);
  open_dropped_path(workspace_, get_dropped_path(*event));
}

void MainWindow::closeEvent(QCloseEvent* event) {
  if (!workspace_.get_job_runner().is_busy()) {
    save_layout(*this);
    return;
  }
  event->ignore();
  show_confirmation_dialog(
      this,
      "A job is still running.\n\nIf you close now, a run keeps its finished blocks, and you can resume "
      "it later. Queued jobs are discarded.",
      "Stop and close", "Keep working", [this] {
        connect(&workspace_.get_job_runner(), &JobRunner::job_finished, this, &QWidget::close);
        workspace_.get_job_runner().cancel_all();
        if (!workspace_.get_job_runner().is_busy()) close();
      });
}

}  // namespace espalier::gui
