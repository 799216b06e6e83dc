#include "views/overview/run_summary.h"

#include <QBoxLayout>
#include <QComboBox>
#include <QStringList>

#include <set>

#include "views/common/format.h"

namespace espalier::views {
namespace {

void set_card_value(MetricCard& card, double number, const QString& value, const QString& detail) {
  card.number = number;
  card.value_text = value;
  card.detail = detail;
}

MetricCard make_size_card(const RunRecord& run) {
  const QString format = run.recipe.method == Method::imported ? "imported file"
                         : run.recipe.runtime ? "export for " + to_qstring(to_string(*run.recipe.runtime))
                                              : "packed export";
  MetricCard card{"size", "Export size", "Size of the " + format + ", compared with the reference weights."};
  if (run.export_bytes > 0) {
    set_card_value(card, static_cast<double>(run.export_bytes), format_size(run.export_bytes),
                   "ref. " + format_size(run.reference_bytes));
  }
  return card;
}

QString format_metric_detail(const MetricInfo& metric, const MetricValue& value) {
  if (value.tail) return to_qstring(metric.tail_label) + ' ' + format_metric_value(metric, *value.tail);
  if (!value.reference) return metric.needs_experts ? "of selections" : "vs. reference";
  const QString reference = format_metric_value(metric, *value.reference);
  if (metric.unit != MetricUnit::perplexity) return "reference " + reference;
  return QString("ref. %1, %2").arg(reference, format_change(*value.reference, value.value));
}

/// `evaluation` may be null.
MetricCard make_quality_card(const MetricInfo& metric, const Evaluation* evaluation) {
  MetricCard card{to_qstring(metric.key), to_qstring(metric.label),
                  to_qstring(metric.help) + (metric.is_higher_better ? " Higher is better." : " Lower is better.")};
  if (evaluation == nullptr) return card;
  card.detail = "not measured";
  if (const std::optional<MetricValue> value = evaluation->find_metric(metric)) {
    set_card_value(card, value->value, format_metric_value(metric, value->value), format_metric_detail(metric, *value));
  }
  return card;
}

std::vector<MetricCard> make_llm_cost_cards(const RunRecord& run) {
  MetricCard sparsity{"run_sparsity", "Sparsity", "Fraction of the compressed layers' weights that are pruned."};
  MetricCard bits{"run_bits", "Bits/weight", "Storage per weight of the compressed layers."};
  if (!run.layers.empty()) {
    std::set<std::string_view> formats;
    for (const PlannedLayer& layer : run.plan.layers) {
      if (layer.config.quant_scheme) formats.insert(get_format_name(layer.config));
    }
    set_card_value(sparsity, run.get_mean_sparsity(), format_percent(run.get_mean_sparsity()),
                   format_count_with_noun(std::ssize(run.layers), "layer"));
    set_card_value(bits, run.get_mean_bits_per_weight(), format_number(run.get_mean_bits_per_weight()),
                   formats.empty()       ? "values and mask"
                   : formats.size() == 1 ? to_qstring(*formats.begin())
                                         : format_count_with_noun(std::ssize(formats), "format"));
  }
  return {sparsity, bits, make_size_card(run)};
}

std::vector<MetricCard> make_sam_cost_cards(const RunRecord& run, const RunDetail& detail) {
  MetricCard bit_operations{
      "bit_operations", "Bit operations",
      "Reduction in bit operations relative to fp32, over the linear layers and attention matmuls. This is "
      "the paper's theoretical speedup, not a measured latency in any runtime."};
  if (const double ratio = detail.bit_operation_ratio; ratio > 0) {
    set_card_value(bit_operations, ratio, format_number(ratio) + "×", "fewer, theoretical");
  }
  return {make_size_card(run), bit_operations};
}

}  // namespace

std::vector<MetricCard> make_metric_cards(const RunRecord& run, int protocol_index, const RunDetail& detail) {
  std::vector<MetricCard> cards;
  for (const MetricInfo* metric : get_metrics(get_evaluation_kind(run.kind))) {
    if (metric->has_card && (!metric->needs_experts || run.has_experts()))
      cards.push_back(make_quality_card(*metric, protocol_index < 0 ? nullptr : &run.evaluations[protocol_index]));
  }
  cards.append_range(run.kind == ModelKind::sam ? make_sam_cost_cards(run, detail) : make_llm_cost_cards(run));
  return cards;
}

QStringList get_run_remarks(const RunRecord& run) {
  QStringList remarks;
  if (run.kind == ModelKind::sam) {
    remarks.append(run.recipe.runtime == Runtime::onnx
                       ? "Deployable: this run can be exported to ONNX."
                       : "Simulated: fake quantization in float. Select the onnx runtime for an exportable run.");
  }
  const bool has_several_formats =
      run.plan.lm_head.quant_scheme || run.recipe.allocates_formats() || run.recipe.method == Method::imported;
  if (has_several_formats && run.plan.is_final)
    remarks.append("Weight formats: " + to_qstring(describe_formats(run.plan)) + '.');
  for (const SpeedMeasurement& speed : run.speed_measurements)
    remarks.append("Measured " + to_qstring(format_speed(speed)) + '.');
  if (!run.has_weights) remarks.append("The weights were not kept, so this run cannot be exported or evaluated again.");
  return remarks;
}

class MetricCardWidget : public QFrame {
 public:
  MetricCardWidget() {
    setFrameShape(QFrame::StyledPanel);
    setBackgroundRole(QPalette::Base);
    setAutoFillBackground(true);
    detail_->setForegroundRole(QPalette::PlaceholderText);
    auto* layout = new QVBoxLayout(this);
    layout->setContentsMargins(8, 5, 6, 5);
    layout->setSpacing(0);
    layout->addWidget(title_);
    layout->addWidget(value_);
    layout->addWidget(detail_);
  }

  void show_card(const MetricCard& card) {
    setToolTip(escape_tooltip(card.help));
    title_->setText(card.title);
    value_->setObjectName(card.name);
    value_->setText(card.value_text);
    detail_->setObjectName(card.name + "_detail");
    detail_->setText(card.detail);
  }

 private:
  QLabel* title_ = new ElidedLabel;
  QLabel* value_ = make_heading_label({}, 1.6);
  QLabel* detail_ = new ElidedLabel;
};

RunSummary::RunSummary(const Selection& selection) : selection_(selection), protocol_selector_(new QComboBox) {
  title_->setFont(make_heading_font(1.25));
  title_->setObjectName("run_title");
  subtitle_->setForegroundRole(QPalette::PlaceholderText);
  subtitle_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
  notes_->setObjectName("run_notes");
  failure_->setObjectName("failure");
  caveat_->setObjectName("caveat");
  remarks_->setObjectName("remarks");
  remarks_->setWordWrap(true);
  protocol_selector_->setObjectName("evaluations");
  protocol_selector_->setSizeAdjustPolicy(QComboBox::AdjustToContents);
  protocol_selector_->setMaximumWidth(340);

  auto* heading = new QHBoxLayout;
  heading->setSpacing(12);
  heading->addWidget(title_);
  heading->addWidget(subtitle_, 1);
  auto* cards = new QHBoxLayout;
  // A run with experts has the most cards.
  cards_.resize(make_metric_cards({.plan = {{PlannedLayer{.expert_index = 0}}}}, -1, {}).size());
  for (MetricCardWidget*& card : cards_) {
    card = new MetricCardWidget;
    cards->addWidget(card);
  }
  auto* protocol = new QHBoxLayout;
  protocol->addWidget(protocol_label_);
  protocol->addWidget(protocol_selector_);
  protocol->addWidget(caveat_, 1);

  auto* layout = new QVBoxLayout(this);
  layout->setContentsMargins({});
  layout->setSpacing(5);
  layout->addLayout(heading);
  layout->addWidget(notes_);
  layout->addWidget(failure_);
  layout->addLayout(cards);
  layout->addLayout(protocol);
  layout->addWidget(remarks_);

  connect(&selection, &Selection::run_changed, this, &RunSummary::show_run);
  connect(protocol_selector_, &QComboBox::currentIndexChanged, this, [this] {
    show_metrics();
    emit protocol_changed();
  });
}

int RunSummary::get_protocol_index() const {
  return protocol_selector_->currentIndex();
}

void RunSummary::show_detail(const RunDetail& detail) {
  detail_ = detail;
  show_metrics();
}

void RunSummary::show_run() {
  const RunRecord* run = selection_.get_run();
  if (!run) return;
  if (run->id != last_run_id_) detail_ = {};
  title_->show_text(format_run_title(*run));
  QStringList subtitle_parts{run->name.empty() ? QString() : to_qstring(format_recipe(run->recipe)),
                             get_model_title(*run)};
  if (!run->device.empty())
    subtitle_parts.append(format_duration(run->compress_seconds) + " on " + to_qstring(run->device));
  subtitle_parts.removeAll(QString());
  subtitle_->show_text(subtitle_parts.join("  ·  "));
  notes_->show_text(to_qstring(run->notes).simplified());
  notes_->setVisible(!run->notes.empty());
  failure_->setText("This run failed: " + to_qstring(run->failure_reason));
  failure_->setVisible(run->state == RunState::failed);
  remarks_->setText(get_run_remarks(*run).join(' '));
  remarks_->setVisible(!remarks_->text().isEmpty());
  populate_protocols(*run);
  show_metrics();
}

void RunSummary::populate_protocols(const RunRecord& run) {
  const std::vector<EvalProtocol> protocols = get_protocols(run);
  // Select a newly added evaluation of this run. Otherwise keep the selected protocol, so that runs are comparable.
  const bool has_new_evaluation =
      std::exchange(last_run_id_, run.id) == run.id && std::ssize(protocols) > protocol_selector_->count();
  const QVariant selected_key = has_new_evaluation ? protocols.back().key : protocol_selector_->currentData();

  const QSignalBlocker blocker(protocol_selector_);
  protocol_selector_->clear();
  for (const EvalProtocol& protocol : protocols) protocol_selector_->addItem(protocol.title, protocol.key);
  if (const int index = protocol_selector_->findData(selected_key); index >= 0)
    protocol_selector_->setCurrentIndex(index);
  protocol_selector_->setVisible(!protocols.empty());
  protocol_label_->setVisible(!protocols.empty());
}

void RunSummary::show_metrics() {
  const RunRecord* run = selection_.get_run();
  if (!run) return;
  const std::vector<MetricCard> cards = make_metric_cards(*run, get_protocol_index(), detail_);
  for (std::size_t index = 0; index < cards_.size(); ++index) {
    cards_[index]->setVisible(index < cards.size());
    cards_[index]->show_card(index < cards.size() ? cards[index] : MetricCard{});
  }
  if (get_protocol_index() < 0) {
    caveat_->show_text(run->state == RunState::done ? "Not evaluated yet. Use Run > Evaluate."
                                                    : "The run is evaluated after its last block is finished.");
    return;
  }
  const EvalProtocol current_protocol = get_protocols(*run).at(get_protocol_index());
  caveat_->show_text(current_protocol.caveat);
  protocol_selector_->setToolTip(escape_tooltip(current_protocol.help));
}

}  // namespace espalier::views
