#include "app/gui/pages/layer_page.h"

#include "app/gui/pages/inspector.h"
#include "app/gui/workspace/workspace.h"
#include "app/tasks/tasks.h"
#include "core/heatmap/layer_data.h"
#include "core/project/project.h"
#include "views/layer/layer_view.h"

namespace espalier::gui {

HeatmapRenderer::HeatmapRenderer(views::HeatmapDisplay& display) : QObject(&display), display_(display) {
  connect(&display, &views::HeatmapDisplay::render_requested, this, &HeatmapRenderer::render_pending_request);
}

void HeatmapRenderer::render_pending_request() {
  const std::optional<views::RenderRequest> request = display_.get_pending_request();
  if (!request || job_.is_busy()) return;
  job_.start(
      [request = *request, previous = display_.get_frame()](const Job&) { return render_heatmap(request, previous); },
      [this](const views::HeatmapFrame& image) {
        display_.show_frame(image);
        render_pending_request();
      },
      [this](const Failure& failure) { display_.show_message("This heatmap cannot be rendered: " + failure.message); });
}

LayerLoader::LayerLoader(Workspace& workspace, QObject* parent) : QObject(parent), workspace_(workspace) {
  connect(&workspace.get_selection(), &views::Selection::layer_changed, this, &LayerLoader::load_layer);
  connect(&workspace.get_selection(), &views::Selection::model_load_requested, this,
          &LayerLoader::load_reference_model);
  // Retry on the next request: a missing model may be available when the project is reopened.
  connect(&workspace, &Workspace::project_changed, this, [this] {
    model_job_.cancel();
    model_ = {};
  });
}

void LayerLoader::load_layer() {
  views::Selection& selection = workspace_.get_selection();
  layer_job_.cancel();
  if (!selection.get_layer()) return;
  const RunRecord& run = *selection.get_run();
  ReferenceModel model = run.model == model_.identity ? model_ : ReferenceModel();
  if (run.kind == ModelKind::sam)
    model = {.unavailable_reason = "This run does not store this layer's original weights."};

  layer_job_.start(
      [project_path = workspace_.get_project_path().toStdString(), run_id = run.id, layer = *selection.get_layer(),
       layer_config = run.plan.get_config(selection.get_layer()->name), model](const Job&) {
        const heatmaps::ReferenceWeights original{
            model.weights ? model.weights->get_layer_weights(layer) : MappedTensors(), model.unavailable_reason};
        return std::make_shared<const heatmaps::LayerData>(
            layer, layer_config, map_layer_tensors(Project::open(project_path), run_id, layer), original);
      },
      [&selection](const views::Selection::LayerDataPtr& data) { selection.set_stored_data(data); },
      [&selection](const Failure& failure) { selection.set_stored_data(nullptr, failure.message); });
}

void LayerLoader::load_reference_model() {
  const RunRecord* run = workspace_.get_selection().get_run();
  if (!run || run->kind != ModelKind::language || run->model == model_.identity) return;
  model_ = {run->model};
  const auto reload = [this] {
    const RunRecord* selected = workspace_.get_selection().get_run();
    if (selected && selected->model == model_.identity) load_layer();
  };
  model_job_.start([run = *run](const Job& job) { return tasks::load_reference_weights(run, job); },
                   [this, reload](const engine::OriginalWeights& weights) {
                     model_.weights = weights;
                     reload();
                   },
                   [this, reload](const Failure& failure) {
                     model_.unavailable_reason =
                         "This requires the run's reference model: " + failure.message.toStdString();
                     reload();
                   });
}

QWidget* make_layer_page(Workspace& workspace) {
  auto* view = new views::LayerView(workspace.get_selection());
  new LayerLoader(workspace, view);
  for (views::HeatmapDisplay* display : view->get_displays()) new HeatmapRenderer(*display);
  return view;
}

QWidget* make_inspector(Workspace& workspace) {
  return new Inspector(workspace);
}

}  // namespace espalier::gui
