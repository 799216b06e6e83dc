#include "tests/gui/window_driver.h"

#include <QAbstractButton>
#include <QAction>
#include <QApplication>
#include <QComboBox>
#include <QDialog>
#include <QLabel>
#include <QLineEdit>
#include <QTest>
#include <QToolBar>

namespace espalier::test {
namespace {

constexpr int kTimeoutMilliseconds = 120'000;

/// Without a running event loop, closed dialogs are not deleted, and their fields would shadow the next dialog's.
void delete_closed_dialogs() {
  QApplication::sendPostedEvents(nullptr, QEvent::DeferredDelete);
}

void press_return(QWidget* field) {
  QTest::keyClick(field, Qt::Key_Return);
  delete_closed_dialogs();
}

}  // namespace

void wait_until(const std::string& description, const std::function<bool()>& condition) {
  if (!QTest::qWaitFor(condition, kTimeoutMilliseconds))
    throw std::runtime_error("timed out waiting for " + description);
}

WindowDriver::WindowDriver() {
  window.resize(1366, 768);
  window.show();
}

std::string WindowDriver::get_label_text(const char* label) const {
  return find_child<QLabel>(label).text().toStdString();
}

bool WindowDriver::is_action_enabled(const char* action) const {
  return find_child<QAction>(action).isEnabled();
}

QDialog& WindowDriver::wait_for_dialog() const {
  wait_until("a dialog", [] { return QApplication::activeModalWidget() != nullptr; });
  return dynamic_cast<QDialog&>(*QApplication::activeModalWidget());
}

void WindowDriver::click(const char* name) const {
  auto* action = window.findChild<QAction*>(name);
  QWidget* button = action ? find_child<QToolBar>("toolbar").widgetForAction(action) : &find_child(name);
  if (!button->isEnabled()) throw std::runtime_error(std::string(name) + " is disabled");
  QTest::mouseClick(button, Qt::LeftButton);
}

void WindowDriver::toggle_checkbox(const char* name) const {
  QTest::keyClick(&find_child(name), Qt::Key_Space);
}

void WindowDriver::click_dialog_button(const QString& label) const {
  for (auto* button : wait_for_dialog().findChildren<QAbstractButton*>()) {
    if (button->text().remove('&') != label) continue;
    QTest::mouseClick(button, Qt::LeftButton);
    delete_closed_dialogs();
    return;
  }
  throw std::logic_error("the dialog has no button " + label.toStdString());
}

void WindowDriver::press_keys(const QKeySequence& keys) {
  window.activateWindow();
  wait_until("the window to be active", [this] { return window.isActiveWindow(); });
  QTest::keySequence(&window, keys);
}

void WindowDriver::set_text(const char* field, const QString& text) const {
  QWidget* widget = &find_child(field);
  if (widget->focusProxy()) widget = widget->focusProxy();
  QTest::keyClick(widget, Qt::Key_A, Qt::ControlModifier);
  QTest::keyClick(widget, Qt::Key_Delete);
  // QTest::keyClicks supports only ASCII.
  for (const QChar character : text) {
    QTest::sendKeyEvent(QTest::Click, widget, character == '\n' ? Qt::Key_Return : Qt::Key_unknown, character,
                        Qt::NoModifier);
  }
}

void WindowDriver::select_item(const char* combo_name, const QString& item) const {
  auto& combo_box = find_child<QComboBox>(combo_name);
  const int item_index = combo_box.findText(item, Qt::MatchStartsWith);
  if (item_index < 0 || !combo_box.isEnabled())
    throw std::runtime_error("missing or disabled item " + item.toStdString());
  while (combo_box.currentIndex() != item_index)
    QTest::keyClick(&combo_box, combo_box.currentIndex() < item_index ? Qt::Key_Down : Qt::Key_Up);
}

void WindowDriver::select_file(const QString& path) const {
  auto* name = wait_for_dialog().findChild<QLineEdit*>("fileNameEdit");
  name->setText(path);
  press_return(name);
}

void WindowDriver::open_model(const QString& name) {
  click("open_model");
  set_text("model", name);
  press_return(find_child("model").focusProxy());
  wait_until_idle();
}

void WindowDriver::wait_until_idle() {
  wait_until("the job to end", [this] { return !workspace.get_job_runner().is_busy(); });
}

}  // namespace espalier::test
