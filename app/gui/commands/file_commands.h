#pragma once

class QMenu;
class QPoint;
class QString;
class QWidget;

/// Saving figures, tables and reports. Widgets opt in through views/common/figure_export.h.
namespace espalier::gui {

class Workspace;

/// Repopulates `figure_menu` and `table_menu` with the visible figures and tables each time they open.
void connect_save_menus(QWidget& window, Workspace& workspace, QMenu& figure_menu, QMenu& table_menu);

/// Shows a save menu for the figure or table at `position` in `window`. Returns false if there is none.
bool show_save_context_menu(QWidget& window, Workspace& workspace, const QPoint& position);

/// Saves a report of the selected run.
void show_save_report_dialog(QWidget& window, Workspace& workspace);

struct Actions;

/// Connects the "Save project as" and "Archive project" actions.
void connect_copy_commands(QWidget& window, const Actions& actions, Workspace& workspace);

/// Connects the File menu's actions to their handlers.
void connect_file_commands(QWidget& window, const Actions& actions, Workspace& workspace);

/// Opens a dropped `path` as a project, model or recipe. Any other path becomes the calibration source.
void open_dropped_path(Workspace& workspace, const QString& path);

}  // namespace espalier::gui
