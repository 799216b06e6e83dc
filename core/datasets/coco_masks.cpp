#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <tuple>
#include <utility>

#include "core/datasets/coco.h"
#include "core/datasets/mask.h"

namespace espalier::coco {
namespace {

// pycocotools rasterizes a polygon's boundary at 5x resolution and toggles the mask wherever the boundary crosses the
// center of a pixel column. Its truncation toward zero is part of the format.
constexpr int kUpsampleFactor = 5;

struct GridPoint {
  int x = 0;
  int y = 0;
};

int round_to_int(double value) {
  return static_cast<int>(std::trunc(value + 0.5));
}

/// Visits each upsampled point from `from` to `to`. The set of points does not depend on the direction.
void rasterize_line(GridPoint from, GridPoint to, const auto& visit) {
  const bool is_steep = std::abs(to.y - from.y) > std::abs(to.x - from.x);
  const auto to_major_axis = [&](GridPoint point) { return is_steep ? GridPoint{point.y, point.x} : point; };
  const bool is_reversed = to_major_axis(from).x > to_major_axis(to).x;
  const GridPoint start = to_major_axis(is_reversed ? to : from);
  const GridPoint end = to_major_axis(is_reversed ? from : to);
  const int length = end.x - start.x;
  const double slope = length > 0 ? static_cast<double>(end.y - start.y) / length : 0;
  for (int step = 0; step <= length; ++step) {
    const int offset = is_reversed ? length - step : step;
    visit(to_major_axis({start.x + offset, round_to_int(start.y + slope * offset)}));
  }
}

Transitions compute_polygon_transitions(std::span<const double> polygon, int width, int height) {
  const auto get_vertex = [&](std::size_t index) {
    return GridPoint{round_to_int(kUpsampleFactor * polygon[index]),
                     round_to_int(kUpsampleFactor * polygon[index + 1])};
  };
  Transitions transitions;
  std::optional<GridPoint> previous;
  const auto visit = [&](GridPoint point) {
    if (previous && previous->x != point.x) {
      const int upsampled_column = point.x < previous->x ? point.x : point.x - 1;
      if (upsampled_column % kUpsampleFactor == kUpsampleFactor / 2 && upsampled_column / kUpsampleFactor < width) {
        const double row = std::ceil((std::min(point.y, previous->y) + 0.5) / kUpsampleFactor - 0.5);
        transitions.push_back(std::int64_t{upsampled_column / kUpsampleFactor} * height +
                              std::clamp(static_cast<int>(row), 0, height));
      }
    }
    previous = point;
  };
  for (std::size_t i = 0; i + 1 < polygon.size(); i += 2)
    rasterize_line(get_vertex(i), get_vertex((i + 2) % polygon.size()), visit);
  return transitions;
}

constexpr std::size_t kMaxPredictions = 100;
constexpr int kRecallSteps = 100;
constexpr double kMinIouThreshold = 0.5;
constexpr double kMaxIouThreshold = 0.95;

struct Region {
  Transitions transitions;
  std::int64_t area = 0;
};

Region make_region(const Mask& mask) {
  Transitions transitions = compute_transitions(mask);
  const std::int64_t pixel_count = compute_intersection_area(transitions, transitions);
  return {.transitions = std::move(transitions), .area = pixel_count};
}

double compute_ratio(std::int64_t numerator, std::int64_t denominator) {
  return numerator == 0 ? 0 : static_cast<double>(numerator) / static_cast<double>(denominator);
}

/// The unmatched instance with the highest IoU, if that IoU >= `iou_threshold`. Ties go to the last, as in pycocotools.
std::optional<std::size_t> find_best_match(const std::vector<double>& ious, const std::vector<bool>& is_matched,
                                           double iou_threshold) {
  std::optional<std::size_t> best;
  for (std::size_t i = 0; i < ious.size(); ++i) {
    if (!is_matched[i] && ious[i] >= (best ? ious[*best] : iou_threshold)) best = i;
  }
  return best;
}

}  // namespace

Mask rasterize_mask(const Instance& instance, const ImageEntry& image) {
  if (instance.polygons.empty() && instance.rle.empty()) {
    return {image.width, image.height, std::vector<std::uint8_t>(static_cast<std::size_t>(image.width) * image.height)};
  }
  if (instance.polygons.empty()) return decode_rle(instance.rle, image.width, image.height);
  const auto rasterize_polygon = [&](const std::vector<double>& polygon) {
    return make_mask_from_transitions(compute_polygon_transitions(polygon, image.width, image.height), image.width,
                                      image.height);
  };
  Mask mask = rasterize_polygon(instance.polygons.front());
  for (const std::vector<double>& polygon : std::span(instance.polygons).subspan(1)) {
    std::ranges::transform(mask.pixels, rasterize_polygon(polygon).pixels, mask.pixels.begin(),
                           std::bit_or<std::uint8_t>());
  }
  return mask;
}

bool has_usable_mask(const Instance& instance, const ImageEntry& image) {
  return compute_area(rasterize_mask(instance, image)) > 0;
}

void AveragePrecision::add(const ImageEntry& image, const std::vector<Prediction>& predictions) {
  for (const Instance& instance : image.instances) {
    if (!instance.is_crowd && has_usable_mask(instance, image)) ++categories_[instance.category].instance_count;
  }
  std::map<std::int64_t, std::vector<const Prediction*>> by_category;
  for (const Prediction& prediction : predictions) by_category[prediction.category].push_back(&prediction);
  for (auto& [category, category_predictions] : by_category) add(image, category, std::move(category_predictions));
}

void AveragePrecision::add(const ImageEntry& image, std::int64_t category, std::vector<const Prediction*> predictions) {
  // Stable order: ties in score are broken by address, which is the input order.
  std::ranges::sort(predictions, {}, [](const Prediction* item) { return std::pair(-item->score, item); });
  predictions.resize(std::min(predictions.size(), kMaxPredictions));
  std::vector<Region> instances;
  std::vector<Region> crowds;
  for (const Instance& instance : image.instances) {
    if (instance.category != category) continue;
    Mask mask = rasterize_mask(instance, image);
    const bool has_mask = compute_area(mask) > 0;
    // An instance without a mask makes its box an ignore region, like a crowd: neither a true nor a false positive.
    if (!has_mask) {
      const auto [left, top, right, bottom] = instance.box;
      mask = rasterize_mask({.polygons = {{left, top, right, top, right, bottom, left, bottom}}}, image);
    }
    (instance.is_crowd || !has_mask ? crowds : instances).push_back(make_region(mask));
  }

  std::vector is_matched(kThresholdCount, std::vector<bool>(instances.size()));
  for (const Prediction* prediction : predictions) {
    const Region region = make_region(prediction->mask);
    std::vector<double> ious;
    for (const Region& instance : instances) {
      const std::int64_t intersection = compute_intersection_area(region.transitions, instance.transitions);
      ious.push_back(compute_ratio(intersection, region.area + instance.area - intersection));
    }
    double crowd_overlap = 0;
    for (const Region& crowd : crowds) {
      crowd_overlap = std::max(
          crowd_overlap, compute_ratio(compute_intersection_area(region.transitions, crowd.transitions), region.area));
    }

    MatchResult result{
        .score = prediction->score, .image_id = image.id, .insertion_index = categories_[category].predictions.size()};
    for (int threshold_index = 0; threshold_index < kThresholdCount; ++threshold_index) {
      const double iou_threshold =
          kMinIouThreshold + threshold_index * ((kMaxIouThreshold - kMinIouThreshold) / (kThresholdCount - 1));
      if (const auto match = find_best_match(ious, is_matched[threshold_index], iou_threshold)) {
        is_matched[threshold_index][*match] = true;
        result.outcomes[threshold_index] = MatchOutcome::true_positive;
      } else if (crowd_overlap >= iou_threshold) {
        result.outcomes[threshold_index] = MatchOutcome::ignored;
      }
    }
    categories_[category].predictions.push_back(result);
  }
}

double AveragePrecision::compute_category_ap(const Category& category, int threshold_index) {
  std::vector<double> precisions;  // One per true positive, where recall increases.
  std::int64_t prediction_count = 0;
  for (const MatchResult& prediction : category.predictions) {
    if (prediction.outcomes[threshold_index] != MatchOutcome::ignored) ++prediction_count;
    if (prediction.outcomes[threshold_index] == MatchOutcome::true_positive)
      precisions.push_back(compute_ratio(std::ssize(precisions) + 1, prediction_count));
  }
  double sum = 0;
  double max_precision = 0;
  for (int step = kRecallSteps; step >= 0; --step) {
    const double recall = step * (1.0 / kRecallSteps);
    for (; !precisions.empty() && compute_ratio(std::ssize(precisions), category.instance_count) >= recall;
         precisions.pop_back()) {
      max_precision = std::max(max_precision, precisions.back());
    }
    sum += max_precision;
  }
  return sum / (kRecallSteps + 1);
}

std::optional<double> AveragePrecision::compute_value() const {
  double sum = 0;
  int count = 0;
  for (const auto& entry : categories_) {
    if (entry.second.instance_count == 0) continue;
    Category sorted = entry.second;
    std::ranges::sort(sorted.predictions, {}, [](const MatchResult& item) {
      return std::tuple(-item.score, item.image_id, item.insertion_index);
    });
    for (int threshold_index = 0; threshold_index < kThresholdCount; ++threshold_index)
      sum += compute_category_ap(sorted, threshold_index);
    count += kThresholdCount;
  }
  return count > 0 ? std::optional(sum / count) : std::nullopt;
}

}  // namespace espalier::coco
