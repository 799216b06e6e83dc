#include "views/common/widgets.h"

#include <QEvent>
#include <QPainter>
#include <QTextDocument>
#include <QWidget>
#include <utility>

namespace espalier::views {

QLabel* make_plain_label(const QString& text) {
  auto* label = new QLabel;
  label->setTextFormat(Qt::PlainText);
  label->setText(text);
  return label;
}

QLabel* make_muted_label(const QString& text) {
  QLabel* label = make_plain_label(text);
  label->setForegroundRole(QPalette::PlaceholderText);
  return label;
}

QLabel* make_heading_label(const QString& text, double scale) {
  QLabel* label = make_plain_label(text);
  label->setFont(make_heading_font(scale));
  return label;
}

QFont make_heading_font(double scale) {
  QFont font;
  font.setBold(true);
  font.setPointSizeF(font.pointSizeF() * scale);
  return font;
}

void paint_placeholder(QWidget& viewport, const QString& text) {
  QPainter painter(&viewport);
  painter.setPen(viewport.palette().placeholderText().color());
  painter.drawText(viewport.rect().adjusted(8, 0, -8, 0), Qt::AlignCenter | Qt::TextWordWrap, text);
}

QLabel* make_warning_label() {
  QLabel* label = make_plain_label();
  label->setWordWrap(true);
  label->setTextInteractionFlags(Qt::TextSelectableByMouse);
  label->setStyleSheet("QLabel { background: #ffe8b3; color: #4a3200; border-radius: 4px; padding: 5px }");
  return label;
}

QString escape_tooltip(const QString& text) {
  return Qt::convertFromPlainText(text, Qt::WhiteSpaceNormal);
}

QString escape_mnemonics(QString text) {
  return text.replace('&', "&&");
}

ElidedLabel::ElidedLabel() {
  setTextFormat(Qt::PlainText);
}

void ElidedLabel::show_text(const QString& text) {
  setText(text);
  setToolTip(escape_tooltip(text));
}

QSize ElidedLabel::minimumSizeHint() const {
  return {0, fontMetrics().height()};
}

void ElidedLabel::paintEvent(QPaintEvent* /*event*/) {
  const QRect area = contentsRect();
  QPainter(this).drawText(area, static_cast<int>(alignment()),
                          fontMetrics().elidedText(text(), Qt::ElideMiddle, area.width() + 1));
}

LazyRefresh::LazyRefresh(QWidget& widget, std::function<void()> refresh)
    : widget_(widget), refresh_(std::move(refresh)) {
  widget.installEventFilter(this);
}

void LazyRefresh::request_refresh() {
  is_stale_ = true;
  QMetaObject::invokeMethod(this, &LazyRefresh::refresh_if_stale, Qt::QueuedConnection);
}

bool LazyRefresh::eventFilter(QObject* /*watched*/, QEvent* event) {
  if (event->type() == QEvent::Show) refresh_if_stale();
  return false;
}

void LazyRefresh::refresh_if_stale() {
  if (widget_.isVisible() && std::exchange(is_stale_, false)) refresh_();
}

}  // namespace espalier::views
