#include "core/datasets/mask.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>
#include <stdexcept>

#include "core/common/errors.h"

namespace espalier {
namespace {

std::span<const std::uint8_t> get_row(const Mask& mask, int y) {
  return std::span(mask.pixels).subspan(static_cast<std::size_t>(y) * mask.width, mask.width);
}

/// The vertical distance from each pixel of `box` to the background. Pixels outside `box` count as background.
std::vector<std::vector<int>> compute_vertical_distances(const Mask& mask, const Box& box) {
  const auto left = static_cast<int>(box.left);
  const auto top = static_cast<int>(box.top);
  const int width = static_cast<int>(box.right) - left;
  const int height = static_cast<int>(box.bottom) - top;
  std::vector distances(height, std::vector<int>(width));
  for (int y = 0; y < height; ++y) {
    const auto row = get_row(mask, top + y).subspan(left);
    for (int x = 0; x < width; ++x) distances[y][x] = row[x] * (1 + (y > 0 ? distances[y - 1][x] : 0));
  }
  for (int y = height - 1; y >= 0; --y) {
    for (int x = 0; x < width; ++x)
      distances[y][x] = std::min(distances[y][x], 1 + (y + 1 < height ? distances[y + 1][x] : 0));
  }
  return distances;
}

/// One row of the squared Euclidean distance transform, computed as the lower envelope of one parabola per column
/// (Felzenszwalb and Huttenlocher 2012).
std::vector<double> compute_squared_distances(std::span<const int> vertical_distances) {
  struct Parabola {
    double column;
    double height;
    double interval_start;
  };
  const auto width = static_cast<int>(vertical_distances.size());
  std::vector<Parabola> envelope{{.column = -1, .height = 0, .interval_start = -HUGE_VAL}};
  for (int x = 0; x <= width; ++x) {
    const double distance = x < width ? vertical_distances[x] : 0;
    Parabola next{.column = static_cast<double>(x), .height = distance * distance};
    for (;; envelope.pop_back()) {
      const Parabola& last = envelope.back();
      next.interval_start = ((next.height - last.height) / (next.column - last.column) + next.column + last.column) / 2;
      if (next.interval_start > last.interval_start) break;
    }
    envelope.push_back(next);
  }
  std::vector<double> squared_distances(width);
  for (int x = width - 1; x >= 0; --x) {
    while (envelope.back().interval_start > x) envelope.pop_back();
    squared_distances[x] = envelope.back().height + (x - envelope.back().column) * (x - envelope.back().column);
  }
  return squared_distances;
}

// A number is a varint of characters offset by '0', least significant first, each with 5 data bits and a continuation
// bit. From index 3 on, the number is the delta lengths[i] - lengths[i - 2].
constexpr int kDigitBits = 5;
constexpr int kDigitMask = (1 << kDigitBits) - 1;
constexpr int kSignBit = 1 << (kDigitBits - 1);
constexpr int kContinuationBit = 1 << kDigitBits;
constexpr int kMaxNumberBits = 40;

std::int64_t get_delta_base(std::span<const std::int64_t> lengths, std::size_t index) {
  return index > 2 ? lengths[index - 2] : 0;
}

void append_varint(std::int64_t number, std::string& text) {
  for (; number < -kSignBit || number >= kSignBit; number >>= kDigitBits) {
    text += static_cast<char>('0' + kContinuationBit + (number & kDigitMask));
  }
  text += static_cast<char>('0' + (number & kDigitMask));
}

std::int64_t consume_varint(std::string_view& text) {
  std::int64_t number = 0;
  for (int shift = 0; shift < kMaxNumberBits && !text.empty(); shift += kDigitBits) {
    const int digit = text.front() - '0';
    text.remove_prefix(1);
    if (digit < 0 || digit >= 2 * kContinuationBit) break;
    number |= std::int64_t{digit & kDigitMask} << shift;
    if (digit < kContinuationBit) return digit < kSignBit ? number : number - (std::int64_t{kContinuationBit} << shift);
  }
  throw InputError("the run lengths are malformed");
}

}  // namespace

std::int64_t compute_area(const Mask& mask) {
  return std::ranges::count(mask.pixels, 1);
}

double compute_iou(const Mask& first, const Mask& second) {
  if (first.width != second.width || first.height != second.height) {
    throw std::invalid_argument("compute_iou: the masks have different sizes");
  }
  std::int64_t intersection = 0;
  std::int64_t union_area = 0;
  for (std::size_t i = 0; i < first.pixels.size(); ++i) {
    intersection += first.pixels[i] & second.pixels[i];
    union_area += first.pixels[i] | second.pixels[i];
  }
  return union_area == 0 ? 1 : static_cast<double>(intersection) / static_cast<double>(union_area);
}

std::optional<Box> compute_bounding_box(const Mask& mask) {
  std::optional<Box> box;
  for (int y = 0; y < mask.height; ++y) {
    const auto row = get_row(mask, y);
    const auto first = std::ranges::find(row, 1);
    if (first == row.end()) continue;
    const auto left = static_cast<float>(first - row.begin());
    const auto right = static_cast<float>(row.rend() - std::find(row.rbegin(), row.rend(), 1));
    if (!box) box = Box{.left = left, .top = static_cast<float>(y), .right = right};
    box->left = std::min(box->left, left);
    box->right = std::max(box->right, right);
    box->bottom = static_cast<float>(y + 1);
  }
  return box;
}

std::optional<Click> find_innermost_point(const Mask& mask) {
  const std::optional<Box> box = compute_bounding_box(mask);
  if (!box) return std::nullopt;
  const std::vector<std::vector<int>> distances = compute_vertical_distances(mask, *box);
  Click innermost;
  double max_squared_distance = 0;
  for (std::size_t y = 0; y < distances.size(); ++y) {
    const std::vector<double> squared_distances = compute_squared_distances(distances[y]);
    const auto best = std::ranges::max_element(squared_distances);
    if (*best <= max_squared_distance) continue;
    max_squared_distance = *best;
    innermost = {.x = box->left + static_cast<float>(best - squared_distances.begin()),
                 .y = box->top + static_cast<float>(y)};
  }
  return innermost;
}

std::string encode_rle(const Mask& mask) {
  Transitions transitions = compute_transitions(mask);
  if (transitions.empty() || transitions.back() < std::ssize(mask.pixels))
    transitions.push_back(std::ssize(mask.pixels));
  std::adjacent_difference(transitions.begin(), transitions.end(), transitions.begin());
  return compress_run_lengths(transitions);
}

Mask decode_rle(std::string_view rle, int width, int height) {
  return make_mask_from_transitions(parse_rle(rle, std::int64_t{width} * height), width, height);
}

Transitions compute_transitions(const Mask& mask) {
  if (mask.pixels.empty()) return {};
  Transitions transitions;
  const std::int64_t width = mask.width;
  const std::int64_t height = mask.height;
  const std::uint8_t* last_row = &mask.pixels[(height - 1) * width];
  for (std::int64_t x = 0; x <= width; ++x) {
    if ((x < width ? mask.pixels[x] : 0) != (x > 0 ? last_row[x - 1] : 0)) transitions.push_back(x * height);
  }
  // Iterate by row: column-major traversal of a large mask misses the cache at every pixel.
  for (std::int64_t y = 1; y < height; ++y) {
    const std::uint8_t* row = &mask.pixels[y * width];
    for (std::int64_t x = 0; x < width; ++x) {
      if (row[x] != row[x - width]) transitions.push_back(x * height + y);
    }
  }
  std::ranges::sort(transitions);
  return transitions;
}

Mask make_mask_from_transitions(const Transitions& transitions, int width, int height) {
  const std::int64_t pixel_count = std::int64_t{width} * height;
  Mask mask{.width = width, .height = height, .pixels = std::vector<std::uint8_t>(pixel_count)};
  std::vector<std::uint8_t> column_flips(width);
  for (const std::int64_t transition : transitions) {
    if (transition >= pixel_count) continue;
    mask.pixels[transition % height * width + transition / height] ^= 1;
    column_flips[transition / height] ^= 1;
  }
  std::exclusive_scan(column_flips.begin(), column_flips.end(), column_flips.begin(), std::uint8_t{0},
                      std::bit_xor<std::uint8_t>());
  const std::uint8_t* previous_row = column_flips.data();
  for (std::int64_t y = 0; y < height; ++y) {
    std::uint8_t* row = mask.pixels.data() + y * width;
    std::transform(row, row + width, previous_row, row, std::bit_xor<std::uint8_t>());
    previous_row = row;
  }
  return mask;
}

std::int64_t compute_intersection_area(const Transitions& first, const Transitions& second) {
  std::int64_t intersection = 0;
  for (std::size_t i = 0, j = 0; i < first.size() && j < second.size();) {
    intersection += std::max<std::int64_t>(0, std::min(first[i + 1], second[j + 1]) - std::max(first[i], second[j]));
    (first[i + 1] < second[j + 1] ? i : j) += 2;
  }
  return intersection;
}

std::string compress_run_lengths(std::span<const std::int64_t> lengths) {
  std::string text;
  for (std::size_t i = 0; i < lengths.size(); ++i) append_varint(lengths[i] - get_delta_base(lengths, i), text);
  return text;
}

Transitions parse_rle(std::string_view rle, std::int64_t pixel_count) {
  std::vector<std::int64_t> lengths;
  std::int64_t total_length = 0;
  while (!rle.empty() && total_length <= pixel_count) {
    lengths.push_back(consume_varint(rle) + get_delta_base(lengths, lengths.size()));
    if (lengths.back() < 0) throw InputError("run length {} is negative", lengths.back());
    total_length += lengths.back();
  }
  if (total_length != pixel_count)
    throw InputError("the run lengths do not add up to the image's {} pixels", pixel_count);
  std::partial_sum(lengths.begin(), lengths.end(), lengths.begin());
  return lengths;
}

}  // namespace espalier
