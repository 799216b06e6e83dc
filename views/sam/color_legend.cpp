#include "views/sam/color_legend.h"

#include <QPainter>
#include <utility>

namespace espalier::views {
namespace {

constexpr int kSwatchSize = 10;
constexpr int kTextOffset = 15;
constexpr int kGap = 14;

}  // namespace

ColorLegend::ColorLegend(std::function<std::vector<Entry>()> get_entries) : get_entries_(std::move(get_entries)) {
  setSizePolicy(QSizePolicy::Preferred, QSizePolicy::Fixed);
}

int ColorLegend::get_entry_width(const Entry& entry) const {
  return kTextOffset + fontMetrics().horizontalAdvance(entry.label) + kGap;
}

QSize ColorLegend::sizeHint() const {
  int total_width = 0;
  for (const Entry& entry : get_entries_()) total_width += get_entry_width(entry);
  return {total_width, fontMetrics().height()};
}

void ColorLegend::paintEvent(QPaintEvent* /*event*/) {
  QPainter painter(this);
  int left = 0;
  for (const Entry& entry : get_entries_()) {
    painter.fillRect(left, (height() - kSwatchSize) / 2, kSwatchSize, kSwatchSize, entry.color);
    painter.drawText(rect().adjusted(left + kTextOffset, 0, 0, 0), Qt::AlignVCenter, entry.label);
    left += get_entry_width(entry);
  }
}

}  // namespace espalier::views
