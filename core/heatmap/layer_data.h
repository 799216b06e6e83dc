#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/common/job.h"
#include "core/config/run_record.h"
#include "core/heatmap/heatmap.h"
#include "core/heatmap/stored_sources.h"

namespace espalier::heatmaps {

/// `saliency` is w^2 / [H^-1]_jj, the error of pruning only that weight. `change` is `after` - `before`.
enum class HeatmapKind { mask, error, saliency, before, after, change };

inline constexpr std::array kHeatmapKinds{HeatmapKind::mask,   HeatmapKind::error, HeatmapKind::saliency,
                                          HeatmapKind::before, HeatmapKind::after, HeatmapKind::change};

/// A layer's uncompressed weights from the checkpoint, for a run that does not store them.
struct ReferenceWeights {
  MappedTensors weights;
  std::string unavailable_reason;  ///< A user-facing sentence, set if `weights` is empty.
};

/// The heatmap sources and statistics of one layer of a run. Immutable, and therefore thread-safe.
class LayerData {
 public:
  /// Scans the per-weight errors once.
  LayerData(LayerRecord record, const LayerConfig& config, const MappedTensors& stored,
            const ReferenceWeights& reference);

  /// Returns a copy with another solver result. Unchanged sources are shared.
  LayerData with_solution(LayerRecord record, const LayerConfig& config, const NamedTensors& tensors) const;

  const LayerRecord& get_record() const { return record_; }
  const LayerConfig& get_config() const { return config_; }
  Region get_bounds() const { return {.bottom = record_.row_count, .right = record_.column_count}; }

  /// Null if unavailable.
  const SharedSource& get_source(HeatmapKind kind) const { return sources_[static_cast<std::size_t>(kind)]; }
  /// Returns a user-facing sentence that explains why `get_source(kind)` is null.
  std::string get_unavailable_reason(HeatmapKind kind) const;
  /// Null for an uncompressed layer.
  const std::shared_ptr<const Heatmap>& get_error_heatmap() const { return error_heatmap_; }
  const std::optional<QuantParams>& get_quant_params() const { return quant_params_; }
  /// The root mean square of each input channel on the calibration data. Empty if the run did not store it.
  const std::vector<double>& get_input_rms() const { return input_rms_; }

 private:
  SharedSource& get_mutable_source(HeatmapKind kind) { return sources_[static_cast<std::size_t>(kind)]; }
  void set_result(const StoredSources& result);

  LayerRecord record_;
  LayerConfig config_;
  std::array<SharedSource, kHeatmapKinds.size()> sources_;
  std::string no_reference_reason_;
  DataType model_dtype_ = DataType::f32;
  std::shared_ptr<const Heatmap> error_heatmap_;
  std::optional<QuantParams> quant_params_;
  std::vector<double> input_rms_;
};

/// Equal-width bins from `low` to `high`. `fractions` is empty if there is no data.
struct Histogram {
  double low = 0;
  double high = 0;
  std::vector<double> fractions;  ///< Relative to all sampled weights, so the sum is below 1 if some are excluded.

  double get_bin_width() const { return (high - low) / static_cast<double>(fractions.size()); }
  double get_bin_center(std::size_t bin) const { return low + (static_cast<double>(bin) + 0.5) * get_bin_width(); }
};

/// Statistics of a region of a layer.
struct RegionSummary {
  Region region;
  double pruned_fraction = 0;
  double error_fraction = 0;  ///< Relative to the layer's total error.

  /// The histograms sample every `row_stride`-th row.
  std::int64_t row_stride = 1;
  /// 2^bits for a quantized layer, else 0. Each group has its own scale, so the histograms are then in code units:
  /// weight / scale + zero.
  int quant_levels = 0;
  Histogram before;
  Histogram after;       ///< Excludes pruned weights.
  Histogram log_errors;  ///< Of log10(error). Excludes weights with zero error.
};

/// `region` must be non-empty and inside the layer.
RegionSummary summarize_region(const LayerData& layer, const Region& region, const Job& job);

}  // namespace espalier::heatmaps
