#pragma once

#include "core/project/run_analysis.h"
#include "views/common/table.h"

/// Tables that compare two runs, labeled A (first) and B (second).
namespace espalier::views {

Table make_settings_table(const RunComparison& comparison);
/// Includes evaluation metrics only for a protocol common to both runs. The first column's title names the protocol.
Table make_metrics_table(const RunRecord& first, const RunRecord& second);
Table make_layer_comparison_table(const RunComparison& comparison);

}  // namespace espalier::views
