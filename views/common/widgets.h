#pragma once

#include <QLabel>
#include <QObject>
#include <functional>

class QWidget;

/// Plain-text labels. Their text often contains user paths, ids and errors, and must not be parsed as rich text.
namespace espalier::views {

QLabel* make_plain_label(const QString& text = {});
QLabel* make_muted_label(const QString& text = {});
QLabel* make_heading_label(const QString& text = {}, double scale = 1);
QLabel* make_warning_label();
QFont make_heading_font(double scale = 1);

/// Draws `text` centered in an empty `viewport`. Call from a paint event.
void paint_placeholder(QWidget& viewport, const QString& text);

/// Escapes `text` for `setToolTip`, which has no plain-text mode, and enables word wrap.
QString escape_tooltip(const QString& text);
/// Escapes "&", which marks a mnemonic in button and menu text.
QString escape_mnemonics(QString text);

/// A single-line label that elides the middle of its text. The tooltip holds the full text.
class ElidedLabel : public QLabel {
 public:
  ElidedLabel();

  void show_text(const QString& text);
  QSize minimumSizeHint() const override;

 protected:
  void paintEvent(QPaintEvent* event) override;
};

/// Defers a widget's refresh until it is visible, and coalesces consecutive requests.
class LazyRefresh : public QObject {
 public:
  LazyRefresh(QWidget& widget, std::function<void()> refresh);

  void request_refresh();

 protected:
  bool eventFilter(QObject* watched, QEvent* event) override;

 private:
  void refresh_if_stale();

  QWidget& widget_;
  std::function<void()> refresh_;
  bool is_stale_ = true;
};

}  // namespace espalier::views
