#pragma once

#include <QWidget>
#include <vector>

#include "core/api/engine.h"

class QButtonGroup;
class QLabel;
class QWidget;

namespace espalier::gui {

/// One row per export format: the file size and compatible runtimes, or the reason it is unsupported for the run.
class ExportFormatList : public QWidget {
 public:
  /// Disables the formats that the `run` record excludes. `show_options` later adds sizes and model-dependent limits.
  explicit ExportFormatList(RunRecord run);

  ExportFormat get_selected_format() const;

  void show_options(const std::vector<engine::ExportOption>& options);
  void show_error(const QString& error_message);

 private:
  struct Row {
    QLabel* size_label;
    QLabel* note_label;
  };

  void disable_format(ExportFormat format, const std::string& reason);
  void select_default_format();

  RunRecord run_;
  QButtonGroup* buttons_;
  std::vector<Row> rows_;
  QLabel* error_label_;
};

class Workspace;

/// Lists the export formats for the selected run and queues an export in the selected format.
void show_export_dialog(QWidget* parent, Workspace& workspace);

}  // namespace espalier::gui
