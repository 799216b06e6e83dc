#pragma once

class QAction;
class QMainWindow;
class QMenu;
class QWidget;

namespace espalier::gui {

class Workspace;

/// The main window's actions: labels, shortcuts, menu and toolbar positions, and enabled state.
struct Actions {
  explicit Actions(QMainWindow& window);

  /// Builds the menu bar and the toolbar. `trailing_widget` fills the remaining toolbar width.
  void add_to_window(QMainWindow& window, QWidget* trailing_widget) const;
  void update_enabled_state(Workspace& workspace, bool has_valid_recipe) const;

  QAction* open_model;
  QAction* new_project;
  QAction* open_project;
  QMenu* recent_projects;
  QAction* reload_runs;
  QAction* save_project_as;
  QAction* archive_project;
  QAction* load_recipe;
  QAction* save_recipe;
  QAction* copy_command;
  QMenu* save_figure;
  QMenu* save_table;
  QAction* save_report;
  QAction* import_model;
  QAction* export_run;
  QAction* quit;

  QAction* undo;
  QAction* redo;
  QAction* reuse_recipe;
  QAction* edit_notes;
  QAction* duplicate_run;
  QAction* delete_run;

  QAction* run;
  QAction* sweep;
  QAction* stop;
  QAction* resume;
  QAction* evaluate;
  QAction* run_ablation;
  QAction* measure_speed;

  QMenu* view_menu;  ///< `ViewTabs` adds one action per tab.
  QAction* show_inspector;
  QAction* dark_theme;
  QAction* reset_layout;

  QAction* sample_run;
  QAction* about;
};

}  // namespace espalier::gui
