#pragma once

#include <QString>
#include <cstdint>
#include <string_view>
#include <vector>

#include "core/config/run_record.h"

/// Locale-independent number formatting shared by all views.
namespace espalier::views {

QString to_qstring(std::string_view utf8);

/// Three significant digits.
QString format_number(double value);
QString format_perplexity(double perplexity);
QString format_percent(double fraction);
QString format_count(std::int64_t count);
/// Such as "1 run" or "1,024 runs".
QString format_count_with_noun(std::int64_t count, const QString& noun);
/// Formats an IoU or AP with three decimals.
QString format_score(double score);
QString format_metric_value(const MetricInfo& metric, double value);
/// Formats `after / before` as "+12.0%", or as "×3.1" for ratios of 2 or more.
QString format_change(double before, double after);
QString format_size(std::int64_t bytes);
QString format_duration(double seconds);
QString format_shape(std::int64_t rows, std::int64_t columns);

// Display strings for a run, shared by all views and the report.

/// Identifies the data of an evaluation. Metrics are comparable only within one protocol.
struct EvalProtocol {
  QString key;
  QString title;
  QString help;
  QString caveat;
};

/// Returns one protocol per evaluation of `run` .
std::vector<EvalProtocol> get_protocols(const RunRecord& run);

/// Returns the last component of a model id or path.
QString get_basename(const QString& name);
QString get_model_title(const RunRecord& run);
QString format_run_title(const RunRecord& run);
/// Uses the local time zone.
QString format_creation_time(const RunRecord& run);

}  // namespace espalier::views
