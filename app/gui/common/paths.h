#pragma once

#include <QDropEvent>
#include <QMimeData>
#include <QStringList>
#include <QUrl>

#include "core/config/run_record.h"

/// Default project and export paths, and the list of recent projects.
namespace espalier::gui {

QString get_documents_directory();
/// Returns an unused project path. Its parent directory may not exist yet.
QString make_project_path(const QString& model);
/// Returns an unused path in the directory of `project_path`.
QString make_export_path(const QString& project_path, const RunRecord& run);

/// Converts `text` to a file name stem: "SparseGPT 2:4" becomes "sparsegpt-2-4".
QString to_file_stem(const QString& text);

/// Trims whitespace, expands a leading "~/", and converts a file:// URL to a local path.
QString normalize_path_input(const QString& text);

/// Newest first.
QStringList get_recent_projects();
void add_recent_project(const QString& path);

/// Returns an empty string unless `event` carries exactly one local file or directory.
inline QString get_dropped_path(const QDropEvent& event) {
  const QList<QUrl> urls = event.mimeData()->urls();
  return urls.size() == 1 ? urls.front().toLocalFile() : QString();
}

/// Forces Qt::CopyAction, because a file manager deletes the source file after a move action.
inline void accept_as_copy(QDropEvent& event) {
  event.setDropAction(Qt::CopyAction);
  event.accept();
}

}  // namespace espalier::gui
