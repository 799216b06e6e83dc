#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/datasets/image.h"

namespace espalier {

struct Mask {
  int width = 0;
  int height = 0;
  std::vector<std::uint8_t> pixels;  ///< [height, width], 1 or 0.

  bool operator==(const Mask&) const = default;
};

std::int64_t compute_area(const Mask& mask);
/// Intersection over union, and 1 for two empty masks.
double compute_iou(const Mask& first, const Mask& second);

/// nullopt for an empty mask.
std::optional<Box> compute_bounding_box(const Mask& mask);
/// The pixel farthest from the mask boundary, which simulates a user's click. nullopt for an empty mask.
std::optional<Click> find_innermost_point(const Mask& mask);

/// COCO's compressed run-length encoding (RLE).
std::string encode_rle(const Mask& mask);
/// Throws InputError unless `rle` is well formed and covers `width` * `height` pixels.
Mask decode_rle(std::string_view rle, int width, int height);

// COCO RLE indexes pixels in column-major order and starts with a background run.

/// The column-major pixel indices at which the mask value toggles.
using Transitions = std::vector<std::int64_t>;

/// Ascending, with an even count: if the last pixel is set, the final transition is at the pixel count.
Transitions compute_transitions(const Mask& mask);
/// `transitions` may be unsorted; two at the same index cancel.
Mask make_mask_from_transitions(const Transitions& transitions, int width, int height);

/// The number of pixels set in both masks. `first` and `second` must come from `compute_transitions`.
std::int64_t compute_intersection_area(const Transitions& first, const Transitions& second);

std::string compress_run_lengths(std::span<const std::int64_t> lengths);
/// Throws InputError unless the lengths are well formed and add up to `pixel_count`.
Transitions parse_rle(std::string_view rle, std::int64_t pixel_count);

}  // namespace espalier
