#pragma once

#include <QMainWindow>
#include <QStatusBar>

#include "app/gui/workspace/actions.h"
#include "core/common/job.h"
#include "views/common/widgets.h"

class QProgressBar;

namespace espalier::gui {

class Workspace;

/// Shows the running job's progress and remaining time, and the project path.
class StatusBar : public QStatusBar {
 public:
  explicit StatusBar(Workspace& workspace);

 private:
  void show_progress(const Progress& progress);
  void show_status_message(const QString& status_message);

  QProgressBar* progress_bar_;
  QLabel* eta_label_ = views::make_plain_label();
  views::ElidedLabel* activity_label_ = new views::ElidedLabel;
};

/// Shows the device name, or a warning with the reason the device is unusable.
QWidget* make_device_badge(Workspace& workspace);

class RecipePanel;
class ViewTabs;

/// Arranges the docks and tabs, persists their layout, and synchronizes the actions with the workspace.
class MainWindow : public QMainWindow {
 public:
  explicit MainWindow(Workspace& workspace);

 protected:
  void closeEvent(QCloseEvent* event) override;
  void contextMenuEvent(QContextMenuEvent* event) override;
  void dragEnterEvent(QDragEnterEvent* event) override;
  void dropEvent(QDropEvent* event) override;

 private:
  QDockWidget* add_dock(const QString& title, QWidget* content, Qt::DockWidgetArea area);
  void add_docks();
  void connect_view_actions();
  void connect_workspace_signals();

  void show_restart_dialog(const QString& title, const QString& error_message);
  void handle_project_change();
  void update_recent_projects_menu();
  void update_ui_state();

  Workspace& workspace_;
  Actions actions_;
  RecipePanel* recipe_panel_;
  ViewTabs* tabs_;
  QDockWidget* inspector_dock_ = nullptr;
};

}  // namespace espalier::gui
