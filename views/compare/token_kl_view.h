#pragma once

#include <QWidget>

#include "core/project/run_analysis.h"
#include "views/common/widgets.h"

class QComboBox;
class QSpinBox;
class QTextEdit;

namespace espalier::views {

/// Shows one evaluation sequence at a time, with each token colored by the KL divergence of its prediction.
class TokenKlView : public QWidget {
 public:
  TokenKlView();

  void show_evaluation(const std::optional<CommonEvaluation>& evaluation);

 protected:
  void changeEvent(QEvent* event) override;

 private:
  /// Returns the KL of run A, the KL of run B or their difference, depending on `color_mode_`.
  double get_kl_value(int token) const;
  QColor get_color(double value) const;
  void show_sequence();
  void show_legend();
  void show_worst_token();

  std::vector<TokenMetrics> first_tokens_;
  std::vector<TokenMetrics> second_tokens_;
  int sequence_length_ = 1;
  QWidget* controls_ = new QWidget;
  QComboBox* color_mode_;
  QSpinBox* sequence_selector_;
  QLabel* legend_ = new QLabel;
  QTextEdit* text_;
  LazyRefresh refresh_{*this, [this] { show_sequence(); }};
};

}  // namespace espalier::views
