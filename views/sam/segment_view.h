#pragma once

#include <QImage>
#include <QWidget>
#include <optional>

#include "core/common/job.h"
#include "core/datasets/image.h"
#include "views/sam/mask_renderer.h"

class QComboBox;
class QLabel;
class QLayout;
class QProgressBar;
class QPushButton;

namespace espalier::views {

/// Shows an image with a mask overlay. Clicks and drags create point and box prompts.
class ImageCanvas : public QWidget {
  Q_OBJECT

 public:
  ImageCanvas();

  /// Clears the prompt and masks. Prompts are in `image_size` pixels; `display_image` may be downscaled.
  void show_image(const QImage& display_image, const QSize& image_size);
  /// Replaces the image with `message`.
  void show_message(const QString& message);
  void show_masks(const QImage& overlay);
  void set_prompt(const Prompt& prompt);

  const Prompt& get_prompt() const { return prompt_; }
  /// Returns the image's rectangle in widget coordinates.
  QRectF get_image_rect() const;

 signals:
  void prompt_changed();

 protected:
  void paintEvent(QPaintEvent* event) override;
  void mousePressEvent(QMouseEvent* event) override;
  void mouseMoveEvent(QMouseEvent* event) override;
  void mouseReleaseEvent(QMouseEvent* event) override;
  void keyPressEvent(QKeyEvent* event) override;

 private:
  /// Clamps `point` to the image bounds.
  QPointF to_image_coordinates(const QPointF& point) const;
  QPointF to_widget_coordinates(const QPointF& point) const;
  void paint_prompt(QPainter& painter) const;

  QImage display_image_;
  QSize image_size_;
  QImage overlay_;
  QString message_;
  Prompt prompt_;
  std::optional<QPointF> press_position_;
  bool is_dragging_ = false;
};

inline bool is_empty(const Prompt& prompt) {
  return !prompt.box && prompt.clicks.empty();
}

class ElidedLabel;
class ImageCanvas;

/// An `ImageCanvas` with a button row above it and the IoU, legend and status below.
class SegmentView : public QWidget {
  Q_OBJECT

 public:
  SegmentView();

  ImageCanvas& canvas() const { return *canvas_; }
  MaskDisplayMode get_display_mode() const;

  void show_name(const QString& name);
  /// `samples` is the output of `sample_masks`. `iou` is unset if there is only the reference mask.
  void show_masks(const QImage& samples, std::optional<double> iou);
  /// nullopt hides the progress bar.
  void show_progress(const std::optional<Progress>& progress);
  /// An empty `warning` hides the label.
  void show_warning(const QString& warning);

 signals:
  void open_requested();
  void save_requested();

 private:
  QLayout* make_buttons();
  void update_overlay();

  QImage samples_;
  ImageCanvas* canvas_;
  ElidedLabel* name_;
  QComboBox* display_mode_;
  QPushButton* save_;
  QLabel* iou_label_;
  QWidget* legend_;
  ElidedLabel* hint_;
  QProgressBar* progress_;
  QLabel* warning_;
};

}  // namespace espalier::views
