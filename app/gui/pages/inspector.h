#pragma once

#include <QTabWidget>
#include <QWidget>
#include <memory>

#include "app/gui/workspace/job_runner.h"
#include "views/layer/what_if_panel.h"

namespace espalier::views {
class BitsSlider;
class SelectionPanel;
}  // namespace espalier::views

namespace espalier::gui {

class Workspace;

/// Re-solves the selected layer with the sliders' setting and passes the result to the selection as a candidate.
class WhatIfController : public views::WhatIfPanel {
 public:
  explicit WhatIfController(Workspace& workspace);

 private:
  enum class State { idle, preparing, previewing, solving, computing_curve };

  /// Opened on the solver thread and cached while the run is selected.
  struct ReplayCache {
    std::string key;
    std::optional<engine::RunReplay> run;
  };

  struct Candidate {
    engine::LayerSetting setting;
    bool is_preview = true;
  };

  struct CurveSpec {
    views::CurveAxis axis = views::CurveAxis::sparsity;
    engine::LayerSetting fixed_setting;  ///< The parameters held constant along `axis`.

    bool operator==(const CurveSpec&) const = default;
  };

  void reset_state();
  void handle_setting_change();
  /// If idle, starts the first outstanding job of: replay, preview, full solve, curve.
  void schedule_next_job();
  /// Returns an empty string if the layer can be solved.
  QString get_unavailable_reason() const;
  CurveSpec get_requested_curve() const;
  void update_status();

  template <typename Work, typename OnResult>
  void start_job(State state, const Work& work, const OnResult& on_result);
  void cancel_job();
  void prepare_layer_problem();
  void solve_layer(bool is_preview);
  void compute_curve();
  void apply_to_recipe();

  Workspace& workspace_;
  std::shared_ptr<ReplayCache> replay_ = std::make_shared<ReplayCache>();
  std::optional<engine::LayerProblem> layer_problem_;
  std::optional<Candidate> candidate_;
  std::optional<CurveSpec> curve_;  ///< The displayed curve, once all its points are computed.
  State state_ = State::idle;
  bool has_failed_ = false;  ///< Suppresses retries until the setting or the layer changes.
  LatestJobRunner solver_job_;
};

/// Replaces What if for Segment Anything: adds a layer rule with the selected layer's bit widths to the recipe.
class LayerBitsPanel : public QWidget {
 public:
  explicit LayerBitsPanel(Workspace& workspace);

 private:
  void show_layer();
  void apply_to_recipe();

  Workspace& workspace_;
  views::BitsSlider* weight_bits_slider_ = nullptr;
  views::BitsSlider* activation_bits_slider_ = nullptr;
};

/// Two tabs: statistics of the selection, and What if.
class Inspector : public QTabWidget {
 public:
  explicit Inspector(Workspace& workspace);

  QSize sizeHint() const override;

 private:
  void summarize_region();

  Workspace& workspace_;
  views::SelectionPanel* selection_panel_;
  LatestJobRunner summary_job_;
};

}  // namespace espalier::gui
