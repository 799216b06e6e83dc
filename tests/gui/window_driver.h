#pragma once

#include <QApplication>
#include <QMouseEvent>
#include <QString>
#include <QTest>
#include <QWidget>
#include <functional>
#include <stdexcept>
#include <string>

#include "app/gui/main_window.h"
#include "app/gui/workspace/workspace.h"

class QDialog;

namespace espalier::test {

/// Sends a mouse move event. QTest::mouseMove moves the system cursor, which reaches no widget when offscreen.
inline void move_mouse(QWidget& widget, const QPoint& point, Qt::MouseButtons buttons = {}) {
  QMouseEvent move(QEvent::MouseMove, point, widget.mapToGlobal(point), Qt::NoButton, buttons, {});
  QApplication::sendEvent(&widget, &move);
}

inline void drag_mouse(QWidget& widget, const QPoint& from, const QPoint& to) {
  constexpr int kSteps = 4;
  QTest::mousePress(&widget, Qt::LeftButton, {}, from);
  for (int step = 1; step <= kSteps; ++step) move_mouse(widget, from + (to - from) * step / kSteps, Qt::LeftButton);
  QTest::mouseRelease(&widget, Qt::LeftButton, {}, to);
}

/// Runs the event loop until `condition` is true. Throws on timeout.
void wait_until(const std::string& description, const std::function<bool()>& condition);

/// Drives the real main window with mouse and key events. Widgets are identified by object name.
class WindowDriver {
 public:
  WindowDriver();

  template <typename Widget = QWidget>
  Widget& find_child(const char* name) const {
    if (auto* found = window.findChild<Widget*>(name)) return *found;
    throw std::logic_error(std::string("the main window has no child named ") + name);
  }

  std::string get_label_text(const char* label) const;
  bool is_action_enabled(const char* action) const;
  /// Waits for a modal dialog to open.
  QDialog& wait_for_dialog() const;

  /// Clicks a button, or an action's button in the toolbar.
  void click(const char* name) const;
  void toggle_checkbox(const char* name) const;
  void click_dialog_button(const QString& label) const;
  void press_keys(const QKeySequence& keys);
  /// Replaces a field's text.
  void set_text(const char* field, const QString& text) const;
  void select_item(const char* combo_name, const QString& item) const;
  /// Enters `path` in the open file dialog and accepts it.
  void select_file(const QString& path) const;

  void open_model(const QString& name);
  void wait_until_idle();

  gui::Workspace workspace;
  gui::MainWindow window{workspace};
};

}  // namespace espalier::test
