#pragma once

#include <QWidget>
#include <functional>
#include <vector>

namespace espalier::views {

/// A single-row legend of color swatches and labels.
class ColorLegend : public QWidget {
 public:
  struct Entry {
    QString label;
    QColor color;
  };

  /// `get_entries` is called on each paint, because the colors may depend on the palette.
  explicit ColorLegend(std::function<std::vector<Entry>()> get_entries);

  QSize sizeHint() const override;

 protected:
  void paintEvent(QPaintEvent* event) override;

 private:
  int get_entry_width(const Entry& entry) const;

  std::function<std::vector<Entry>()> get_entries_;
};

}  // namespace espalier::views
