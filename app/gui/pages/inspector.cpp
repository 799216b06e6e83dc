#include "app/gui/pages/inspector.h"

#include <fmt/format.h>

#include <QBoxLayout>
#include <QPushButton>
#include <QScrollArea>
#include <QStackedWidget>

#include "app/gui/workspace/workspace.h"
#include "app/tasks/tasks.h"
#include "core/heatmap/layer_data.h"
#include "views/common/format.h"
#include "views/common/widgets.h"
#include "views/layer/controls.h"
#include "views/layer/heatmap_renderer.h"
#include "views/layer/selection_panel.h"

namespace espalier::gui {
namespace {

constexpr int kInspectorWidthChars = 38;

QWidget* make_scroll_area(QWidget* content) {
  auto* area = new QScrollArea;
  area->setWidget(content);
  area->setWidgetResizable(true);
  area->setFrameShape(QFrame::NoFrame);
  return area;
}

}  // namespace

WhatIfController::WhatIfController(Workspace& workspace) : workspace_(workspace) {
  connect(&workspace.get_selection(), &views::Selection::layer_changed, this, &WhatIfController::reset_state);
  connect(&workspace.get_selection(), &views::Selection::data_changed, this, &WhatIfController::schedule_next_job);
  connect(this, &WhatIfPanel::setting_changed, this, &WhatIfController::handle_setting_change);
  connect(this, &WhatIfPanel::apply_requested, this, &WhatIfController::apply_to_recipe);
  connect(this, &WhatIfPanel::interaction_changed, this, [this] {
    if (state_ == State::preparing && !isVisible()) cancel_job();
    schedule_next_job();
  });
  reset_state();
}

void WhatIfController::reset_state() {
  cancel_job();
  layer_problem_.reset();
  candidate_.reset();
  curve_.reset();
  has_failed_ = false;
  const views::Selection& selection = workspace_.get_selection();
  const RunRecord* run = selection.get_run();
  if (!run || !replay_->key.starts_with(run->id)) replay_ = std::make_shared<ReplayCache>();

  if (selection.get_layer()) {
    show_layer(*selection.get_layer(), run->plan.get_config(selection.get_layer()->name),
               get_method_info(run->recipe.method));
  } else {
    show_layer({}, {}, {});
  }
  show_status(selection.get_layer() ? "" : "Select a run with a finished layer.");
  schedule_next_job();
}

void WhatIfController::handle_setting_change() {
  has_failed_ = false;
  // A running preview is not cancelled; otherwise none would complete while a slider keeps moving.
  if (state_ == State::solving || state_ == State::computing_curve || (state_ == State::previewing && is_unmodified()))
    cancel_job();
  if (curve_ != get_requested_curve()) {
    curve_.reset();
    show_curve({});
  }
  emit workspace_.layer_view_requested();
  if (is_unmodified() && candidate_) {
    candidate_.reset();
    show_preview({});
    workspace_.get_selection().set_preview(nullptr, {});
  }
  schedule_next_job();
}

QString WhatIfController::get_unavailable_reason() const {
  const views::Selection& selection = workspace_.get_selection();
  if (!selection.get_run()->has_weights) return "This run's weights were discarded, so it cannot be replayed.";
  if (!selection.get_load_error().isEmpty()) return "This layer cannot be read: " + selection.get_load_error();
  const auto& layer = selection.get_stored_data();
  if (!layer) return "Loading the layer…";
  return layer->get_source(heatmaps::HeatmapKind::before)
             ? ""
             : views::to_qstring(layer->get_unavailable_reason(heatmaps::HeatmapKind::before));
}

void WhatIfController::schedule_next_job() {
  views::Selection& selection = workspace_.get_selection();
  if (state_ != State::idle || has_failed_ || !selection.get_layer() ||
      selection.get_run()->kind != ModelKind::language)
    return;
  if (!layer_problem_) {
    if (!isVisible()) return;
    emit selection.model_load_requested();
    show_status(get_unavailable_reason());
    if (get_unavailable_reason().isEmpty()) prepare_layer_problem();
    return;
  }
  update_status();
  if (!is_unmodified() && (!candidate_ || candidate_->setting != get_setting())) {
    solve_layer(true);
  } else if (candidate_ && candidate_->is_preview && !is_dragging()) {
    solve_layer(false);
  } else if (curve_ != get_requested_curve() && !is_dragging()) {
    compute_curve();
  }
}

WhatIfController::CurveSpec WhatIfController::get_requested_curve() const {
  if (get_axis() == views::CurveAxis::sparsity) return {get_axis(), {.bits = get_setting().bits}};
  return {get_axis(), {.sparsity = get_setting().sparsity}};
}

void WhatIfController::update_status() {
  const QString method =
      views::to_qstring(get_method_info(workspace_.get_selection().get_run()->recipe.method).display_name);
  if (!candidate_) {
    show_status("Drag a slider to re-solve the layer interactively.");
  } else if (!candidate_->is_preview) {
    show_status(QString("Solved by %1, the run's method.").arg(method));
  } else {
    show_status(QString(is_dragging() ? "Preview from one OBS pass. Release the slider to solve by %1."
                                      : "Preview from one OBS pass. Solving by %1…")
                    .arg(method));
  }
}

template <typename Work, typename OnResult>
void WhatIfController::start_job(State state, const Work& work, const OnResult& on_result) {
  state_ = state;
  solver_job_.start(
      work,
      [this, on_result](const auto& result) {
        on_result(result);
        state_ = State::idle;
        schedule_next_job();
      },
      [this](const Failure& failure) {
        state_ = State::idle;
        has_failed_ = true;
        show_status("This layer cannot be solved: " + failure.message);
      });
}

void WhatIfController::cancel_job() {
  solver_job_.cancel();
  state_ = State::idle;
}

void WhatIfController::prepare_layer_problem() {
  const RunRecord& run = *workspace_.get_selection().get_run();
  const std::string project_path = workspace_.get_project_path().toStdString();
  const std::string device = workspace_.get_device().toStdString();
  // The key includes the layer count, because a replay covers only the layers finished when it was opened.
  const std::string key = fmt::format("{} {} {} {}", run.id, run.layers.size(), device, project_path);
  if (replay_->key != key) replay_ = std::make_shared<ReplayCache>(ReplayCache{key});

  show_status("Replaying the run up to this layer…", 0);
  start_job(
      State::preparing,
      [this, replay = replay_, project_path, device, run_id = run.id,
       layer = workspace_.get_selection().get_layer()->name](Job job) {
        job.on_progress = [this, cancel_job = Job{job.stop_token}](const Progress& progress) {
          solver_job_.post_to_ui(cancel_job, [this, progress] {
            show_status("Replaying the run up to this layer: " + views::to_qstring(progress.message),
                        progress.fraction);
          });
        };
        if (!replay->run) replay->run = tasks::replay_run(project_path, run_id, device, job);
        return replay->run->make_layer_problem(layer, job);
      },
      [this](const engine::LayerProblem& problem) { layer_problem_ = problem; });
}

void WhatIfController::solve_layer(bool is_preview) {
  const Candidate candidate{get_setting(), is_preview};

  start_job(
      is_preview ? State::previewing : State::solving,
      [problem = *layer_problem_, stored_data = workspace_.get_selection().get_stored_data(),
       candidate](const Job& job) {
        const auto [record, config, tensors] = candidate.is_preview ? problem.compute_preview(candidate.setting, job)
                                                                    : problem.solve_layer(candidate.setting, job);
        return std::make_shared<const heatmaps::LayerData>(stored_data->with_solution(record, config, tensors));
      },
      [this, candidate](const views::Selection::LayerDataPtr& layer) {
        candidate_ = candidate;
        show_preview(engine::CurvePoint{candidate.setting, layer->get_record()});
        workspace_.get_selection().set_preview(layer, candidate.is_preview ? "preview" : "what if");
      });
}

void WhatIfController::compute_curve() {
  const CurveSpec curve = get_requested_curve();
  start_job(
      State::computing_curve,
      [this, problem = *layer_problem_, curve](const Job& job) {
        const auto on_points = [this, &job](const std::vector<engine::CurvePoint>& points) {
          solver_job_.post_to_ui(job, [this, points] { show_curve(points); });
        };
        return curve.axis == views::CurveAxis::sparsity
                   ? problem.compute_sparsity_curve(curve.fixed_setting.bits, job, on_points)
                   : problem.compute_bits_curve(curve.fixed_setting.sparsity, job, on_points);
      },
      [this, curve](const std::vector<engine::CurvePoint>& points) {
        curve_ = curve;
        show_curve(points);
      });
}

void WhatIfController::apply_to_recipe() {
  const std::string layer = workspace_.get_selection().get_layer()->name;
  workspace_.apply_layer_rule(
      [&](const Recipe& recipe) { return engine::apply_layer_setting(recipe, layer, get_setting()); },
      "the what-if choice");
}

LayerBitsPanel::LayerBitsPanel(Workspace& workspace) : workspace_(workspace) {
  auto* layout = new QVBoxLayout(this);
  layout->setContentsMargins(8, 8, 8, 8);
  weight_bits_slider_ = new views::BitsSlider(*layout, "layer_weight_bits", "Weight bits", SamSettings::kMinBits);
  activation_bits_slider_ =
      new views::BitsSlider(*layout, "layer_activation_bits", "Input bits", SamSettings::kMinBits);
  QLabel* description = views::make_muted_label(
      "Segment Anything layers have no preview. Apply these bit widths, run the recipe, and compare the masks.");
  description->setWordWrap(true);
  auto* apply = new QPushButton("Apply to recipe");
  apply->setObjectName("layer_bits_apply");
  layout->addWidget(description);
  layout->addWidget(apply);
  layout->addStretch();

  connect(apply, &QPushButton::clicked, this, &LayerBitsPanel::apply_to_recipe);
  connect(&workspace.get_selection(), &views::Selection::layer_changed, this, &LayerBitsPanel::show_layer);
  show_layer();
}

void LayerBitsPanel::show_layer() {
  const views::Selection& selection = workspace_.get_selection();
  setEnabled(selection.get_layer() != nullptr);
  if (!selection.get_layer()) return;
  const LayerConfig layer_config = selection.get_run()->plan.get_config(selection.get_layer()->name);
  weight_bits_slider_->set_bits(layer_config.get_bits());
  activation_bits_slider_->set_bits(layer_config.activation_bits);
}

void LayerBitsPanel::apply_to_recipe() {
  const LayerRule rule{.pattern = workspace_.get_selection().get_layer()->name,
                       .bits = weight_bits_slider_->get_bits().value_or(LayerRule::kUnquantizedBits),
                       .activation_bits = activation_bits_slider_->get_bits().value_or(LayerRule::kUnquantizedBits)};
  const auto add_rule = [&](Recipe recipe) {
    std::erase_if(recipe.layer_rules, [&](const LayerRule& existing) { return existing.pattern == rule.pattern; });
    recipe.layer_rules.push_back(rule);
    return recipe;
  };
  workspace_.apply_layer_rule(add_rule, "the layer's bits");
}

Inspector::Inspector(Workspace& workspace)
    : workspace_(workspace), selection_panel_(new views::SelectionPanel(workspace.get_selection())) {
  auto* editor_stack = new QStackedWidget;
  QWidget* what_if = make_scroll_area(new WhatIfController(workspace));
  QWidget* layer_bits = make_scroll_area(new LayerBitsPanel(workspace));
  editor_stack->addWidget(what_if);
  editor_stack->addWidget(layer_bits);
  setObjectName("inspector");
  setDocumentMode(true);
  addTab(make_scroll_area(selection_panel_), "Selection");
  addTab(editor_stack, "What if");

  connect(&workspace.get_selection(), &views::Selection::run_changed, this, [this, editor_stack, what_if, layer_bits] {
    editor_stack->setCurrentWidget(workspace_.get_active_model_kind() == ModelKind::sam ? layer_bits : what_if);
  });
  connect(selection_panel_, &views::SelectionPanel::layer_view_requested, &workspace, &Workspace::layer_view_requested);
  connect(selection_panel_, &views::SelectionPanel::summary_invalidated, this, [this] { summary_job_.cancel(); });
  connect(selection_panel_, &views::SelectionPanel::summary_requested, this, &Inspector::summarize_region);
}

QSize Inspector::sizeHint() const {
  return {kInspectorWidthChars * fontMetrics().averageCharWidth(), QTabWidget::sizeHint().height()};
}

void Inspector::summarize_region() {
  const views::Selection::LayerDataPtr layer = workspace_.get_selection().get_data();
  if (!layer) return;
  summary_job_.start(
      [layer, region = views::to_region(workspace_.get_selection().get_region()).intersect(layer->get_bounds())](
          const Job& job) { return heatmaps::summarize_region(*layer, region, job); },
      [this](const heatmaps::RegionSummary& summary) { selection_panel_->show_summary(summary); },
      [this](const Failure& failure) { emit workspace_.status_message_posted(failure.message); });
}

}  // namespace espalier::gui
