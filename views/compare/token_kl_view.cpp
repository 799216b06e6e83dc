#include "views/compare/token_kl_view.h"

#include <QBoxLayout>
#include <QComboBox>
#include <QEvent>
#include <QPushButton>
#include <QSpinBox>
#include <QTextEdit>
#include <algorithm>
#include <cmath>

#include "views/common/colors.h"
#include "views/common/figure_export.h"
#include "views/common/format.h"

namespace espalier::views {
namespace {

enum ColorMode { second_kl, first_kl, kl_difference };

// Constant across runs, so that colors are comparable.
constexpr double kSaturationKl = 4;
constexpr double kMaxOpacity = 0.75;

/// QTextDocument stores CR LF as one character, which would shift token offsets, so CR is removed.
QString get_display_text(const TokenMetrics& token) {
  return to_qstring(token.text).remove('\r');
}

}  // namespace

TokenKlView::TokenKlView() : color_mode_(new QComboBox), sequence_selector_(new QSpinBox), text_(new QTextEdit) {
  color_mode_->setObjectName("token_coloring");
  color_mode_->addItems({"KL of B", "KL of A", "KL of B minus A"});
  color_mode_->setToolTip(escape_tooltip("Per-token KL divergence between the reference model and the run, in nats."));
  sequence_selector_->setObjectName("token_window");
  sequence_selector_->setPrefix("Sequence ");
  sequence_selector_->setRange(1, 1);
  sequence_selector_->setToolTip("Index of the evaluation sequence to show");
  auto* worst_button = new QPushButton("Worst token");
  worst_button->setObjectName("worst_token");
  text_->setObjectName("tokens");
  text_->setReadOnly(true);
  text_->setContextMenuPolicy(Qt::NoContextMenu);  // Propagates right clicks to the main window's save menu.
  text_->setUndoRedoEnabled(false);
  enable_figure_export(*text_, "Per-token KL");

  auto* controls = new QHBoxLayout(controls_);
  controls->setContentsMargins({});
  controls->addWidget(color_mode_);
  controls->addWidget(sequence_selector_);
  controls->addWidget(worst_button);
  controls->addStretch();
  controls->addWidget(legend_);
  auto* layout = new QVBoxLayout(this);
  layout->setContentsMargins(0, 4, 0, 0);
  layout->addWidget(controls_);
  layout->addWidget(text_);

  connect(color_mode_, &QComboBox::currentIndexChanged, this, &TokenKlView::show_sequence);
  connect(sequence_selector_, &QSpinBox::valueChanged, this, &TokenKlView::show_sequence);
  connect(worst_button, &QPushButton::clicked, this, &TokenKlView::show_worst_token);
}

void TokenKlView::show_evaluation(const std::optional<CommonEvaluation>& evaluation) {
  const CommonEvaluation& common = evaluation.value_or(CommonEvaluation{});
  if (first_tokens_ == common.first_detail.tokens && second_tokens_ == common.second_detail.tokens) return;
  first_tokens_ = common.first_detail.tokens;
  second_tokens_ = common.second_detail.tokens;
  sequence_length_ = std::max(1, common.first.sequence_length);
  const int sequence_count = std::max(1, static_cast<int>(first_tokens_.size()) / sequence_length_);
  const QSignalBlocker blocker(sequence_selector_);
  sequence_selector_->setRange(1, sequence_count);
  sequence_selector_->setSuffix(QString(" of %1").arg(sequence_count));
  refresh_.request_refresh();
}

double TokenKlView::get_kl_value(int token) const {
  if (color_mode_->currentIndex() == kl_difference) return second_tokens_[token].kl - first_tokens_[token].kl;
  return std::max(0.0F, (color_mode_->currentIndex() == first_kl ? first_tokens_ : second_tokens_)[token].kl);
}

QColor TokenKlView::get_color(double value) const {
  const QColor saturated_color = get_palette_series_color(value < 0 ? 0 : 1, palette());
  const QColor base = palette().base().color();
  const double opacity = kMaxOpacity * std::min(1.0, std::log1p(std::abs(value)) / std::log1p(kSaturationKl));
  const auto lerp_channel = [&](int from, int to) { return qRound(std::lerp(from, to, opacity)); };
  return {lerp_channel(base.red(), saturated_color.red()), lerp_channel(base.green(), saturated_color.green()),
          lerp_channel(base.blue(), saturated_color.blue())};
}

void TokenKlView::show_sequence() {
  controls_->setEnabled(!first_tokens_.empty());
  text_->setPlaceholderText("These runs have no evaluation on the same text. Use Run > Evaluate.");
  text_->clear();
  show_legend();
  QTextCursor cursor(text_->document());
  cursor.beginEditBlock();
  const int start = (sequence_selector_->value() - 1) * sequence_length_;
  const int end = std::min(start + sequence_length_, static_cast<int>(first_tokens_.size()));
  for (int token = start; token < end; ++token) {
    const TokenMetrics& a = first_tokens_[token];
    const TokenMetrics& b = second_tokens_[token];
    const auto format_probability = [](float loss) { return format_number(std::exp(-loss)); };
    QTextCharFormat format;
    format.setBackground(get_color(get_kl_value(token)));
    format.setToolTip(token == start
                          ? QString("The first token of a sequence has no prediction.")
                          : QString("KL: A %1, B %2\nToken probability: reference %3, A %4, B %5")
                                .arg(format_number(a.kl), format_number(b.kl), format_probability(b.reference_loss),
                                     format_probability(a.loss), format_probability(b.loss)));
    cursor.insertText(get_display_text(a), format);
  }
  cursor.endEditBlock();
  text_->moveCursor(QTextCursor::Start);
}

void TokenKlView::show_legend() {
  const bool is_signed = color_mode_->currentIndex() == kl_difference;
  QString legend_html;
  for (const double value : {-kSaturationKl, -1.0, 0.0, 0.25, 1.0, 2.0, kSaturationKl}) {
    if (value < 0 && !is_signed) continue;
    legend_html += QString("<span style='background: %1'>&nbsp;&nbsp;%2&nbsp;&nbsp;</span>")
                       .arg(get_color(value).name(), format_number(value));
  }
  legend_->setText(legend_html + " nats");
}

void TokenKlView::show_worst_token() {
  int worst_button = 0;
  for (int token = 0; token < std::ssize(first_tokens_); ++token) {
    if (get_kl_value(token) > get_kl_value(worst_button)) worst_button = token;
  }
  sequence_selector_->setValue(worst_button / sequence_length_ + 1);
  qsizetype position = 0;
  for (int token = worst_button - worst_button % sequence_length_; token < worst_button; ++token)
    position += get_display_text(first_tokens_[token]).size();
  QTextCursor cursor(text_->document());
  cursor.setPosition(static_cast<int>(position));
  cursor.setPosition(static_cast<int>(position + get_display_text(first_tokens_[worst_button]).size()),
                     QTextCursor::KeepAnchor);
  text_->setTextCursor(cursor);
  text_->setFocus();
}

void TokenKlView::changeEvent(QEvent* event) {
  if (event->type() == QEvent::PaletteChange) refresh_.request_refresh();
  QWidget::changeEvent(event);
}

}  // namespace espalier::views
