#pragma once

class QWidget;

namespace espalier::gui {

class Workspace;

/// Prompts for lists of models, methods, sparsities and bit widths, and queues a sweep based on the current recipe.
void show_sweep_dialog(QWidget* parent, Workspace& workspace);

struct Actions;

/// Connects the Run menu's actions, and the Edit menu's run actions, to their handlers.
void connect_run_commands(QWidget& window, const Actions& actions, Workspace& workspace);

}  // namespace espalier::gui
