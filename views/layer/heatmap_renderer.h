#pragma once

#include <QImage>
#include <QRectF>
#include <QString>
#include <QStringList>
#include <optional>
#include <span>

#include "core/heatmap/layer_data.h"
#include "views/common/colors.h"

namespace espalier::views {

/// One discrete value of a categorical heatmap, such as the mask.
struct HeatmapCategory {
  float value = 0;
  const char* name = "";
  QRgb color = 0;
};

/// Labels and colors of one kind of heatmap.
struct HeatmapStyle {
  const char* title = "";
  const char* short_title = "";  ///< Shown next to a single weight's value.
  const char* help = "";
  ColorScale::Palette palette = ColorScale::Palette::viridis;
  const char* weight_caption = "";  ///< Color bar label when a cell is one weight.
  const char* cell_caption = "";    ///< Color bar label when a cell pools several weights.
  const char* profile_caption = "";
  bool profile_is_sum = false;  ///< If false, the row and column profiles are means.
  /// If not empty, single weights are colored by category and pooled cells show a fraction.
  std::span<const HeatmapCategory> categories = {};

  const HeatmapCategory& get_category(float value) const;
  /// Returns the category name, or the formatted number if there are no categories.
  QString format_value(float value) const;
};

const HeatmapStyle& get_heatmap_style(heatmaps::HeatmapKind kind);
const HeatmapStyle& get_mask_difference_style();

/// The data and style of a heatmap.
struct HeatmapContent {
  QString title;
  const HeatmapStyle* style = nullptr;
  heatmaps::SharedSource source;
  std::shared_ptr<const heatmaps::Heatmap> map;  ///< Built from `source`; null if not built yet.
  std::vector<double> input_magnitudes;
  std::int64_t group_line_period = 0;  ///< Columns between group lines; 0 disables the lines.
};

/// User settings for a color scale. An unset limit is derived from the data.
struct ColorScaleOptions {
  bool is_logarithmic = true;
  std::optional<double> low;
  std::optional<double> high;

  bool operator==(const ColorScaleOptions&) const = default;
};

struct RenderRequest {
  std::shared_ptr<const HeatmapContent> content;
  ColorScaleOptions scale;
  QRectF region;     ///< In weight coordinates.
  QSize pixel_size;  ///< In device pixels.

  bool operator==(const RenderRequest&) const = default;
};

/// A rendered tile, one pixel per cell.
struct TileImage {
  QImage image;
  QRectF extent;  ///< In weight coordinates. Partial cells at the layer's edge count as whole cells.
  ColorScale scale = ColorScale::make_fraction_scale();
  QStringList value_labels;  ///< One per cell. Empty unless cells are single weights and large enough for a label.

  QSizeF get_cell_size() const { return {extent.width() / image.width(), extent.height() / image.height()}; }
  bool is_full_resolution() const { return get_cell_size() == QSizeF(1, 1); }
};

struct HeatmapFrame {
  RenderRequest request;
  std::shared_ptr<const heatmaps::Heatmap> map;
  TileImage tile;
  TileImage background;  ///< The whole layer; fills areas exposed by a pan until the next tile is rendered.
};

/// Reuses the parts of `previous` that are still valid. Too slow for the UI thread; safe on any worker thread.
HeatmapFrame render_heatmap(const RenderRequest& request, const HeatmapFrame& previous);

QRectF to_rectangle(const heatmaps::Region& region);
/// Returns the smallest region of weights that covers `rectangle`.
heatmaps::Region to_region(const QRectF& rectangle);

}  // namespace espalier::views
