#pragma once

#include <optional>

#include "app/gui/workspace/job_runner.h"
#include "core/api/analysis.h"
#include "views/layer/heatmap_display.h"

class QWidget;

namespace espalier::gui {

/// Renders the image requests of `display`, its parent, on a dedicated thread. A render in progress is completed and
/// shown instead of cancelled, so the heatmap keeps updating during a long pan.
class HeatmapRenderer : public QObject {
 public:
  explicit HeatmapRenderer(views::HeatmapDisplay& display);

 private:
  void render_pending_request();

  views::HeatmapDisplay& display_;
  LatestJobRunner job_;
};

class Workspace;

/// Loads the selected layer's data into the selection. The reference model is loaded only when a view requests it,
/// because verifying a large checkpoint is slow.
class LayerLoader : public QObject {
 public:
  LayerLoader(Workspace& workspace, QObject* parent);

 private:
  /// The most recently requested model. `weights` is unset while loading and after a failure.
  struct ReferenceModel {
    ModelIdentity identity;
    std::optional<engine::OriginalWeights> weights;
    std::string unavailable_reason = "Loading the reference model…";
  };

  void load_layer();
  void load_reference_model();

  Workspace& workspace_;
  ReferenceModel model_;
  LatestJobRunner layer_job_;
  LatestJobRunner model_job_;
};

/// The Layer tab, which loads and renders the selected layer's heatmaps.
QWidget* make_layer_page(Workspace& workspace);
/// The content of the Inspector dock: selection statistics and What if.
QWidget* make_inspector(Workspace& workspace);

}  // namespace espalier::gui
