#pragma once

#include <QImage>
#include <QString>

#include "views/overview/run_summary.h"

namespace espalier::views {

/// The contents of a run's HTML report.
struct Report {
  RunRecord run;
  RunDetail detail;
  QString command;  ///< Command line that reproduces the run.
  bool includes_private_text =
      false;  ///< Whether to include the run's notes and failure message, which may contain paths.
  std::vector<QImage> figures;
};

/// Uses a light palette regardless of the application's palette. Call on the UI thread.
std::vector<QImage> render_report_figures(const RunRecord& run, const RunDetail& detail);

/// Returns a self-contained HTML page without scripts. Callable from any thread.
QString render_report_html(const Report& report);

}  // namespace espalier::views
