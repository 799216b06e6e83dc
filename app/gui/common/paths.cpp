#include "app/gui/common/paths.h"

#include <QDate>
#include <QDir>
#include <QRegularExpression>
#include <QSettings>
#include <QStandardPaths>
#include <QUrl>

#include "views/common/format.h"

namespace espalier::gui {
namespace {

constexpr const char* kRecentProjectsKey = "recent_projects";
constexpr qsizetype kMaxRecentProjects = 8;
constexpr qsizetype kMaxStemLength = 60;

QString make_unique_path(const QString& stem, const QString& suffix) {
  QString path = stem + suffix;
  for (int number = 2; QFileInfo::exists(path); ++number) path = stem + '-' + QString::number(number) + suffix;
  return path;
}

}  // namespace

QString get_documents_directory() {
  return QStandardPaths::writableLocation(QStandardPaths::DocumentsLocation);
}

QString make_project_path(const QString& model) {
  const QString name = views::get_basename(model) + '-' + QDate::currentDate().toString(Qt::ISODate);
  return make_unique_path(get_documents_directory() + "/Espalier/" + name, ".h5");
}

QString make_export_path(const QString& project_path, const RunRecord& run) {
  const QString name =
      views::get_model_title(run) + '-' + to_file_stem(QString::fromStdString(format_recipe(run.recipe)));
  return make_unique_path(QFileInfo(project_path).dir().filePath(name), {});
}

QString to_file_stem(const QString& text) {
  static const QRegularExpression separator(R"([^\p{L}\p{N}]+)");
  return text.toLower().split(separator, Qt::SkipEmptyParts).join('-').left(kMaxStemLength);
}

QString normalize_path_input(const QString& text) {
  const QString path = text.trimmed();
  if (path.startsWith("file://")) return QUrl(path).toLocalFile();
  return path.startsWith("~/") ? QDir::homePath() + path.mid(1) : path;
}

QStringList get_recent_projects() {
  return QSettings().value(kRecentProjectsKey).toStringList();
}

void add_recent_project(const QString& path) {
  QStringList paths = get_recent_projects();
  paths.removeAll(path);
  paths.prepend(path);
  QSettings().setValue(kRecentProjectsKey, paths.mid(0, kMaxRecentProjects));
}

}  // namespace espalier::gui
