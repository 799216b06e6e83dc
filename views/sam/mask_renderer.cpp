#include "views/sam/mask_renderer.h"

#include <QPainter>
#include <algorithm>
#include <cstdint>
#include <vector>

namespace espalier::views {
namespace {

constexpr int kReferenceBit = 1;
constexpr int kQuantizedBit = 2;
constexpr int kBothBits = kReferenceBit | kQuantizedBit;
constexpr int kEdgeShift = 2;
constexpr int kSampleValueCount = 16;
// The outline is one pixel wider per this many image pixels, so that it remains visible after downscaling.
constexpr int kImageSizePerOutlinePixel = 1400;

void add_edge_bits(QImage& samples) {
  const int radius = 1 + std::max(samples.width(), samples.height()) / kImageSizePerOutlinePixel;
  for (int y = 0; y < samples.height(); ++y) {
    uchar* row = samples.scanLine(y);
    const uchar* above = samples.constScanLine(std::max(y - radius, 0));
    const uchar* below = samples.constScanLine(std::min(y + radius, samples.height() - 1));
    const int last_column = samples.width() - 1;
    for (int x = 0; x <= last_column; ++x) {
      if (row[x] == 0) continue;
      const int neighbor_bits =
          above[x] & below[x] & row[std::max(x - radius, 0)] & row[std::min(x + radius, last_column)];
      row[x] |= (row[x] & ~neighbor_bits & kBothBits) << kEdgeShift;
    }
  }
}

QRgb get_sample_color(int sample, MaskDisplayMode mode) {
  const int shown_bits =
      mode == MaskDisplayMode::both ? kBothBits : (mode == MaskDisplayMode::reference ? kReferenceBit : kQuantizedBit);
  const int set_bits = sample & shown_bits;
  if (set_bits == 0) return 0;
  const bool is_mismatch = set_bits != shown_bits;
  const QRgb color =
      !is_mismatch ? kIntersectionColor : (set_bits == kReferenceBit ? kReferenceOnlyColor : kQuantizedOnlyColor);
  const bool is_edge = ((sample >> kEdgeShift) & shown_bits) == set_bits;
  const int alpha = is_edge ? 255 : (is_mismatch ? 185 : 105);
  return qRgba(qRed(color), qGreen(color), qBlue(color), alpha);
}

/// Returns a padded crop around `box`, with the aspect ratio of `aspect` where `image_size` allows.
QRect compute_crop_rect(const Box& box, const QSize& image_size, const QSize& aspect) {
  constexpr double kPaddingFactor = 1.3;
  constexpr double kMinSide = 48;
  const QRectF object(QPointF(box.left, box.top), QPointF(box.right, box.bottom));
  const QSizeF padded_size = (object.size() * kPaddingFactor).expandedTo({kMinSide, kMinSide});
  const QSize size = QSizeF(aspect).scaled(padded_size, Qt::KeepAspectRatioByExpanding).toSize().boundedTo(image_size);
  return {QPoint(std::clamp(qRound(object.center().x()) - size.width() / 2, 0, image_size.width() - size.width()),
                 std::clamp(qRound(object.center().y()) - size.height() / 2, 0, image_size.height() - size.height())),
          size};
}

}  // namespace

QImage crop_to_qimage(const Image& image, const QRect& crop, const QSize& max_size) {
  const qsizetype row_bytes = qsizetype{3} * image.width;
  const QImage pixel_view(&image.pixels[crop.top() * row_bytes + qsizetype{3} * crop.left()], crop.width(),
                          crop.height(), row_bytes, QImage::Format_RGB888);
  const QSize size = crop.size().scaled(max_size.boundedTo(crop.size()), Qt::KeepAspectRatio).expandedTo({1, 1});
  return pixel_view.convertToFormat(QImage::Format_RGB32).scaled(size, Qt::IgnoreAspectRatio, Qt::SmoothTransformation);
}

QImage sample_masks(const MaskPair& masks, const QRect& crop, const QSize& size) {
  const auto to_source_index = [](std::int64_t index, int count, int start, int length) {
    return start + (2 * index + 1) * length / (std::int64_t{2} * count);
  };
  std::vector<std::int64_t> columns(size.width());
  for (int x = 0; x < size.width(); ++x) columns[x] = to_source_index(x, size.width(), crop.left(), crop.width());

  QImage samples(size, QImage::Format_Indexed8);
  const Mask& quantized = masks.quantized ? *masks.quantized : masks.reference;
  for (int y = 0; y < size.height(); ++y) {
    const std::int64_t start = to_source_index(y, size.height(), crop.top(), crop.height()) * quantized.width;
    const std::uint8_t* reference_row = &masks.reference.pixels[start];
    const std::uint8_t* quantized_row = &quantized.pixels[start];
    std::ranges::transform(columns, samples.scanLine(y), [&](std::int64_t column) {
      return static_cast<uchar>(reference_row[column] * kReferenceBit + quantized_row[column] * kQuantizedBit);
    });
  }
  add_edge_bits(samples);
  return samples;
}

QImage colorize_masks(QImage samples, MaskDisplayMode mode) {
  if (samples.isNull()) return {};
  QList<QRgb> colors(kSampleValueCount);
  for (int sample = 0; sample < kSampleValueCount; ++sample) colors[sample] = get_sample_color(sample, mode);
  samples.setColorTable(colors);
  return samples.convertToFormat(QImage::Format_ARGB32_Premultiplied);
}

QImage make_thumbnail(const Image* image, const MaskPair& masks, const Box& box, const QSize& size) {
  const QRect crop = compute_crop_rect(box, {masks.reference.width, masks.reference.height}, size);
  QRect target_rect(QPoint(), crop.size().scaled(size, Qt::KeepAspectRatio).expandedTo({1, 1}));
  target_rect.moveCenter(QRect(QPoint(), size).center());

  QImage thumbnail(size, QImage::Format_ARGB32_Premultiplied);
  thumbnail.fill(Qt::transparent);
  QPainter painter(&thumbnail);
  painter.setRenderHint(QPainter::SmoothPixmapTransform);
  painter.fillRect(target_rect, Qt::darkGray);
  if (image) painter.drawImage(target_rect, crop_to_qimage(*image, crop, size));
  painter.drawImage(target_rect, colorize_masks(sample_masks(masks, crop, target_rect.size()), MaskDisplayMode::both));
  painter.end();
  return thumbnail;
}

}  // namespace espalier::views
