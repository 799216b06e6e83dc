#pragma once

#include <QColor>
#include <span>

class QPalette;

namespace espalier::views {

/// Returns the color of plot series `index`. The colors are colorblind-safe and repeat with period 7.
QColor get_palette_series_color(int index, const QPalette& palette);

QColor make_translucent(QColor color, float alpha = 0.3F);

/// Maps values to colors with monotonic lightness, so the order is readable with color blindness and in grayscale.
class ColorScale {
 public:
  /// `red_and_blue` is diverging: white to red for positive values, white to blue for negative values.
  enum class Palette { viridis, blues, red_and_blue };

  /// `low` and `high` are magnitudes. Requires `low < high`, and `low > 0` if `is_logarithmic`.
  ColorScale(Palette palette, double low, double high, bool is_logarithmic);
  /// Viridis, logarithmic. Lowers `low` if needed so that the range spans at least one decade and can be labeled.
  static ColorScale make_error_scale(double low, double high);
  /// Dark to light, linear from 0 to 1.
  static ColorScale make_fraction_scale();

  double get_low() const { return low_; }
  double get_high() const { return high_; }
  bool is_logarithmic() const { return is_logarithmic_; }
  bool is_diverging() const { return palette_ == Palette::red_and_blue; }
  /// Gradient stops, evenly spaced from `low` to `high`.
  std::span<const QRgb> get_stops(bool is_negative = false) const;

  QColor get_color(double value) const;
  /// `position` is normalized: 0 at `low`, 1 at `high`.
  QColor interpolate_color(double position, bool is_negative) const;

 private:
  Palette palette_;
  double low_;
  double high_;
  bool is_logarithmic_;
};

}  // namespace espalier::views
