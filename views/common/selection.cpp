#include "views/common/selection.h"

#include <algorithm>

namespace espalier::views {

QRectF Selection::get_layer_bounds() const {
  if (!get_layer()) return {};
  return {0, 0, static_cast<double>(get_layer()->column_count), static_cast<double>(get_layer()->row_count)};
}

void Selection::set_run(std::optional<RunRecord> run) {
  if (run == run_) return;
  const bool is_same_run = run && run_ && run->id == run_->id;
  const std::string layer_name = get_layer() ? get_layer()->name : "";
  const QRectF layer_shape = get_layer_bounds();

  run_ = std::move(run);
  layer_index_ = -1;
  if (run_ && !run_->layers.empty()) {
    const auto found = std::ranges::find(run_->layers, layer_name, &LayerRecord::name);
    layer_index_ = found == run_->layers.end() ? 0 : static_cast<int>(found - run_->layers.begin());
  }
  const bool is_same_layer = get_layer() && get_layer()->name == layer_name && get_layer_bounds() == layer_shape;
  if (!is_same_layer) {
    region_ = get_layer_bounds();
    weight_.reset();
  }
  if (!is_same_run || !is_same_layer) clear_data();

  emit run_changed();
  if (!is_same_run || !is_same_layer) emit layer_changed();
}

void Selection::set_layer(int index) {
  if (!run_ || index < 0 || index >= std::ssize(run_->layers) || index == layer_index_) return;
  layer_index_ = index;
  region_ = get_layer_bounds();
  weight_.reset();
  clear_data();
  emit layer_changed();
}

void Selection::set_region(const QRectF& region) {
  const QRectF bounds = get_layer_bounds();
  const QSizeF size = region.size().boundedTo(bounds.size());
  const QRectF clamped({std::clamp(region.x(), 0.0, bounds.width() - size.width()),
                        std::clamp(region.y(), 0.0, bounds.height() - size.height())},
                       size);
  if (clamped == region_) return;
  region_ = clamped;
  emit region_changed();
}

void Selection::set_weight(const heatmaps::Position& weight) {
  if (!get_layer() || heatmaps::Region::from_position(weight)
                          .intersect({0, 0, get_layer()->row_count, get_layer()->column_count})
                          .is_empty())
    return;
  weight_ = weight;
  emit weight_changed();
}

void Selection::set_stored_data(LayerDataPtr data, const QString& load_error) {
  clear_data();
  stored_data_ = std::move(data);
  load_error_ = load_error;
  emit data_changed();
}

void Selection::set_preview(LayerDataPtr data, const QString& label) {
  preview_data_ = std::move(data);
  preview_label_ = label;
  emit data_changed();
}

void Selection::clear_data() {
  stored_data_ = preview_data_ = nullptr;
  load_error_ = preview_label_ = {};
}

}  // namespace espalier::views
