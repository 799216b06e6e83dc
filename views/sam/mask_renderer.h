#pragma once

#include <QImage>
#include <optional>

#include "core/datasets/mask.h"

/// Renders images and masks to QImage. Callable from any thread.
namespace espalier::views {

/// The masks predicted by the reference model and by a run for one prompt.
struct MaskPair {
  Mask reference;
  std::optional<Mask> quantized;
};

enum class MaskDisplayMode { both, reference, quantized };

// Drawn over images, so independent of the palette.
inline constexpr QRgb kIntersectionColor = 0x1e90ff;
inline constexpr QRgb kReferenceOnlyColor = 0xffd600;
inline constexpr QRgb kQuantizedOnlyColor = 0xff2d78;

/// Returns the `crop` of `image`, downscaled if it exceeds `max_size`.
QImage crop_to_qimage(const Image& image, const QRect& crop, const QSize& max_size);

/// Resamples `crop` to `size`. Each pixel holds one membership bit and one edge bit per mask.
QImage sample_masks(const MaskPair& masks, const QRect& crop, const QSize& size);
/// Converts the output of `sample_masks` to a translucent overlay.
QImage colorize_masks(QImage samples, MaskDisplayMode mode);

/// Draws both masks around `box`, over `image`, or over gray if `image` is null.
QImage make_thumbnail(const Image* image, const MaskPair& masks, const Box& box, const QSize& size);

}  // namespace espalier::views
