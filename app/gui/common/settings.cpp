#include "app/gui/common/settings.h"

#include <QAction>
#include <QApplication>
#include <QIcon>
#include <QMainWindow>
#include <QPalette>
#include <QSettings>
#include <QSplitter>

namespace espalier::gui {
namespace {

constexpr const char* kDarkThemeKey = "dark_colors";

QPalette make_dark_palette() {
  QPalette palette(QColor(0x3a3d42), QColor(0x2b2d31));
  for (const auto role : {QPalette::WindowText, QPalette::Text, QPalette::ButtonText}) {
    palette.setColor(role, 0xe6e7e9);
    palette.setColor(QPalette::Disabled, role, 0x7d8188);
  }
  palette.setColor(QPalette::Base, 0x1e1f22);
  palette.setColor(QPalette::Disabled, QPalette::Base, 0x2b2d31);
  palette.setColor(QPalette::PlaceholderText, 0xa0a4ab);
  palette.setColor(QPalette::Highlight, 0x3d8bd4);
  palette.setColor(QPalette::HighlightedText, Qt::white);
  return palette;
}

constexpr const char* kGeometryKey = "window/geometry";
constexpr const char* kLayoutKey = "window/parts";
constexpr const char* kDocksKey = "docks";
constexpr const char* kInspectorKey = "show_inspector";

}  // namespace

void configure_application() {
  QApplication::setOrganizationName("espalier");
  QApplication::setApplicationName("espalier");
  QApplication::setApplicationDisplayName("Espalier");
  QApplication::setApplicationVersion(ESPALIER_VERSION);
  QApplication::setDesktopFileName("espalier");
  QApplication::setWindowIcon(QIcon(":/icons/espalier.svg"));
  QApplication::setStyle("Fusion");
  if (is_dark_theme_enabled()) QApplication::setPalette(make_dark_palette());
}

bool is_dark_theme_enabled() {
  return QSettings().value(kDarkThemeKey).toBool();
}

void set_dark_theme(bool is_dark) {
  QSettings().setValue(kDarkThemeKey, is_dark);
  // A default-constructed QPalette inherits every color from the platform theme.
  QApplication::setPalette(is_dark ? make_dark_palette() : QPalette());
}

QVariantMap get_layout(const QMainWindow& window) {
  QVariantMap layout{{kDocksKey, window.saveState()},
                     {kInspectorKey, window.findChild<QAction*>(kInspectorKey)->isChecked()}};
  for (const QSplitter* splitter : window.findChildren<QSplitter*>()) {
    if (!splitter->objectName().isEmpty()) layout[splitter->objectName()] = splitter->saveState();
  }
  return layout;
}

void apply_layout(QMainWindow& window, const QVariantMap& layout) {
  window.restoreState(layout[kDocksKey].toByteArray());
  window.findChild<QAction*>(kInspectorKey)->setChecked(layout.value(kInspectorKey, true).toBool());
  for (QSplitter* splitter : window.findChildren<QSplitter*>()) {
    splitter->restoreState(layout[splitter->objectName()].toByteArray());
  }
}

void save_layout(const QMainWindow& window) {
  QSettings settings;
  settings.setValue(kGeometryKey, window.saveGeometry());
  settings.setValue(kLayoutKey, get_layout(window));
}

void restore_layout(QMainWindow& window) {
  const QSettings settings;
  window.restoreGeometry(settings.value(kGeometryKey).toByteArray());
  apply_layout(window, settings.value(kLayoutKey).toMap());
}

}  // namespace espalier::gui
