#pragma once

#include <QGridLayout>
#include <QKeySequence>
#include <QSlider>
#include <QWidget>
#include <functional>
#include <optional>

#include "views/common/selection.h"

class QBoxLayout;
class QComboBox;
class QLabel;
class QToolButton;

namespace espalier::views {

/// The tooltip is `help` followed by `shortcut`.
QToolButton* add_tool_button(QBoxLayout& layout, const char* name, const QString& text, const QString& help,
                             const QKeySequence& shortcut, const std::function<void()>& on_click);

/// Adds the zoom out, zoom in and whole layer buttons. `on_zoom` receives a factor; > 1 zooms in.
void add_zoom_buttons(QBoxLayout& layout, Selection& selection, const std::function<void(double)>& on_zoom);

/// A combo box of the selected run's layers, with Previous and Next buttons.
class LayerSelector : public QWidget {
 public:
  explicit LayerSelector(Selection& selection);

 private:
  void populate_layers();
  void show_selected_layer();

  Selection& selection_;
  QComboBox* layers_;
  QToolButton* previous_ = nullptr;
  QToolButton* next_ = nullptr;
};

/// A grid of caption and value labels, two metrics per row.
class MetricGrid : public QGridLayout {
 public:
  /// Text of an unknown value.
  static constexpr const char* kPlaceholder = "–";

  MetricGrid();

  /// Returns the value label, whose object name is `name`.
  QLabel* add_metric(const QString& name, const QString& caption, const QString& help);
};

/// A slider below a header row with its title and value text.
class LabeledSlider : public QSlider {
 public:
  /// Adds the header row and the slider to `layout`. `extra_widget`, if not null, is appended to the header row.
  LabeledSlider(QBoxLayout& layout, const char* name, const QString& title, QWidget* extra_widget = nullptr);

  void show_text(const QString& text);

 private:
  QLabel* value_label_;
};

/// Ranges from `min_bits` to 8 bits, plus a last position for unquantized.
class BitsSlider : public LabeledSlider {
 public:
  BitsSlider(QBoxLayout& layout, const char* name, const QString& title, int min_bits);

  std::optional<int> get_bits() const;
  /// Does not emit `valueChanged`.
  void set_bits(std::optional<int> bits);

 private:
  void update_value_label();
};

}  // namespace espalier::views
