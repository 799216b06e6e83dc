#include "views/common/colors.h"

#include <QPalette>
#include <algorithm>
#include <array>
#include <cmath>

namespace espalier::views {
namespace {

// The palette of Masataka Okabe and Kei Ito. Its yellow is visible only on dark backgrounds, its black only on light.
constexpr std::array<QRgb, 7> kLightThemeColors{0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x000000};
constexpr std::array<QRgb, 7> kDarkThemeColors{0x56b4e9, 0xe69f00, 0x009e73, 0xcc79a7, 0xd55e00, 0x0072b2, 0xf0e442};

// Samples of viridis, by Nathaniel Smith and Stéfan van der Walt (CC0).
constexpr std::array<QRgb, 10> kViridis{0x440154, 0x482878, 0x3e4989, 0x31688e, 0x26828e,
                                        0x1f9e89, 0x35b779, 0x6ece58, 0xb5de2b, 0xfde725};
constexpr std::array<QRgb, 3> kBlues{0x10213a, 0x5f8cbe, 0xeef4fb};
constexpr std::array<QRgb, 4> kWhiteToRed{0xf8f8f8, 0xf5b894, 0xcf4f3c, 0x5e0418};
constexpr std::array<QRgb, 4> kWhiteToBlue{0xf8f8f8, 0xa3cde4, 0x3781bb, 0x082c5c};
constexpr double kMinRangeRatio = 10;

}  // namespace

QColor get_palette_series_color(int index, const QPalette& palette) {
  const bool is_dark = palette.base().color().lightness() < palette.text().color().lightness();
  return (is_dark ? kDarkThemeColors : kLightThemeColors)[index % kLightThemeColors.size()];
}

QColor make_translucent(QColor color, float alpha) {
  color.setAlphaF(alpha);
  return color;
}

ColorScale::ColorScale(Palette palette, double low, double high, bool is_logarithmic)
    : palette_(palette), low_(low), high_(high), is_logarithmic_(is_logarithmic) {}

ColorScale ColorScale::make_error_scale(double low, double high) {
  const double upper_bound = std::isnormal(high) && high > 0 ? high : 1;
  const double max_lower_bound = upper_bound / kMinRangeRatio;
  return {Palette::viridis, low > 0 ? std::min(low, max_lower_bound) : max_lower_bound, upper_bound, true};
}

ColorScale ColorScale::make_fraction_scale() {
  return {Palette::blues, 0, 1, false};
}

std::span<const QRgb> ColorScale::get_stops(bool is_negative) const {
  if (palette_ == Palette::viridis) return kViridis;
  if (palette_ == Palette::blues) return kBlues;
  return is_negative ? kWhiteToBlue : kWhiteToRed;
}

QColor ColorScale::get_color(double value) const {
  const double magnitude = is_diverging() ? std::abs(value) : value;
  if (!(magnitude > low_)) return get_stops().front();
  return interpolate_color(
      is_logarithmic_ ? std::log(magnitude / low_) / std::log(high_ / low_) : (magnitude - low_) / (high_ - low_),
      value < 0);
}

QColor ColorScale::interpolate_color(double position, bool is_negative) const {
  const std::span<const QRgb> colors = get_stops(is_negative);
  if (!(position < 1)) return colors.back();
  const double stop_position = position * static_cast<double>(colors.size() - 1);
  const auto stop_index = static_cast<std::size_t>(stop_position);
  const auto lerp_channel = [&](int (*channel)(QRgb)) {
    return qRound(std::lerp(channel(colors[stop_index]), channel(colors[stop_index + 1]),
                            stop_position - std::floor(stop_position)));
  };
  return {lerp_channel(qRed), lerp_channel(qGreen), lerp_channel(qBlue)};
}

}  // namespace espalier::views
