#include "app/gui/pages/compare_page.h"

#include <QBoxLayout>
#include <QComboBox>
#include <QLineEdit>
#include <QPlainTextEdit>
#include <QPushButton>
#include <QSpinBox>
#include <QSplitter>
#include <QTabWidget>
#include <algorithm>

#include "app/gui/pages/layer_page.h"
#include "app/gui/workspace/workspace.h"
#include "app/tasks/tasks.h"
#include "core/config/run_record.h"
#include "core/project/project.h"
#include "views/common/format.h"
#include "views/common/table.h"
#include "views/common/widgets.h"
#include "views/compare/comparison_tables.h"
#include "views/compare/token_kl_view.h"

namespace espalier::gui {
namespace {

/// Returns the layer of `run` with the same name and shape as `layer`, or null.
const LayerRecord* find_matching_layer(const RunRecord& run, const LayerRecord& layer) {
  const auto found = std::ranges::find(run.layers, layer.name, &LayerRecord::name);
  return found != run.layers.end() && found->row_count == layer.row_count && found->column_count == layer.column_count
             ? &*found
             : nullptr;
}

heatmaps::SharedSource load_layer_mask(const Project& project, const std::string& run_id, const LayerRecord& layer) {
  return heatmaps::StoredSources(layer, map_layer_tensors(project, run_id, layer)).make_mask_source();
}

constexpr int kMaxNewTokens = 1024;

/// Shows `prompt` in bold to distinguish it from the generated `continuation`.
void show_continuation(QPlainTextEdit& pane, const QString& prompt, const std::string& continuation) {
  pane.clear();
  QTextCursor cursor(pane.document());
  QTextCharFormat bold;
  bold.setFontWeight(QFont::Bold);
  cursor.insertText(prompt, bold);
  cursor.insertText(views::to_qstring(continuation), QTextCharFormat());
}

constexpr const char* kComparisonTag = "comparison";

QComboBox* make_run_combo_box(const char* name, const QString& tooltip) {
  auto* combo_box = new QComboBox;
  combo_box->setObjectName(name);
  combo_box->setToolTip(tooltip);
  combo_box->setSizeAdjustPolicy(QComboBox::AdjustToMinimumContentsLengthWithIcon);
  return combo_box;
}

}  // namespace

MaskDifferencePanel::MaskDifferencePanel(Workspace& workspace)
    : MaskDifferenceView(workspace.get_selection()), workspace_(workspace) {
  new HeatmapRenderer(get_display());
  connect(&workspace.get_selection(), &views::Selection::layer_changed, this, &MaskDifferencePanel::update_comparison);
}

void MaskDifferencePanel::show_runs(const RunRecord& a, const RunRecord& b) {
  if (runs_[0] == a && runs_[1] == b) return;
  runs_ = {a, b};
  update_comparison();
}

void MaskDifferencePanel::showEvent(QShowEvent* /*event*/) {
  if (is_stale_) update_comparison();
}

void MaskDifferencePanel::update_comparison() {
  job_.cancel();
  is_stale_ = !isVisible();
  if (is_stale_) return;
  const LayerRecord* layer = workspace_.get_selection().get_layer();
  const LayerRecord* a = layer ? find_matching_layer(runs_[0], *layer) : nullptr;
  const LayerRecord* b = layer ? find_matching_layer(runs_[1], *layer) : nullptr;
  if (!a || !b) {
    show_message("This layer is missing from at least one of the runs.");
  } else if (a->sparsity == 0 && b->sparsity == 0) {
    show_message("Neither run prunes this layer, so there are no masks to compare.");
  } else {
    get_display().show_loading();
    job_.start(
        [project_path = workspace_.get_project_path().toStdString(), id_a = runs_[0].id, id_b = runs_[1].id, a = *a,
         b = *b](const Job&) {
          const Project project = Project::open(project_path);
          return heatmaps::compare_masks(load_layer_mask(project, id_a, a), load_layer_mask(project, id_b, b),
                                         {0, 0, a.row_count, a.column_count});
        },
        [this, layer = *layer](const heatmaps::MaskDifference& difference) { show_difference(difference, layer); },
        [this](const Failure& failure) { show_message("The masks cannot be compared: " + failure.message); });
  }
}

PromptPanel::PromptPanel(Workspace& workspace)
    : workspace_(workspace),
      prompt_edit_(new QLineEdit),
      max_tokens_spin_(new QSpinBox),
      generate_button_(new QPushButton("Generate")) {
  prompt_edit_->setObjectName("prompt");
  prompt_edit_->setPlaceholderText("Enter a prompt");
  max_tokens_spin_->setObjectName("prompt_tokens");
  max_tokens_spin_->setRange(1, kMaxNewTokens);
  max_tokens_spin_->setValue(engine::GenerationConfig{}.max_new_tokens);
  max_tokens_spin_->setSuffix(" tokens");
  max_tokens_spin_->setToolTip("Maximum number of new tokens per model");
  generate_button_->setObjectName("continue_prompt");
  generate_button_->setToolTip("Greedy decoding: each model selects its most likely token at every step");

  auto* controls = new QHBoxLayout;
  controls->addWidget(prompt_edit_, 1);
  controls->addWidget(max_tokens_spin_);
  controls->addWidget(generate_button_);
  auto* columns = new QGridLayout;
  for (int column = 0; Pane& pane : panes_) {
    pane = {new views::ElidedLabel, new QPlainTextEdit};
    pane.title->setFont(views::make_heading_font());
    pane.title->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
    pane.text->setObjectName(QString("continuation_%1").arg(column));
    pane.text->setReadOnly(true);
    columns->addWidget(pane.title, 0, column);
    columns->addWidget(pane.text, 1, column++);
  }
  auto* layout = new QVBoxLayout(this);
  layout->setContentsMargins(0, 4, 0, 0);
  layout->addLayout(controls);
  layout->addLayout(columns);

  connect(prompt_edit_, &QLineEdit::textChanged, this, &PromptPanel::update_controls);
  connect(prompt_edit_, &QLineEdit::returnPressed, generate_button_, &QPushButton::click);
  connect(generate_button_, &QPushButton::clicked, this, &PromptPanel::start_generation);
}

void PromptPanel::show_runs(const RunRecord& first, const RunRecord& second) {
  std::vector<std::string> ids;
  QStringList titles{"Reference"};
  if (has_final_weights(first) && first.id != second.id && first.model == second.model) {
    ids.push_back(first.id);
    titles.append("A: " + views::format_run_title(first));
  }
  if (has_final_weights(second)) {
    ids.push_back(second.id);
    titles.append("B: " + views::format_run_title(second));
  }
  const bool have_runs_changed = std::exchange(run_ids_, ids) != ids;
  for (int column = 0; column < std::ssize(panes_); ++column) {
    const Pane& pane = panes_.at(column);
    pane.title->setText(titles.value(column));
    pane.title->setVisible(column < titles.size());
    pane.text->setVisible(column < titles.size());
    if (have_runs_changed) pane.text->clear();
  }
  panes_.front().text->setPlaceholderText(ids.empty() ? "Generation requires a finished run with stored weights." : "");
  update_controls();
}

void PromptPanel::update_controls() {
  generate_button_->setEnabled(!run_ids_.empty() && !prompt_edit_->text().isEmpty());
}

void PromptPanel::start_generation() {
  const auto show_texts = [this, ids = run_ids_, prompt = prompt_edit_->text()](const engine::Continuations& texts) {
    if (ids != run_ids_) return;
    for (std::size_t column = 0; column < texts.size(); ++column) {
      show_continuation(*panes_.at(column).text, prompt, texts[column]);
    }
  };
  show_texts(engine::Continuations(run_ids_.size() + 1));
  const auto observer = [show_texts, &workspace = workspace_](const engine::Continuations& texts) {
    QMetaObject::invokeMethod(&workspace, [show_texts, texts] { show_texts(texts); });
  };
  workspace_.get_job_runner().submit(
      "Generating text",
      [observer, ids = run_ids_, project_path = workspace_.get_project_path().toStdString(),
       device = workspace_.get_device().toStdString(),
       generation_config = engine::GenerationConfig{.prompt = prompt_edit_->text().toStdString(),
                                                    .max_new_tokens = max_tokens_spin_->value()}](const Job& job) {
        return tasks::generate_text(project_path, ids, generation_config, device, job, observer);
      },
      [show_texts](const engine::Continuations& texts) {
        show_texts(texts);
        return QString("Generation finished.");
      });
}

ComparePage::ComparePage(Workspace& workspace)
    : workspace_(workspace),
      baseline_combo_(make_run_combo_box("compare_first", "The run to compare against")),
      selected_combo_(make_run_combo_box("compare_second", "The selected run")),
      settings_table_(new views::TableView("setting_differences", "Recipe differences")),
      metrics_table_(new views::TableView("compared_figures", "Metrics of both runs")),
      tabs_(new QTabWidget),
      layers_table_(new views::TableView("layer_changes", "Changes by layer")),
      mask_panel_(new MaskDifferencePanel(workspace)),
      token_view_(new views::TokenKlView),
      prompt_panel_(new PromptPanel(workspace)) {
  build_layout();
  connect(baseline_combo_, &QComboBox::activated, this, [this] {
    baseline_run_id_ = baseline_combo_->currentData().toString().toStdString();
    lazy_refresh_.request_refresh();
  });
  connect(selected_combo_, &QComboBox::activated, this, [this] {
    baseline_run_id_ = baseline_combo_->currentData().toString().toStdString();
    workspace_.select_run(selected_combo_->currentData().toString().toStdString());
  });
  connect(&workspace, &Workspace::runs_changed, &lazy_refresh_, &views::LazyRefresh::request_refresh);
  connect(&workspace.get_selection(), &views::Selection::run_changed, &lazy_refresh_,
          &views::LazyRefresh::request_refresh);
  connect(layers_table_, &views::TableView::row_selected, this, &ComparePage::select_layer);
  connect(layers_table_, &views::TableView::row_activated, this, [this] { tabs_->setCurrentWidget(mask_panel_); });
}

void ComparePage::build_layout() {
  layers_table_->set_placeholder("These runs have no layers in common.");
  error_label_->hide();
  tabs_->setObjectName("compare_tabs");
  tabs_->setDocumentMode(true);
  tabs_->addTab(layers_table_, "Layers");
  tabs_->addTab(mask_panel_, "Masks");
  tabs_->addTab(token_view_, "Text");
  tabs_->addTab(prompt_panel_, "Prompt");

  auto* summary = new QWidget;
  auto* tables_layout = new QHBoxLayout(summary);
  tables_layout->setContentsMargins({});
  tables_layout->addWidget(settings_table_, 1);
  tables_layout->addWidget(metrics_table_, 1);
  auto* splitter = new QSplitter(Qt::Vertical);
  splitter->setObjectName("compare_split");
  splitter->addWidget(summary);
  splitter->addWidget(tabs_);
  splitter->setStretchFactor(1, 1);
  splitter->setSizes({fontMetrics().height() * 21 / 2, 1});

  auto* runs_layout = new QHBoxLayout;
  runs_layout->addWidget(views::make_heading_label("A"));
  runs_layout->addWidget(baseline_combo_, 1);
  runs_layout->addWidget(views::make_heading_label("B"));
  runs_layout->addWidget(selected_combo_, 1);
  auto* layout = new QVBoxLayout(this);
  layout->setContentsMargins(6, 6, 6, 2);
  layout->addLayout(runs_layout);
  layout->addWidget(error_label_);
  layout->addWidget(splitter, 1);
}

const RunRecord& ComparePage::select_baseline_run(const RunRecord& second) const {
  const RunRecord* user_choice = workspace_.get_run_list().find_run(baseline_run_id_);
  if (user_choice && user_choice->kind == second.kind) return *user_choice;
  const RunRecord* nearest = &second;
  for (const RunRecord& run : workspace_.get_run_list().get_runs()) {
    if (run.model == second.model && run.id != second.id && (run.id < second.id || nearest == &second)) nearest = &run;
  }
  return *nearest;
}

void ComparePage::populate_run_combo_box(QComboBox& combo_box, const RunRecord& current) const {
  combo_box.clear();
  for (const RunRecord& run : workspace_.get_run_list().get_runs()) {
    if (run.kind != current.kind) continue;
    combo_box.addItem(
        QString("%1, %2, %3")
            .arg(views::format_run_title(run), views::get_model_title(run), views::format_creation_time(run)),
        views::to_qstring(run.id));
  }
  combo_box.setCurrentIndex(combo_box.findData(views::to_qstring(current.id)));
}

void ComparePage::update_comparison() {
  if (!workspace_.get_selection().get_run()) return;
  const RunRecord& second = *workspace_.get_selection().get_run();
  const RunRecord& first = select_baseline_run(second);
  if (std::exchange(compared_ids_, first.id + second.id) != first.id + second.id) show_comparison({});
  populate_run_combo_box(*baseline_combo_, first);
  populate_run_combo_box(*selected_combo_, second);
  settings_table_->set_placeholder(first.id == second.id
                                       ? "A and B are the same run. Change the recipe and run again, or "
                                         "choose another above."
                                       : "The recipes are the same.");
  metrics_table_->show_table(views::make_metrics_table(first, second));
  mask_panel_->show_runs(first, second);
  prompt_panel_->show_runs(first, second);
  for (QWidget* tab : std::initializer_list<QWidget*>{mask_panel_, token_view_, prompt_panel_}) {
    tabs_->setTabVisible(tabs_->indexOf(tab), second.kind == ModelKind::language);
  }
  workspace_.get_io_queue().post(
      kComparisonTag,
      [first, second, project_path = workspace_.get_project_path().toStdString()] {
        return compare_runs(Project::open(project_path), first, second);
      },
      [this](const RunComparison& comparison) { show_comparison(comparison); },
      [this](const Failure& failure) {
        show_comparison({});
        error_label_->setText("These runs cannot be compared: " + failure.message);
        error_label_->show();
      });
}

void ComparePage::show_comparison(const RunComparison& comparison) {
  error_label_->hide();
  layer_names_.clear();
  for (const LayerComparison& layer : comparison.layers) layer_names_.push_back(layer.second.name);
  settings_table_->show_table(views::make_settings_table(comparison));
  layers_table_->show_table(views::make_layer_comparison_table(comparison));
  token_view_->show_evaluation(comparison.evaluation);
}

void ComparePage::select_layer(int row) {
  const std::vector<LayerRecord>& layers = workspace_.get_selection().get_run()->layers;
  const auto found = std::ranges::find(layers, layer_names_[row], &LayerRecord::name);
  workspace_.get_selection().set_layer(static_cast<int>(found - layers.begin()));
}

}  // namespace espalier::gui
