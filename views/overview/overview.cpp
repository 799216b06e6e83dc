#include "views/overview/overview.h"

#include <QAction>
#include <QBoxLayout>
#include <QComboBox>
#include <QLineEdit>
#include <QSplitter>
#include <QTabWidget>
#include <QToolButton>

#include <map>

#include "views/common/format.h"
#include "views/common/table.h"
#include "views/overview/block_error_plot.h"
#include "views/overview/run_summary.h"
#include "views/overview/size_curve_plot.h"

namespace espalier::views {
namespace {

constexpr double kHalfPrecisionBits = 16;
// Float32 rounding of the damping must not be reported as an increase.
constexpr double kDampingTolerance = 1.001;

Cell make_damping_cell(double damping, double requested_damping) {
  const bool is_raised = damping > requested_damping * kDampingTolerance;
  return {.text = (is_raised ? "raised to " : "") + format_number(damping), .number = damping, .is_bold = is_raised};
}

enum Tab { layers_tab, ablation_tab, quantizers_tab, experts_tab, size_tab };

constexpr int kMinPlotHeight = 140;
constexpr int kMinTableHeight = 170;

}  // namespace

Table make_layer_table(const RunRecord& run) {
  enum ColumnIndex { name, shape, relative_error, error, sparsity, bits };
  Table table{{
      {"Layer", "The linear module. Double-click a row to open its heatmaps.", true},
      {"Shape", "Output features × input features."},
      {"Relative error", "Error divided by the layer's squared output, which is comparable across layers."},
      {"Error", "Squared output error per calibration token; equals the sum of the OBS error heatmap."},
      {"Sparsity", "Fraction of the weights that are pruned."},
      {"Bits", "Bits of storage per weight."},
      {"Format", "The weight format.", true},
      {"Damping",
       "Value added to the Hessian's diagonal, as a fraction of the diagonal's mean. It is raised if the Cholesky "
       "factorization fails; more, or more diverse, calibration data helps."},
  }};
  std::map<std::string_view, std::string_view> formats;
  for (const PlannedLayer& layer : run.plan.layers)
    formats[layer.module] = layer.config.quant_scheme ? get_format_name(layer.config) : "";
  for (const LayerRecord& layer : run.layers) {
    table.rows.push_back(
        {{.text = to_qstring(layer.name), .sort_key = table.rows.size()},
         {.text = format_shape(layer.row_count, layer.column_count), .sort_key = layer.row_count * layer.column_count},
         make_number_cell(layer.relative_error),
         make_number_cell(layer.error),
         make_percent_cell(layer.sparsity),
         make_number_cell(layer.bits_per_weight),
         {.text = to_qstring(formats[layer.name])},
         layer.is_removed ? Cell{.text = "removed"} : make_damping_cell(layer.damping, run.recipe.damping)});
  }
  table.add_bars(relative_error);
  table.add_bars(error);
  table.add_bars(sparsity, 1);
  table.add_bars(bits, kHalfPrecisionBits);
  return table;
}

Table make_ablation_table(const RunRecord& run) {
  constexpr int kRecoveredColumn = 1;
  Table table{{
      {"Restored",
       "The block, or projection in every block, restored to reference weights. Double-click to open its worst layer.",
       true},
      {"KL recovered", "Decrease in mean KL when only this part is restored, in nats per token."},
      {"Fraction of KL", "The parts overlap and interact, so the fractions do not sum to 100%."},
      {"Remaining KL", "Mean KL with this part restored."},
  }};
  for (const Ablation& ablation : run.ablations) {
    const QString name = ablation.block_index >= 0 ? QString("block %1").arg(ablation.block_index)
                                                   : "every " + to_qstring(ablation.projection);
    table.rows.push_back({{name},
                          make_number_cell(ablation.kl_recovered),
                          ablation.kl > 0 ? make_percent_cell(ablation.kl_recovered / ablation.kl) : Cell{},
                          make_number_cell(ablation.kl - ablation.kl_recovered)});
  }
  table.add_bars(kRecoveredColumn);
  return table;
}

int find_worst_layer(const RunRecord& run, const Ablation& ablation) {
  int worst_index = -1;
  for (int index = 0; index < std::ssize(run.layers); ++index) {
    const LayerRecord& layer = run.layers[index];
    const bool is_ablated = layer.block_index == ablation.block_index || layer.projection == ablation.projection;
    if (is_ablated && (worst_index < 0 || layer.relative_error > run.layers[worst_index].relative_error))
      worst_index = index;
  }
  return worst_index;
}

Overview::Overview(Selection& selection, QAction& run_ablation, QWidget* quantizers)
    : selection_(selection),
      summary_(new RunSummary(selection)),
      block_errors_(new BlockErrorPlot),
      size_curve_(new SizeCurvePlot([this](std::int64_t bytes) { emit size_selected(bytes); })),
      tables_(new QTabWidget),
      layer_table_(new TableView("layers", "Layers")),
      ablation_table_(new TableView("damage", "Ablation")) {
  tables_->setObjectName("overview_tables");
  tables_->setDocumentMode(true);
  add_layer_table();
  add_ablation_table(run_ablation);
  tables_->addTab(quantizers, "Quantizers");
  add_expert_map();
  tables_->addTab(size_curve_, "Size");
  block_errors_->setMinimumHeight(kMinPlotHeight);
  tables_->setMinimumHeight(kMinTableHeight);
  auto* splitter = new QSplitter(Qt::Vertical);
  splitter->setObjectName("overview_split");
  splitter->addWidget(block_errors_);
  splitter->addWidget(tables_);
  splitter->setSizes({2000, 3000});
  // Ignore the splitter's size hint, which would make the page scroll even when the content fits.
  splitter->setSizePolicy(QSizePolicy::Preferred, QSizePolicy::Ignored);
  splitter->setMinimumHeight(kMinPlotHeight + kMinTableHeight + splitter->handleWidth());

  auto* page = new QWidget;
  auto* layout = new QVBoxLayout(page);
  layout->setContentsMargins(6, 6, 6, 2);
  layout->addWidget(summary_);
  layout->addLayout(make_layer_grid(LayerGrid::Rows::projections));
  layout->addWidget(splitter, 1);
  setWidget(page);
  setWidgetResizable(true);
  setFrameShape(QFrame::NoFrame);

  connect(&selection, &Selection::run_changed, &refresh_, &LazyRefresh::request_refresh);
  connect(summary_, &RunSummary::protocol_changed, this, &Overview::detail_requested);
}

QLayout* Overview::make_layer_grid(LayerGrid::Rows rows) {
  auto* grid = new LayerGrid(selection_, rows);
  auto* color_mode = new QComboBox;
  color_mode->setObjectName(grid->objectName() + "_coloring");
  color_mode->setToolTip("Metric used to color the cells");
  color_mode->setFont(make_heading_font());
  color_mode->addItems(grid->get_color_mode_titles());
  connect(color_mode, &QComboBox::currentIndexChanged, grid, &LayerGrid::set_color_mode);
  connect(grid, &LayerGrid::layer_activated, this, &Overview::layer_activated);
  connect(grid, &LayerGrid::experts_activated, this, [this] {
    tables_->setCurrentIndex(experts_tab);
    ensureWidgetVisible(tables_);
  });

  // The combo box covers the grid's painted title, which is visible only in exported figures.
  auto* layout = new QGridLayout;
  layout->addWidget(grid, 0, 0);
  layout->addWidget(color_mode, 0, 0, Qt::AlignTop | Qt::AlignLeft);
  return layout;
}

void Overview::add_expert_map() {
  auto* page = new QWidget;
  auto* layout = new QVBoxLayout(page);
  layout->setContentsMargins(0, 4, 0, 0);
  layout->addLayout(make_layer_grid(LayerGrid::Rows::experts));
  layout->addStretch();
  auto* scroll_area = new QScrollArea;
  scroll_area->setWidget(page);
  scroll_area->setWidgetResizable(true);
  scroll_area->setFrameShape(QFrame::NoFrame);
  tables_->addTab(scroll_area, "Experts");
  // The map and the size curve need the height of the plot.
  connect(tables_, &QTabWidget::currentChanged, block_errors_,
          [this](int tab) { block_errors_->setVisible(tab != experts_tab && tab != size_tab); });
}

void Overview::add_layer_table() {
  auto* filter = new QLineEdit;
  filter->setObjectName("layer_filter");
  filter->setPlaceholderText("Filter, such as 3.*proj");
  filter->setClearButtonEnabled(true);
  filter->setFixedWidth(200);
  layer_table_->set_placeholder("Layers appear here as they finish.");
  tables_->addTab(layer_table_, "Layers");
  // QTabWidget sizes a corner widget by its size hint and ignores its minimum width, so wrap `filter`.
  auto* corner = new QWidget;
  (new QHBoxLayout(corner))->addWidget(filter);
  corner->layout()->setContentsMargins({});
  tables_->setCornerWidget(corner);

  const auto show_selected = [this] { layer_table_->highlight_row(selection_.get_layer_index()); };
  connect(tables_, &QTabWidget::currentChanged, filter, [filter](int tab) { filter->setVisible(tab == layers_tab); });
  connect(filter, &QLineEdit::textChanged, layer_table_, [this, show_selected](const QString& pattern) {
    layer_table_->set_filter(pattern.trimmed());
    show_selected();
  });
  connect(&selection_, &Selection::layer_changed, layer_table_, show_selected);
  connect(layer_table_, &TableView::row_selected, &selection_, &Selection::set_layer);
  connect(layer_table_, &TableView::row_activated, this, &Overview::layer_activated);
}

void Overview::add_ablation_table(QAction& run_ablation) {
  auto* button = new QToolButton;
  button->setObjectName("find_damage_button");
  button->setDefaultAction(&run_ablation);
  button->setToolButtonStyle(Qt::ToolButtonTextBesideIcon);
  auto* explanation = new ElidedLabel;
  explanation->show_text(
      "Restores the reference weights of each block, then of each projection type, and ranks them by KL recovered.");
  ablation_table_->set_placeholder(
      "No ablation results yet. An ablation runs one short evaluation per block and projection type.");

  auto* page = new QWidget;
  auto* layout = new QGridLayout(page);
  layout->setContentsMargins(0, 4, 0, 0);
  layout->addWidget(button, 0, 0);
  layout->addWidget(explanation, 0, 1);
  layout->addWidget(ablation_table_, 1, 0, 1, 2);
  layout->setColumnStretch(1, 1);
  tables_->addTab(page, "Ablation");

  connect(&run_ablation, &QAction::triggered, this, [this] { tables_->setCurrentIndex(ablation_tab); });
  connect(ablation_table_, &TableView::row_selected, this, [this](int row) {
    const RunRecord& run = *selection_.get_run();
    if (row < std::ssize(run.ablations)) selection_.set_layer(find_worst_layer(run, run.ablations[row]));
  });
  connect(ablation_table_, &TableView::row_activated, this, &Overview::layer_activated);
}

int Overview::get_protocol_index() const {
  return summary_->get_protocol_index();
}

void Overview::show_run() {
  const RunRecord* run = selection_.get_run();
  if (!run) return;
  layer_table_->show_table(make_layer_table(*run));
  if (layer_table_->selectionModel()->selection().isEmpty()) layer_table_->highlight_row(selection_.get_layer_index());
  ablation_table_->show_table(make_ablation_table(*run));
  tables_->setTabVisible(ablation_tab, run->kind == ModelKind::language);
  tables_->setTabVisible(quantizers_tab, run->kind == ModelKind::sam);
  tables_->setTabVisible(experts_tab, run->has_experts());
  tables_->setTabVisible(size_tab, run->recipe.allocates_formats());
  if (run->recipe.allocates_formats() && run->layers.empty()) tables_->setCurrentIndex(size_tab);
  if (std::exchange(shown_run_id_, run->id) != run->id) block_errors_->show_run(*run, {});
  emit detail_requested();
}

void Overview::show_detail(const RunDetail& detail) {
  if (!selection_.get_run()) return;
  summary_->show_detail(detail);
  size_curve_->show_curve(detail.size_curve, selection_.get_run()->recipe.file_size_limit.value_or(0));
  block_errors_->show_run(*selection_.get_run(), detail);
}

}  // namespace espalier::views
