#pragma once

#include "views/common/plot.h"
#include "views/overview/run_summary.h"

namespace espalier::views {

/// Plots the accumulated and the local relative error of each block.
class BlockErrorPlot : public Plot {
 public:
  BlockErrorPlot();

  void show_run(const RunRecord& run, const RunDetail& detail);

 protected:
  void apply_palette() override;
  void mouseMoveEvent(QMouseEvent* event) override;

 private:
  QCPGraph* local_;
  QCPGraph* accumulated_;
};

}  // namespace espalier::views
