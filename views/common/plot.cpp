#include "views/common/plot.h"

#include <cmath>

#include "views/common/figure_export.h"

namespace espalier::views {
namespace {

/// QCPAxisTickerLog labels only whole decades, which gives a range such as 20 to 900 a single tick.
class DecadeTicker : public QCPAxisTickerLog {
 protected:
  QVector<double> createTickVector(double step, const QCPRange& range) override {
    const double decades = std::log10(range.upper / range.lower);
    is_subdivided_ = range.lower > 0 && decades < tickCount() * 0.6;
    if (!is_subdivided_) return QCPAxisTickerLog::createTickVector(step, range);
    if (decades < 1) return QCPAxisTicker::createTickVector(step, range);  // NOLINT(bugprone-parent-virtual-call)
    QVector<double> ticks;
    for (int exponent = qFloor(std::log10(range.lower)); exponent <= qFloor(std::log10(range.upper)); ++exponent) {
      for (const int digit : {1, 2, 5}) ticks.append(digit * std::pow(10.0, exponent));
    }
    return ticks;
  }

  int getSubTickCount(double step) override { return is_subdivided_ ? 0 : QCPAxisTickerLog::getSubTickCount(step); }

 private:
  bool is_subdivided_ = false;
};

}  // namespace

Plot::Plot(const QString& title) {
  setLocale(QLocale::c());
  // Propagate right clicks to the main window's save menu; QCustomPlot blocks them by default.
  setAttribute(Qt::WA_NoMousePropagation, false);
  QFont bold_font = font();
  bold_font.setBold(true);
  title_ = new QCPTextElement(this, {}, bold_font);
  title_->setTextFlags(Qt::AlignLeft | Qt::AlignVCenter);
  title_->setMargins({8, 5, 8, 0});

  QCPAxisRect* axes = axisRect();
  plotLayout()->take(axes);
  plotLayout()->setRowSpacing(0);
  plotLayout()->addElement(0, 0, header_);
  plotLayout()->setRowStretchFactor(0, 0.001);
  header_->addElement(0, 0, title_);
  plotLayout()->addElement(1, 0, body_);
  body_->addElement(0, 0, axes);
  axes->setMinimumMargins({8, 8, 14, 8});
  set_title(title);
}

void Plot::set_title(const QString& title) {
  title_->setText(title);
  enable_figure_export(*this, title);
}

void Plot::move_legend_to_header() {
  header_->addElement(0, 1, legend);
  header_->setColumnStretchFactor(1, 0.001);
  legend->setFillOrder(QCPLayoutGrid::foColumnsFirst);
  legend->setMargins({0, 3, 10, 0});
  legend->setIconSize(22, 12);
  legend->setVisible(true);
}

void Plot::style_axis(QCPAxis& axis) const {
  const QPen axis_pen(get_muted_color(), 0);
  axis.setBasePen(axis_pen);
  axis.setTickPen(axis_pen);
  axis.setSubTickPen(axis_pen);
  axis.setTickLength(0, 4);
  axis.setSubTickLength(0, 2);
  axis.setTickLabelPadding(2);
  axis.setLabelPadding(3);
  axis.setTickLabelColor(get_text_color());
  axis.setLabelColor(get_text_color());
  axis.grid()->setPen(QPen(make_translucent(get_text_color(), 0.11F), 0));
  axis.grid()->setZeroLinePen(QPen(make_translucent(get_text_color(), 0.24F), 0));
}

void Plot::apply_palette() {
  setBackground(palette().base());
  title_->setTextColor(get_text_color());
  // `legend` is null if a subclass removed the default axis rectangle, which owns it.
  if (legend != nullptr) {
    legend->setTextColor(get_text_color());
    legend->setBrush(make_translucent(palette().base().color(), 0.84F));
    legend->setBorderPen(Qt::NoPen);
  }
  for (QCPLayoutElement* element : body_->elements(true)) {
    if (const auto* axes = qobject_cast<QCPAxisRect*>(element)) {
      for (QCPAxis* axis : axes->axes()) style_axis(*axis);
    }
  }
}

bool Plot::event(QEvent* event) {
  if (event->type() == QEvent::Polish || event->type() == QEvent::PaletteChange) {
    apply_palette();
    replot(rpQueuedReplot);
  }
  // The widget moved to a screen with a different device pixel ratio.
  if (event->type() == QEvent::Paint && !qFuzzyCompare(bufferDevicePixelRatio(), devicePixelRatioF())) {
    setBufferDevicePixelRatio(devicePixelRatioF());
    replot(rpQueuedRefresh);
  }
  return QCustomPlot::event(event);
}

void set_logarithmic(QCPAxis& axis, bool is_logarithmic) {
  axis.setScaleType(is_logarithmic ? QCPAxis::stLogarithmic : QCPAxis::stLinear);
  axis.setTicker(QSharedPointer<QCPAxisTicker>(is_logarithmic ? new DecadeTicker : new QCPAxisTicker));
}

}  // namespace espalier::views
