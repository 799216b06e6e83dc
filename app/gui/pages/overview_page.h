#pragma once

#include <filesystem>

#include "views/overview/run_summary.h"

class QAction;
class QWidget;

namespace espalier::gui {

class Workspace;

/// The Overview tab, which loads the selected run's details from the project on demand.
QWidget* make_overview_page(Workspace& workspace, QAction& ablation_action);

/// Performs file I/O; do not call on the UI thread. `protocol_index` may be out of range.
views::RunDetail load_run_detail(const std::filesystem::path& project_path, const RunRecord& run, int protocol_index);

}  // namespace espalier::gui
