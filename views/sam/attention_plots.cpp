#include "views/sam/attention_plots.h"

#include <algorithm>
#include <cmath>

#include "views/common/colors.h"
#include "views/common/format.h"
#include "views/sam/module_tables.h"

namespace espalier::views {
namespace {

constexpr int kKindCount = 4;
constexpr int kMaxDrawnBits = 8;
// The x axis omits the lower tail that holds less than this fraction of the values.
constexpr double kHiddenTailFraction = 0.001;

double get_bin_upper_edge(std::size_t bin) {
  return std::exp2(-static_cast<double>(bin) / AttentionRecord::kBinsPerLog2);
}

/// Returns the nonzero quantization levels in descending order. Empty if the softmax is not quantized.
std::vector<double> compute_softmax_levels(const AttentionRecord& attention) {
  std::vector<double> levels;
  if (attention.bits < 1 || attention.bits > kMaxDrawnBits) return levels;
  const int count = (1 << attention.bits) - 1;
  for (int code = 0; code < count; ++code) {
    const double exponent = -static_cast<double>(code) / std::max(attention.tau, 1);
    levels.push_back(attention.scale * (attention.tau > 0 ? std::exp2(exponent) : count - code));
  }
  return levels;
}

std::size_t count_visible_bins(const std::vector<float>& fractions) {
  std::size_t count = fractions.size();
  for (double tail_fraction = 0; count > 1 && tail_fraction + fractions[count - 1] < kHiddenTailFraction; --count)
    tail_fraction += fractions[count - 1];
  return count;
}

void set_histogram_data(QCPGraph& graph, const std::vector<float>& fractions) {
  QVector<double> edges;
  QVector<double> percents;
  for (std::size_t bin = 0; bin < fractions.size(); ++bin) {
    edges.append(get_bin_upper_edge(bin + 1));
    percents.append(100.0 * fractions[bin]);
  }
  edges.append(1);
  percents.append(0);
  graph.setLineStyle(QCPGraph::lsStepLeft);
  graph.setData(edges, percents);
}

void configure_axes(Plot& plot) {
  set_logarithmic(*plot.xAxis, true);
  plot.xAxis->setNumberFormat("eb");
  plot.xAxis->setNumberPrecision(0);
  plot.yAxis->setLabel("Fraction of values (%)");
}

void fit_axes(Plot& plot, const AttentionRecord& attention, double x_min) {
  plot.xAxis->setLabel(attention.is_relative_to_row_max ? "Probability / row maximum" : "Probability");
  plot.xAxis->setRange(std::min(x_min, 0.1), 1.3);
  plot.yAxis->rescale(true);
  plot.yAxis->setRange(0, 1.1 * plot.yAxis->range().upper);
  plot.replot(QCustomPlot::rpQueuedReplot);
}

std::vector<float> compute_mean_histogram(const std::vector<AttentionRecord>& attentions, AttentionKind kind) {
  const auto count = static_cast<float>(std::ranges::count(attentions, kind, &AttentionRecord::kind));
  std::vector<float> means;
  for (const AttentionRecord& attention : attentions) {
    if (attention.kind != kind) continue;
    means.resize(std::max(means.size(), attention.probability_histogram.size()));
    for (std::size_t bin = 0; bin < attention.probability_histogram.size(); ++bin) {
      means[bin] += attention.probability_histogram[bin] / count;
    }
  }
  return means;
}

QString describe_levels(const AttentionRecord& attention, const std::vector<double>& levels) {
  if (levels.empty()) return "The softmax output is not quantized.";
  double tail_fraction = 0;
  for (std::size_t bin = 0; bin < attention.probability_histogram.size(); ++bin) {
    if (get_bin_upper_edge(bin) <= levels.back()) tail_fraction += attention.probability_histogram[bin];
  }
  const QString level_kind = attention.tau > 0 ? QString("AGQ levels, τ = %1").arg(attention.tau) : "uniform levels";
  return QString("Lines: %1 %2. %3 of values are below the lowest level.")
      .arg(levels.size())
      .arg(level_kind, format_percent(tail_fraction));
}

}  // namespace

LevelLines::LevelLines(QCPAxis& axis) : QCPLayerable(axis.parentPlot(), "grid"), axis_(axis) {}

void LevelLines::draw(QCPPainter* painter) {
  // Levels closer than this would merge into a solid area, so they are drawn as a translucent band.
  constexpr double kMinGapPixels = 3;
  const QRectF area = clipRect();
  const auto make_span_rect = [&](double from, double to) {
    return axis_.orientation() == Qt::Horizontal ? QRectF(QPointF(from, area.top()), QPointF(to, area.bottom()))
                                                 : QRectF(QPointF(area.left(), from), QPointF(area.right(), to));
  };
  painter->setPen(QPen(make_translucent(color_, 0.4F), 0));
  for (std::size_t i = 0; i < levels_.size(); ++i) {
    const double pixel = axis_.coordToPixel(levels_[i]);
    const bool is_last = i + 1 == levels_.size();
    const double next_pixel = is_last ? HUGE_VAL : axis_.coordToPixel(levels_[i + 1]);
    if (std::abs(next_pixel - pixel) < kMinGapPixels) {
      painter->fillRect(make_span_rect(std::round(pixel), std::round(next_pixel)).normalized(),
                        make_translucent(color_, 0.14F));
    } else {
      painter->drawLine(QLineF(make_span_rect(pixel, pixel).topLeft(), make_span_rect(pixel, pixel).bottomRight()));
    }
  }
}

SoftmaxDistributionPlot::SoftmaxDistributionPlot() : Plot("Softmax output by attention type") {
  setObjectName("softmax_kinds");
  configure_axes(*this);
  for (int kind = 0; kind < kKindCount; ++kind)
    addGraph()->setName(get_attention_kind_name(static_cast<AttentionKind>(kind)));
  legend->setVisible(true);
  legend->setRowSpacing(0);
  legend->setIconSize(18, 10);
  axisRect()->insetLayout()->setInsetAlignment(0, Qt::AlignTop | Qt::AlignLeft);
}

void SoftmaxDistributionPlot::apply_palette() {
  Plot::apply_palette();
  for (int kind = 0; kind < kKindCount; ++kind) {
    graph(kind)->setPen(QPen(get_series_color(kind), 1.5));
    graph(kind)->setBrush(make_translucent(get_series_color(kind), 0.12F));
  }
}

void SoftmaxDistributionPlot::show_attentions(const std::vector<AttentionRecord>& attentions) {
  if (attentions.empty()) return;
  std::size_t bin_count = 0;
  for (int kind = 0; kind < kKindCount; ++kind) {
    const std::vector<float> fractions = compute_mean_histogram(attentions, static_cast<AttentionKind>(kind));
    set_histogram_data(*graph(kind), fractions);
    bin_count = std::max(bin_count, count_visible_bins(fractions));
  }
  fit_axes(*this, attentions.front(), get_bin_upper_edge(bin_count));
}

SoftmaxLevelsPlot::SoftmaxLevelsPlot()
    : Plot("Levels"), level_lines_(new LevelLines(*xAxis)), caption_(new QCPTextElement(this, {}, font())) {
  setObjectName("softmax_levels");
  configure_axes(*this);
  addGraph();
  xAxis->grid()->setVisible(false);
  caption_->setTextFlags(Qt::AlignLeft | Qt::AlignVCenter);
  caption_->setMargins({8, 2, 0, 0});
  get_body_layout().setRowSpacing(0);
  get_body_layout().insertRow(0);
  get_body_layout().addElement(0, 0, caption_);
}

void SoftmaxLevelsPlot::apply_palette() {
  Plot::apply_palette();
  const QColor color = get_series_color(static_cast<int>(kind_));
  graph(0)->setPen(QPen(color, 1.5));
  graph(0)->setBrush(make_translucent(color));
  level_lines_->set_color(get_text_color());
  caption_->setTextColor(get_text_color());
}

void SoftmaxLevelsPlot::show_attention(const AttentionRecord& attention) {
  set_title(get_attention_title(attention) + ": softmax output");
  kind_ = attention.kind;
  apply_palette();
  const std::vector<double> levels = compute_softmax_levels(attention);
  level_lines_->set_levels(levels);
  caption_->setText(describe_levels(attention, levels));
  setAccessibleDescription(caption_->text());
  set_histogram_data(*graph(0), attention.probability_histogram);
  // Limit the range, because levels far below all values would compress the histogram.
  const double lowest_value = get_bin_upper_edge(count_visible_bins(attention.probability_histogram));
  const double lowest_level = levels.empty() ? lowest_value : levels.back() / 2;
  fit_axes(*this, attention, std::clamp(lowest_level, lowest_value / 1000, lowest_value));
}

TauErrorPlot::TauErrorPlot() : Plot("Output error for each τ") {
  setObjectName("tau_errors");
  xAxis->setLabel("τ, levels per power of two");
  yAxis->setLabel("Relative error of A V");
  xAxis->grid()->setVisible(false);
  xAxis->setSubTicks(false);
}

void TauErrorPlot::apply_palette() {
  Plot::apply_palette();
  for (QCPBars* bars : {candidate_bars_, selected_bar_}) bars->setPen(Qt::NoPen);
  candidate_bars_->setBrush(make_translucent(get_text_color()));
  selected_bar_->setBrush(palette().highlight());
  for (auto* label : findChildren<QCPItemText*>()) label->setColor(get_text_color());
}

void TauErrorPlot::show_attention(const AttentionRecord& attention) {
  clearItems();
  for (QCPBars* bars : {candidate_bars_, selected_bar_}) bars->data()->clear();
  const auto add_label = [this](const QString& text, double x, double y) {
    auto* label = new QCPItemText(this);
    label->setText(text);
    label->setPositionAlignment(Qt::AlignBottom | Qt::AlignHCenter);
    label->position->setCoords(x, y);
  };
  const auto ticker = QSharedPointer<QCPAxisTickerText>::create();
  double max_error = 0;
  double bar_position = 0;
  for (const TauCandidate& candidate : attention.tau_candidates) {
    ticker->addTick(bar_position, candidate.tau > 0 ? QString::number(candidate.tau) : "uniform");
    (candidate.tau == attention.tau ? selected_bar_ : candidate_bars_)->addData(bar_position, candidate.error);
    add_label(QString::number(candidate.error, 'g', 2), bar_position++, candidate.error);
    max_error = std::max(max_error, candidate.error);
  }
  if (attention.tau_candidates.empty()) add_label("AGQ was not used for this attention.", bar_position++, 0.5);
  xAxis->setTicker(ticker);
  xAxis->setRange(-0.6, bar_position - 0.4);
  yAxis->setRange(0, max_error > 0 ? 1.15 * max_error : 1);
  yAxis->setTicks(!attention.tau_candidates.empty());
  apply_palette();
  replot(rpQueuedReplot);
}

}  // namespace espalier::views
