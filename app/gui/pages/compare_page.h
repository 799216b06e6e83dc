#pragma once

#include <QWidget>
#include <array>
#include <string>
#include <vector>

#include "app/gui/workspace/job_runner.h"
#include "core/config/run_record.h"
#include "views/common/widgets.h"
#include "views/layer/layer_view.h"

class QComboBox;
class QLabel;
class QLineEdit;
class QPlainTextEdit;
class QPushButton;
class QSpinBox;
class QTabWidget;

namespace espalier {
struct RunComparison;
}

namespace espalier::views {
class TableView;
class TokenKlView;
}  // namespace espalier::views

namespace espalier::gui {

class Workspace;

/// Compares the selected layer's sparsity masks in two runs of the open project. Loads them only while visible.
class MaskDifferencePanel : public views::MaskDifferenceView {
 public:
  explicit MaskDifferencePanel(Workspace& workspace);

  void show_runs(const RunRecord& a, const RunRecord& b);

 protected:
  void showEvent(QShowEvent* event) override;

 private:
  void update_comparison();

  Workspace& workspace_;
  std::array<RunRecord, 2> runs_;
  bool is_stale_ = true;
  LatestJobRunner job_;
};

/// Generates text from one prompt with the reference model and up to two runs, side by side.
class PromptPanel : public QWidget {
 public:
  explicit PromptPanel(Workspace& workspace);

  void show_runs(const RunRecord& first, const RunRecord& second);

 private:
  struct Pane {
    QLabel* title;
    QPlainTextEdit* text;
  };

  void update_controls();
  void start_generation();

  Workspace& workspace_;
  std::vector<std::string> run_ids_;  ///< The finished runs with stored weights, all of the same model.
  QLineEdit* prompt_edit_;
  QSpinBox* max_tokens_spin_;
  QPushButton* generate_button_;
  std::array<Pane, 3> panes_{};
};

class MaskDifferencePanel;
class PromptPanel;

/// The Compare tab: compares the selected run (B) with a baseline run (A).
class ComparePage : public QWidget {
 public:
  explicit ComparePage(Workspace& workspace);

 private:
  void build_layout();
  /// Returns the user's choice, or else the nearest run of the same model, preferring earlier runs.
  const RunRecord& select_baseline_run(const RunRecord& second) const;
  void populate_run_combo_box(QComboBox& combo_box, const RunRecord& current) const;
  void update_comparison();
  void show_comparison(const RunComparison& comparison);
  void select_layer(int row);

  Workspace& workspace_;
  std::string compared_ids_;  ///< Both run ids, concatenated. When they change, the stale results are cleared.
  std::string baseline_run_id_;
  std::vector<std::string> layer_names_;
  QComboBox* baseline_combo_;
  QComboBox* selected_combo_;
  QLabel* error_label_ = views::make_warning_label();
  views::TableView* settings_table_;
  views::TableView* metrics_table_;
  QTabWidget* tabs_;
  views::TableView* layers_table_;
  MaskDifferencePanel* mask_panel_;
  views::TokenKlView* token_view_;
  PromptPanel* prompt_panel_;
  views::LazyRefresh lazy_refresh_{*this, [this] { update_comparison(); }};
};

}  // namespace espalier::gui
