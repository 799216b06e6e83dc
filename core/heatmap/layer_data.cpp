#include "core/heatmap/layer_data.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "core/common/errors.h"
#include "core/project/stored_layer.h"

namespace espalier::heatmaps {
namespace {

SharedSource make_saliency_source(const SharedSource& weights, std::vector<float> inverse_diagonal) {
  if (!weights || inverse_diagonal.empty()) return nullptr;
  HeatmapSource saliency = *weights;
  saliency.read_row = [weights, divisors = std::move(inverse_diagonal)](std::int64_t row, std::int64_t first_column,
                                                                        std::span<float> values) {
    weights->read_row(row, first_column, values);
    for (std::size_t index = 0; index < values.size(); ++index)
      values[index] = values[index] * values[index] / divisors[first_column + index];
  };
  return std::make_shared<const HeatmapSource>(std::move(saliency));
}

constexpr std::int64_t kHistogramSampleSize = std::int64_t{1} << 17;
constexpr int kBinCount = 64;
constexpr double kRangeQuantile = 0.999;
constexpr double kErrorDecades = 8;
/// NaN is excluded from every bin.
constexpr float kExcluded = std::numeric_limits<float>::quiet_NaN();

double sum_region(const HeatmapSource& source, const Region& region, const Job& job) {
  double sum = 0;
  source.scan_rows(region, [&](std::int64_t, std::span<const float> values) {
    job.throw_if_stopped();
    sum += std::transform_reduce(values.begin(), values.end(), 0.0, std::plus{},
                                 [](float value) { return double{value}; });
  });
  return sum;
}

/// Returns `transform(value, position)` for each weight in the sampled rows of `summary.region`.
template <typename Transform>
std::vector<float> sample_region(const SharedSource& source, const RegionSummary& summary, Transform transform) {
  std::vector<float> samples;
  if (!source) return samples;
  const auto visit = [&](std::int64_t row, std::span<const float> values) {
    Position position{row, summary.region.left};
    for (const float value : values) {
      samples.push_back(transform(value, position));
      ++position.column;
    }
  };
  source->scan_rows(summary.region, visit, summary.row_stride);
  return samples;
}

Histogram make_histogram(const std::vector<float>& values, double low, double high, int bin_count) {
  if (values.empty() || !(low < high)) return {};
  Histogram histogram{low, high, std::vector<double>(bin_count)};
  const double bin_width = histogram.get_bin_width();
  for (const float value : values) {
    const double bin = (value - low) / bin_width;
    if (bin >= 0 && bin < bin_count)
      histogram.fractions[static_cast<std::size_t>(bin)] += 1.0 / static_cast<double>(values.size());
  }
  return histogram;
}

/// Returns 1.05 times the `kRangeQuantile` of |values|. With the maximum, outliers would put the rest into one bin.
double compute_robust_range(std::vector<float> values) {
  std::erase_if(values, [](float value) { return std::isnan(value); });
  if (values.empty()) return 0;
  const auto quantile =
      values.begin() + static_cast<std::ptrdiff_t>(kRangeQuantile * static_cast<double>(values.size()));
  std::ranges::nth_element(values, quantile, {}, [](float value) { return std::abs(value); });
  return 1.05 * std::abs(*quantile);
}

void compute_weight_histograms(const LayerData& layer, RegionSummary& summary) {
  const std::optional<QuantParams>& quant_params = layer.get_quant_params();
  if (quant_params) summary.quant_levels = quant_params->get_level_count();
  const auto transform = [&](float value, const Position& position) {
    return quant_params ? quant_params->compute_level_index(value, position) : value;
  };
  const std::vector<float> before = sample_region(layer.get_source(HeatmapKind::before), summary, transform);
  std::vector<float> after = sample_region(layer.get_source(HeatmapKind::after), summary, transform);
  const auto kept =
      sample_region(layer.get_source(HeatmapKind::mask), summary, [](float bit, const Position&) { return bit; });
  for (std::size_t index = 0; index < std::min(kept.size(), after.size()); ++index) {
    if (kept[index] == 0) after[index] = kExcluded;
  }

  if (const int level_count = summary.quant_levels; level_count > 0) {
    summary.before = make_histogram(before, -1.5, level_count + 0.5, kBinCount);
    summary.after = make_histogram(after, -0.5, level_count - 0.5, level_count);
  } else {
    const double range = std::max(compute_robust_range(before), compute_robust_range(after));
    summary.before = make_histogram(before, -range, range, kBinCount);
    summary.after = make_histogram(after, -range, range, kBinCount);
  }
}

Histogram compute_error_histogram(const Heatmap& errors, const RegionSummary& summary) {
  // Errors are stored as logarithmic codes. Each bin spans a whole number of codes, to avoid aliasing.
  constexpr int kCodesPerBin = 3;
  const double code_step = std::log10(2) / stored::kErrorCodesPerLog2;
  const auto bin_count = static_cast<int>(kErrorDecades / (kCodesPerBin * code_step));
  const double high = std::log10(errors.get_max()) + code_step / 2;
  const auto log_values =
      sample_region(errors.get_source(), summary, [](float error, const Position&) { return std::log10(error); });
  return make_histogram(log_values, high - bin_count * kCodesPerBin * code_step, high, bin_count);
}

}  // namespace

LayerData::LayerData(LayerRecord record, const LayerConfig& config, const MappedTensors& stored,
                     const ReferenceWeights& reference)
    : record_(std::move(record)), config_(config), no_reference_reason_(reference.unavailable_reason) {
  if (record_.row_count <= 0 || record_.column_count <= 0) throw InputError("{} has no weights", record_.name);
  const StoredSources run_sources(record_, stored);
  const StoredSources model_sources(record_, reference.weights);
  get_mutable_source(HeatmapKind::before) =
      run_sources.get_reference_dtype() ? run_sources.make_reference_source() : model_sources.make_reference_source();
  model_dtype_ = model_sources.get_reference_dtype().value_or(DataType::f32);
  get_mutable_source(HeatmapKind::saliency) =
      make_saliency_source(get_source(HeatmapKind::before), run_sources.read_column_values(stored::kInverseDiagonal));
  for (const float second_moment : run_sources.read_column_values(stored::kInputSecondMoment))
    input_rms_.push_back(std::sqrt(second_moment));
  set_result(run_sources);
}

LayerData LayerData::with_solution(LayerRecord record, const LayerConfig& config, const NamedTensors& tensors) const {
  LayerData solved = *this;
  solved.record_ = std::move(record);
  solved.config_ = config;
  solved.set_result({solved.record_, {tensors}});
  return solved;
}

void LayerData::set_result(const StoredSources& result) {
  get_mutable_source(HeatmapKind::mask) = result.make_mask_source();
  get_mutable_source(HeatmapKind::error) = result.make_error_source();
  error_heatmap_ =
      get_source(HeatmapKind::error) ? std::make_shared<const Heatmap>(get_source(HeatmapKind::error)) : nullptr;
  quant_params_ = result.get_quant_params(config_.quant_scheme);

  const SharedSource& before = get_source(HeatmapKind::before);
  const SharedSource& after = get_mutable_source(HeatmapKind::after) =
      error_heatmap_       ? result.make_weight_source(config_.quant_scheme, model_dtype_)
      : record_.is_removed ? nullptr
                           : before;
  get_mutable_source(HeatmapKind::change) =
      before && after ? combine_sources(after, before, Pooling::max, std::minus{}) : nullptr;
}

std::string LayerData::get_unavailable_reason(HeatmapKind kind) const {
  if (record_.is_removed && kind != HeatmapKind::before) return "This layer's expert is removed.";
  if (kind == HeatmapKind::mask) return "This layer has no mask: none of its weights is pruned.";
  if (kind == HeatmapKind::error) return "This layer is not compressed, so it has no error.";
  const bool needs_result = kind == HeatmapKind::after || kind == HeatmapKind::change;
  if (needs_result && error_heatmap_ && !get_source(HeatmapKind::after))
    return "This run's weights were discarded to save disk space.";
  if (!get_source(HeatmapKind::before)) return no_reference_reason_;
  return "Saliency requires the inverse Hessian's diagonal, which this run did not store for this layer.";
}

RegionSummary summarize_region(const LayerData& layer, const Region& region, const Job& job) {
  RegionSummary summary{.region = region, .row_stride = ceil_div(region.size(), kHistogramSampleSize)};
  const bool is_whole_layer = region == layer.get_bounds();
  if (const SharedSource& mask = layer.get_source(HeatmapKind::mask)) {
    summary.pruned_fraction = is_whole_layer ? layer.get_record().sparsity
                                             : 1 - sum_region(*mask, region, job) / static_cast<double>(region.size());
  }
  if (const auto& errors = layer.get_error_heatmap(); errors && errors->get_total() > 0) {
    summary.error_fraction = is_whole_layer ? 1 : sum_region(*errors->get_source(), region, job) / errors->get_total();
    summary.log_errors = compute_error_histogram(*errors, summary);
  }
  compute_weight_histograms(layer, summary);
  return summary;
}

}  // namespace espalier::heatmaps
