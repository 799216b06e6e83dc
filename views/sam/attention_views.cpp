#include "views/sam/attention_views.h"

#include <QBoxLayout>
#include <QDoubleSpinBox>
#include <QPushButton>
#include <algorithm>
#include <utility>

#include "views/common/widgets.h"
#include "views/sam/attention_plots.h"
#include "views/sam/color_legend.h"
#include "views/sam/key_plots.h"
#include "views/sam/module_tables.h"

namespace espalier::views {
namespace {

Cell make_error_cell(const AttentionRecord& attention) {
  const auto selected = std::ranges::find(attention.tau_candidates, attention.tau, &TauCandidate::tau);
  return selected == attention.tau_candidates.end() ? Cell{} : make_number_cell(selected->error);
}

}  // namespace

AttentionView::AttentionView(Selection& selection) : kinds_plot_(new SoftmaxDistributionPlot) {
  auto* levels_plot = new SoftmaxLevelsPlot;
  auto* tau_plot = new TauErrorPlot;
  list_ = new AttentionList("softmaxes", "Softmax quantizers", selection,
                            [levels_plot, tau_plot](const AttentionRecord& attention) {
                              levels_plot->show_attention(attention);
                              tau_plot->show_attention(attention);
                            });

  auto* top_row = new QHBoxLayout;
  top_row->addWidget(list_);
  top_row->addWidget(kinds_plot_, 1);
  auto* bottom_row = new QHBoxLayout;
  bottom_row->addWidget(levels_plot, 3);
  bottom_row->addWidget(tau_plot, 2);
  auto* layout = new QVBoxLayout(this);
  layout->addLayout(top_row, 1);
  layout->addLayout(bottom_row, 1);
}

void AttentionView::show_statistics(const QuantizerStatistics& statistics) {
  kinds_plot_->show_attentions(statistics.attentions);
  list_->set_attentions(statistics.attentions);
  Table table{.columns = {{"Bits", "Bit width of the softmax output. 16 means float."},
                          {"τ", "AGQ levels per power of two."},
                          {"Output error", "Relative error of A V with the selected τ."}}};
  for (const AttentionRecord& attention : statistics.attentions) {
    table.rows.push_back({make_number_cell(attention.bits),
                          attention.tau > 0 ? make_number_cell(attention.tau) : Cell{"none"},
                          make_error_cell(attention)});
  }
  table.add_bars(static_cast<int>(table.columns.size()) - 1);
  list_->show_metrics(std::move(table));
}

KeysView::KeysView(Selection& selection)
    : list_(new AttentionList("verdicts", "Key bimodality", selection,
                              [this](const AttentionRecord& attention) { show_attention(attention); })),
      density_plot_(new KeyDensityPlot(
          [this](const PeakThresholds& thresholds, bool is_new) { edit_thresholds(thresholds, is_new); })),
      keys_plot_(new FoldingPlot("Keys")),
      queries_plot_(new FoldingPlot("Queries")),
      bimodal_count_label_(make_heading_label()),
      height_(new QDoubleSpinBox),
      distance_(new QSpinBox) {
  bimodal_count_label_->setObjectName("bimodal_tally");
  keys_plot_->setObjectName("key_channels");
  queries_plot_->setObjectName("query_channels");

  auto* top_row = new QHBoxLayout;
  top_row->addWidget(list_);
  top_row->addWidget(density_plot_, 1);
  auto* bottom_row = new QHBoxLayout;
  bottom_row->addWidget(keys_plot_, 1);
  bottom_row->addWidget(queries_plot_, 1);
  auto* layout = new QVBoxLayout(this);
  layout->addLayout(make_controls());
  layout->addLayout(top_row, 9);
  layout->addLayout(bottom_row, 10);
  layout->addWidget(new ColorLegend([this] {
    return std::vector<ColorLegend::Entry>{{"Channel with a positive mean", get_palette_series_color(0, palette())},
                                           {"Negative mean", get_palette_series_color(1, palette())},
                                           {"Quantization levels", palette().placeholderText().color()}};
  }));
}

QLayout* KeysView::make_controls() {
  height_->setObjectName("keys_peak_height");
  height_->setDecimals(4);
  height_->setRange(0, 1);
  height_->setSingleStep(0.001);
  distance_->setObjectName("keys_peak_distance");
  distance_->setRange(1, Density::kPointCount - 1);
  auto* reset = new QPushButton("Reset");
  reset->setObjectName("reset_thresholds");
  reset->setToolTip("Restore the default thresholds of PTQ4SAM.");

  auto* row = new QHBoxLayout;
  row->addWidget(bimodal_count_label_, 1);
  const auto add_spin_box = [&](const QString& title, QAbstractSpinBox* spin_box, const QString& help) {
    spin_box->setLocale(QLocale::c());
    spin_box->setKeyboardTracking(false);
    spin_box->setAccessibleName(title);
    spin_box->setToolTip(escape_tooltip(help));
    row->addWidget(make_plain_label(title));
    row->addWidget(spin_box);
  };
  add_spin_box("Peak height", height_,
               "Minimum peak height, as a fraction of the sum of the density values. You can also drag the line.");
  add_spin_box(
      "Distance", distance_,
      "Minimum distance from a higher peak, in units of 1/127 of the range. You can also drag the band's edge.");
  row->addWidget(reset);

  connect(height_, &QDoubleSpinBox::valueChanged, this,
          [this](double value) { edit_thresholds({value, thresholds_.distance}, false); });
  connect(distance_, &QSpinBox::valueChanged, this,
          [this](int value) { edit_thresholds({thresholds_.height, value}, false); });
  connect(reset, &QPushButton::clicked, this,
          [this] { edit_thresholds({SamSettings{}.peak_height, SamSettings{}.peak_distance}, true); });
  return row;
}

void KeysView::show_statistics(const QuantizerStatistics& statistics) {
  list_->set_attentions(statistics.attentions);
  classify_keys();
}

void KeysView::show_attention(const AttentionRecord& attention) {
  density_plot_->show_density(get_attention_title(attention), attention.keys_before.density);
  keys_plot_->show_distributions(attention.keys_before, attention.keys_after, attention.is_transformed);
  queries_plot_->show_distributions(attention.queries_before, attention.queries_after, attention.is_transformed);
}

void KeysView::edit_thresholds(const PeakThresholds& thresholds, bool is_new_undo_step) {
  set_thresholds(thresholds);
  emit thresholds_edited(thresholds, is_new_undo_step);
}

void KeysView::set_thresholds(const PeakThresholds& thresholds) {
  thresholds_ = thresholds;
  const QSignalBlocker height_blocker(height_);
  const QSignalBlocker distance_blocker(distance_);
  height_->setValue(thresholds.height);
  distance_->setValue(thresholds.distance);
  density_plot_->set_thresholds(thresholds);
  classify_keys();
}

void KeysView::classify_keys() {
  Table table{.columns = {{"Peaks", "Number of peaks that pass both thresholds."},
                          {"Bimodal", "Whether the key density has exactly two peaks."},
                          {"Folded", "Whether this run folded BIG's signs or the refined method's balancing scales."}}};
  const auto make_bool_cell = [](bool flag) { return Cell{.text = flag ? "yes" : "no", .sort_key = flag ? 1 : 0}; };
  int bimodal_count = 0;
  for (const AttentionRecord& attention : list_->get_attentions()) {
    const Density& density = attention.keys_before.density;
    const std::size_t peak_count = find_peaks(density, thresholds_.height, thresholds_.distance).size();
    const bool has_bimodal_keys = is_bimodal(density, thresholds_.height, thresholds_.distance);
    Cell bimodal_cell = make_bool_cell(has_bimodal_keys);
    bimodal_cell.is_bold = has_bimodal_keys;
    if (has_bimodal_keys) ++bimodal_count;
    table.rows.push_back(
        {make_number_cell(static_cast<double>(peak_count)), bimodal_cell, make_bool_cell(attention.is_transformed)});
  }
  bimodal_count_label_->setText(QString("Bimodal keys: %1 of %2 attentions").arg(bimodal_count).arg(table.rows.size()));
  list_->show_metrics(std::move(table));
}

}  // namespace espalier::views
