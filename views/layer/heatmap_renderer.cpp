#include "views/layer/heatmap_renderer.h"

#include <QtMath>
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "core/heatmap/heatmap.h"
#include "views/common/format.h"

namespace espalier::views {
namespace {

using Palette = ColorScale::Palette;

constexpr QRgb kPrunedColor = 0xff10213a;
constexpr QRgb kKeptColor = 0xffeef4fb;
constexpr std::array<HeatmapCategory, 2> kMaskCategories{{{0, "pruned", kPrunedColor}, {1, "kept", kKeptColor}}};
constexpr std::array<HeatmapCategory, 4> kDifferenceCategories{
    {{heatmaps::MaskDifference::kInBoth, "both", kKeptColor},
     {heatmaps::MaskDifference::kInNeither, "neither", kPrunedColor},
     {heatmaps::MaskDifference::kOnlyInA, "only A", 0xffe69f00},
     {heatmaps::MaskDifference::kOnlyInB, "only B", 0xff2f8fdb}}};

constexpr const char* kSignedCaption = "Magnitude: red is positive, blue negative";

/// Indexed by heatmap kind.
constexpr std::array<HeatmapStyle, heatmaps::kHeatmapKinds.size()> kStyles{{
    {"Mask", "Mask", "The pruning mask. When zoomed out, a cell shows the fraction of its weights that are kept.",
     Palette::blues, "Weights", "Fraction kept per cell", "Fraction kept", false, kMaskCategories},
    {"OBS error", "Error",
     "Each weight's contribution to the layer's output error, after the Optimal Brain Surgeon (OBS) update of the "
     "other weights.",
     Palette::viridis, "Error", "Max error per cell", "Summed error", true},
    {"Saliency", "Saliency",
     "The error from pruning only this weight: w² / [H⁻¹]jj, where H is the Hessian and j is the weight's column.",
     Palette::viridis, "Saliency", "Max saliency per cell", "Summed saliency", true},
    {"Weights before", "Before", "The reference model's weights.", Palette::red_and_blue, kSignedCaption,
     "Max magnitude per cell", "Mean magnitude"},
    {"Weights after", "After", "The compressed weights, as exported.", Palette::red_and_blue, kSignedCaption,
     "Max magnitude per cell", "Mean magnitude"},
    {"Change", "Change", "Compressed weight minus reference weight.", Palette::red_and_blue, kSignedCaption,
     "Max change per cell", "Mean magnitude"},
}};

constexpr HeatmapStyle kDifferenceStyle{.title = "Mask difference",
                                        .weight_caption = "Kept in",
                                        .cell_caption = "Fraction of differing mask entries per cell",
                                        .profile_caption = "Fraction differing",
                                        .categories = kDifferenceCategories};

constexpr int kLookupTableSize = 256;
constexpr int kBackgroundPixels = 512;
/// From this many pixels per weight, a tile is cheap enough to render with a margin around the viewport.
constexpr double kMinPixelsForMargin = 4;
constexpr double kMarginFraction = 0.25;
constexpr double kMinLabelArea = 400;

ColorScale resolve_color_scale(const heatmaps::Heatmap& map, const heatmaps::Tile& tile, const RenderRequest& request) {
  const HeatmapStyle& style = *request.content->style;
  if (!style.categories.empty()) return {style.palette, 0, 1, false};
  const auto& [is_logarithmic, requested_low, requested_high] = request.scale;
  const ColorScale auto_scale = ColorScale::make_error_scale(map.get_low_quantile(tile.get_cell_size()), map.get_max());
  const double high = requested_high.value_or(std::max(auto_scale.get_high(), 2 * requested_low.value_or(0)));
  const double auto_low = is_logarithmic ? ColorScale::make_error_scale(auto_scale.get_low(), high).get_low() : 0;
  return {style.palette, requested_low.value_or(auto_low), high, is_logarithmic};
}

/// Equivalent to `ColorScale::get_color` on each value, using a lookup table.
void apply_color_scale(std::span<const float> values, const ColorScale& scale, QRgb* pixels) {
  std::array<std::array<QRgb, kLookupTableSize>, 2> lookup_table{};
  for (const bool is_negative : {false, true}) {
    for (int level = 0; level < kLookupTableSize; ++level) {
      lookup_table[is_negative][level] =
          scale.interpolate_color(level / double{kLookupTableSize - 1}, is_negative).rgb();
    }
  }
  const auto low = static_cast<float>(scale.get_low());
  const auto high = static_cast<float>(scale.get_high());
  const auto colorize = [&](auto transform) {
    const float start = transform(low);
    const float levels_per_unit = (kLookupTableSize - 1) / (transform(high) - start);
    for (const float value : values) {
      const float level = (transform(std::min(high, std::max(low, std::abs(value)))) - start) * levels_per_unit;
      *pixels++ = lookup_table[value < 0][std::clamp(qRound(level), 0, kLookupTableSize - 1)];
    }
  };
  if (scale.is_logarithmic()) {
    colorize([](float magnitude) { return std::log2(magnitude); });
  } else {
    colorize([](float magnitude) { return magnitude; });
  }
}

TileImage render_tile(const heatmaps::Heatmap& map, const heatmaps::Tile& tile, const RenderRequest& request) {
  const heatmaps::Region cells{tile.region.top, tile.region.left, tile.region.top + tile.get_height() * tile.row_step,
                               tile.region.left + tile.get_width() * tile.column_step};
  TileImage tile_image{
      QImage(static_cast<int>(tile.get_width()), static_cast<int>(tile.get_height()), QImage::Format_RGB32),
      to_rectangle(cells), resolve_color_scale(map, tile, request)};
  auto* pixels = reinterpret_cast<QRgb*>(tile_image.image.bits());
  const HeatmapStyle& style = *request.content->style;
  if (style.categories.empty() || tile.get_cell_size() > 1) {
    apply_color_scale(tile.values, tile_image.scale, pixels);
  } else {
    std::ranges::transform(tile.values, pixels, [&](float value) { return style.get_category(value).color; });
  }
  return tile_image;
}

}  // namespace

const HeatmapCategory& HeatmapStyle::get_category(float value) const {
  // Compare bit patterns, because +0 and -0 are different categories.
  return *std::ranges::find(categories, std::bit_cast<std::uint32_t>(value), [](const HeatmapCategory& category) {
    return std::bit_cast<std::uint32_t>(category.value);
  });
}

QString HeatmapStyle::format_value(float value) const {
  return categories.empty() ? format_number(value == 0 ? 0 : value) : get_category(value).name;
}

const HeatmapStyle& get_heatmap_style(heatmaps::HeatmapKind kind) {
  return kStyles[static_cast<std::size_t>(kind)];
}

const HeatmapStyle& get_mask_difference_style() {
  return kDifferenceStyle;
}

HeatmapFrame render_heatmap(const RenderRequest& request, const HeatmapFrame& previous) {
  const HeatmapContent& content = *request.content;
  HeatmapFrame frame{request, content.map};
  if (previous.map && previous.map->get_source() == content.source) frame.map = previous.map;
  if (!frame.map) frame.map = std::make_shared<const heatmaps::Heatmap>(content.source);
  const heatmaps::Heatmap& map = *frame.map;

  const QRectF& region = request.region;
  const QSizeF pixels_per_weight(request.pixel_size.width() / region.width(),
                                 request.pixel_size.height() / region.height());
  const double margin =
      std::min(pixels_per_weight.width(), pixels_per_weight.height()) >= kMinPixelsForMargin ? kMarginFraction : 0;
  const QSizeF padding = region.size() * margin;
  const heatmaps::Tile tile =
      map.make_tile(to_region(region.adjusted(-padding.width(), -padding.height(), padding.width(), padding.height())),
                    request.pixel_size.height(), request.pixel_size.width());
  frame.tile = render_tile(map, tile, request);
  if (tile.get_cell_size() == 1 && pixels_per_weight.width() * pixels_per_weight.height() >= kMinLabelArea) {
    for (const float value : tile.values) frame.tile.value_labels.append(content.style->format_value(value));
  }

  if (tile.region == map.get_bounds()) {
    frame.background = frame.tile;
  } else if (frame.map == previous.map && request.scale == previous.request.scale) {
    frame.background = previous.background;
  } else {
    frame.background = render_tile(map, map.make_tile(map.get_bounds(), kBackgroundPixels, kBackgroundPixels), request);
  }
  return frame;
}

QRectF to_rectangle(const heatmaps::Region& region) {
  return {static_cast<double>(region.left), static_cast<double>(region.top),
          static_cast<double>(region.get_column_count()), static_cast<double>(region.get_row_count())};
}

heatmaps::Region to_region(const QRectF& rectangle) {
  return {qFloor(rectangle.top()), qFloor(rectangle.left()), qCeil(rectangle.bottom()), qCeil(rectangle.right())};
}

}  // namespace espalier::views
