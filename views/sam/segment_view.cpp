#include "views/sam/segment_view.h"

#include <QApplication>
#include <QBoxLayout>
#include <QComboBox>
#include <QMouseEvent>
#include <QPainter>
#include <QProgressBar>
#include <QPushButton>
#include <algorithm>
#include <utility>

#include "views/common/figure_export.h"
#include "views/common/format.h"
#include "views/common/widgets.h"
#include "views/sam/color_legend.h"

namespace espalier::views {
namespace {

constexpr double kClickRadius = 7;
constexpr double kSignHalfLength = 3.5;
constexpr Qt::KeyboardModifiers kAppendModifiers = Qt::ShiftModifier | Qt::ControlModifier;

constexpr const char* kHint =
    "Click an object or drag a box. Shift+click adds a foreground point, and Ctrl+click a background point.";

std::vector<ColorLegend::Entry> get_legend_entries() {
  return {{"Both", QColor(kIntersectionColor)},
          {"Reference only", QColor(kReferenceOnlyColor)},
          {"Quantized only", QColor(kQuantizedOnlyColor)}};
}

}  // namespace

ImageCanvas::ImageCanvas() {
  setObjectName("photo_canvas");
  setFocusPolicy(Qt::StrongFocus);
  setMinimumSize(240, 180);
  setSizePolicy(QSizePolicy::Expanding, QSizePolicy::Expanding);
  enable_figure_export(*this, "Masks");
}

void ImageCanvas::show_image(const QImage& display_image, const QSize& image_size) {
  display_image_ = display_image;
  image_size_ = image_size;
  overlay_ = {};
  prompt_ = {};
  press_position_.reset();
  setCursor(display_image.isNull() ? Qt::ArrowCursor : Qt::CrossCursor);
  update();
}

void ImageCanvas::show_message(const QString& message) {
  message_ = message;
  show_image({}, {});
}

void ImageCanvas::show_masks(const QImage& overlay) {
  overlay_ = overlay;
  update();
}

void ImageCanvas::set_prompt(const Prompt& prompt) {
  if (prompt == prompt_) return;
  prompt_ = prompt;
  update();
  emit prompt_changed();
}

QRectF ImageCanvas::get_image_rect() const {
  if (display_image_.isNull()) return {};
  QRectF area(QPointF(), QSizeF(image_size_).scaled(size(), Qt::KeepAspectRatio));
  area.moveCenter(QRectF(rect()).center());
  return area;
}

QPointF ImageCanvas::to_image_coordinates(const QPointF& point) const {
  const QRectF area = get_image_rect();
  return {std::clamp((point.x() - area.left()) / area.width(), 0.0, 1.0) * image_size_.width(),
          std::clamp((point.y() - area.top()) / area.height(), 0.0, 1.0) * image_size_.height()};
}

QPointF ImageCanvas::to_widget_coordinates(const QPointF& point) const {
  const QRectF area = get_image_rect();
  return area.topLeft() + point * area.width() / image_size_.width();
}

void ImageCanvas::paintEvent(QPaintEvent* /*event*/) {
  QPainter painter(this);
  painter.fillRect(rect(), palette().base());
  if (display_image_.isNull()) {
    painter.setPen(palette().placeholderText().color());
    painter.drawText(rect().adjusted(24, 24, -24, -24), Qt::AlignCenter | Qt::TextWordWrap, message_);
    return;
  }
  painter.setRenderHint(QPainter::SmoothPixmapTransform);
  painter.drawImage(get_image_rect(), display_image_);
  painter.drawImage(get_image_rect(), overlay_);
  painter.setRenderHint(QPainter::Antialiasing);
  paint_prompt(painter);
}

void ImageCanvas::paint_prompt(QPainter& painter) const {
  if (const std::optional<Box>& box = prompt_.box) {
    // A white line over a black one is visible on any image.
    for (const QPen& pen : {QPen(Qt::black, 3), QPen(Qt::white, 1.5)}) {
      painter.setPen(pen);
      painter.drawRect(
          QRectF(to_widget_coordinates({box->left, box->top}), to_widget_coordinates({box->right, box->bottom})));
    }
  }
  for (const Click& click : prompt_.clicks) {
    const QPointF center = to_widget_coordinates({click.x, click.y});
    painter.setPen(QPen(click.is_foreground ? Qt::black : Qt::white, 1.5));
    painter.setBrush(click.is_foreground ? Qt::white : Qt::black);
    painter.drawEllipse(center, kClickRadius, kClickRadius);
    painter.drawLine(center - QPointF(kSignHalfLength, 0), center + QPointF(kSignHalfLength, 0));
    if (click.is_foreground)
      painter.drawLine(center - QPointF(0, kSignHalfLength), center + QPointF(0, kSignHalfLength));
  }
}

void ImageCanvas::mousePressEvent(QMouseEvent* event) {
  if (event->button() != Qt::LeftButton || display_image_.isNull()) return;
  press_position_ = event->position();
  is_dragging_ = false;
}

void ImageCanvas::mouseMoveEvent(QMouseEvent* event) {
  if (!press_position_) return;
  is_dragging_ |= (event->position() - *press_position_).manhattanLength() >= QApplication::startDragDistance();
  const QRectF box =
      QRectF(to_image_coordinates(*press_position_), to_image_coordinates(event->position())).normalized();
  if (!is_dragging_ || box.isEmpty()) return;
  Prompt prompt = event->modifiers().testAnyFlags(kAppendModifiers) ? prompt_ : Prompt{};
  prompt.box = Box{static_cast<float>(box.left()), static_cast<float>(box.top()), static_cast<float>(box.right()),
                   static_cast<float>(box.bottom())};
  set_prompt(prompt);
}

void ImageCanvas::mouseReleaseEvent(QMouseEvent* event) {
  if (event->button() != Qt::LeftButton) return;
  const std::optional<QPointF> press_position = std::exchange(press_position_, std::nullopt);
  if (!press_position || is_dragging_ || !get_image_rect().contains(*press_position)) return;
  const QPointF point = to_image_coordinates(*press_position);
  Prompt prompt = event->modifiers().testAnyFlags(kAppendModifiers) ? prompt_ : Prompt{};
  prompt.clicks.push_back({.x = static_cast<float>(point.x()),
                           .y = static_cast<float>(point.y()),
                           .is_foreground = !event->modifiers().testFlag(Qt::ControlModifier)});
  set_prompt(prompt);
}

void ImageCanvas::keyPressEvent(QKeyEvent* event) {
  if (event->key() != Qt::Key_Backspace) {
    QWidget::keyPressEvent(event);
    return;
  }
  Prompt prompt = prompt_;
  if (prompt.clicks.empty()) {
    prompt.box.reset();
  } else {
    prompt.clicks.pop_back();
  }
  set_prompt(prompt);
}

SegmentView::SegmentView()
    : canvas_(new ImageCanvas),
      name_(new ElidedLabel),
      display_mode_(new QComboBox),
      save_(new QPushButton("Save mask…")),
      iou_label_(make_heading_label({}, 1.2)),
      legend_(new ColorLegend(get_legend_entries)),
      hint_(new ElidedLabel),
      progress_(new QProgressBar),
      warning_(make_warning_label()) {
  name_->setObjectName("photo_name");
  iou_label_->setObjectName("mask_iou");
  warning_->setObjectName("segment_warning");
  progress_->setObjectName("segment_progress");
  progress_->setFixedSize(160, fontMetrics().height());
  progress_->setTextVisible(false);
  hint_->setForegroundRole(QPalette::PlaceholderText);

  auto* metrics_row = new QHBoxLayout;
  metrics_row->addWidget(iou_label_, 1);
  metrics_row->addWidget(legend_);
  auto* status_row = new QHBoxLayout;
  status_row->addWidget(progress_);
  status_row->addWidget(hint_, 1);
  auto* layout = new QVBoxLayout(this);
  layout->addLayout(make_buttons());
  layout->addWidget(warning_);
  layout->addWidget(canvas_, 1);
  layout->addLayout(metrics_row);
  layout->addLayout(status_row);

  canvas_->show_message("Open an image, or drop one here.");
  show_masks({}, std::nullopt);
  show_progress(std::nullopt);
  show_warning({});
}

QLayout* SegmentView::make_buttons() {
  auto* open = new QPushButton("Open image…");
  open->setObjectName("open_photo");
  auto* clear = new QPushButton("Clear");
  clear->setObjectName("clear_prompt");
  clear->setToolTip("Remove the box and all clicks. Backspace removes the last one.");
  display_mode_->setObjectName("shown_masks");
  display_mode_->setAccessibleName("Masks to show");
  display_mode_->addItems({"Both masks", "Reference mask", "Quantized mask"});
  save_->setObjectName("save_mask");
  save_->setToolTip(escape_tooltip(
      "Save the displayed mask as a black and white PNG. If both are displayed, saves the quantized mask."));
  connect(open, &QPushButton::clicked, this, &SegmentView::open_requested);
  connect(save_, &QPushButton::clicked, this, &SegmentView::save_requested);
  connect(clear, &QPushButton::clicked, this, [this] { canvas_->set_prompt({}); });
  connect(display_mode_, &QComboBox::currentIndexChanged, this, &SegmentView::update_overlay);

  auto* row = new QHBoxLayout;
  row->addWidget(open);
  row->addWidget(name_, 1);
  row->addWidget(display_mode_);
  row->addWidget(clear);
  row->addWidget(save_);
  return row;
}

MaskDisplayMode SegmentView::get_display_mode() const {
  return display_mode_->isEnabled() ? static_cast<MaskDisplayMode>(display_mode_->currentIndex())
                                    : MaskDisplayMode::reference;
}

void SegmentView::show_name(const QString& name) {
  name_->show_text(name);
}

void SegmentView::show_masks(const QImage& samples, std::optional<double> iou) {
  samples_ = samples;
  display_mode_->setEnabled(iou.has_value());
  save_->setEnabled(!samples.isNull());
  iou_label_->setText(iou ? QString("IoU " + format_score(*iou)) : QString(samples.isNull() ? "" : "Reference mask"));
  update_overlay();
}

void SegmentView::update_overlay() {
  legend_->setVisible(get_display_mode() == MaskDisplayMode::both);
  canvas_->show_masks(colorize_masks(samples_, get_display_mode()));
}

void SegmentView::show_progress(const std::optional<Progress>& progress) {
  progress_->setVisible(progress.has_value());
  if (progress) progress_->setValue(qRound(progress->fraction * progress_->maximum()));
  hint_->show_text(progress ? to_qstring(progress->message) : kHint);
}

void SegmentView::show_warning(const QString& warning) {
  warning_->setText(warning);
  warning_->setVisible(!warning.isEmpty());
}

}  // namespace espalier::views
