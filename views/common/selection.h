#pragma once

#include <QObject>
#include <QRectF>
#include <memory>
#include <optional>

#include "core/config/run_record.h"
#include "core/heatmap/tile.h"

namespace espalier::heatmaps {
class LayerData;
}

namespace espalier::views {

/// The run, layer, region and weight shared by all views. Views communicate only by modifying and observing it.
class Selection : public QObject {
  Q_OBJECT

 public:
  using LayerDataPtr = std::shared_ptr<const heatmaps::LayerData>;

  /// Null if nothing is selected. Both pointers are valid until the next `set_run`.
  const RunRecord* get_run() const { return run_ ? &*run_ : nullptr; }
  const LayerRecord* get_layer() const { return layer_index_ < 0 ? nullptr : &run_->layers[layer_index_]; }
  /// Index into the run's layers, or -1 if it has none.
  int get_layer_index() const { return layer_index_; }
  /// In weight coordinates: x is the column and y is the row.
  const QRectF& get_region() const { return region_; }
  QRectF get_layer_bounds() const;
  const std::optional<heatmaps::Position>& get_weight() const { return weight_; }

  /// The layer's data as stored in the run. Null while loading, or if loading failed (see `get_load_error`).
  const LayerDataPtr& get_stored_data() const { return stored_data_; }
  const QString& get_load_error() const { return load_error_; }
  /// The data to display: the preview if there is one, otherwise the stored data.
  const LayerDataPtr& get_data() const { return preview_data_ ? preview_data_ : stored_data_; }
  /// Such as "preview". Empty when the stored data is displayed.
  const QString& get_preview_label() const { return preview_label_; }

  /// Selects another run or updates the current one. Keeps the layer and region if `run` has the same layer.
  void set_run(std::optional<RunRecord> run);
  /// Ignores an out-of-range `index`.
  void set_layer(int index);
  /// Clamps the size and position of `region` to the layer bounds.
  void set_region(const QRectF& region);
  /// Ignores a `weight` outside the layer bounds.
  void set_weight(const heatmaps::Position& weight);

  /// Both are cleared when the layer changes.
  void set_stored_data(LayerDataPtr data, const QString& load_error = {});
  void set_preview(LayerDataPtr data, const QString& label);

 signals:
  void run_changed();
  void layer_changed();
  void region_changed();
  void weight_changed();
  void data_changed();
  /// Any view may emit these requests: zoom to the selected weight, and load the model (which can be slow).
  void zoom_to_weight_requested();
  void model_load_requested();

 private:
  void clear_data();

  std::optional<RunRecord> run_;
  int layer_index_ = -1;
  QRectF region_;
  std::optional<heatmaps::Position> weight_;
  LayerDataPtr stored_data_;
  QString load_error_;
  LayerDataPtr preview_data_;
  QString preview_label_;
};

}  // namespace espalier::views
