#include "views/common/format.h"

#include <QDateTime>
#include <QLocale>
#include <QStringList>
#include <cmath>

#include "core/common/files.h"

namespace espalier::views {
namespace {

EvalProtocol make_text_protocol(const Evaluation& evaluation) {
  const QString hash = to_qstring(evaluation.data_hash);
  return {
      .key = hash + ' ' + QString::number(evaluation.sequence_length),
      .title = QString("%1: %2 × %3 tokens")
                   .arg(to_qstring(evaluation.data_name), format_count(evaluation.sample_count),
                        format_count(evaluation.sequence_length)),
      .help = QString("Sequences × sequence length, from a text of %1 tokens. Metrics are comparable only with the "
                      "same hash: %2")
                  .arg(format_count(evaluation.token_count), hash),
      .caveat = evaluation.is_sample_text ? "Model-written sample text: not comparable with published results." : ""};
}

QString describe_omissions(const Evaluation& evaluation) {
  QStringList sentences;
  if (evaluation.skipped_file_count > 0)
    sentences += "Skipped " + format_count_with_noun(evaluation.skipped_file_count, "other file") + '.';
  if (evaluation.maskless_annotation_count > 0) {
    sentences +=
        "No ground-truth mask for " + format_count_with_noun(evaluation.maskless_annotation_count, "annotation") + '.';
  }
  return sentences.join(' ');
}

EvalProtocol make_image_protocol(const Evaluation& evaluation) {
  const QString hash = to_qstring(evaluation.data_hash);
  return {
      .key = hash,
      .title = to_qstring(evaluation.data_name) + ": " + format_count_with_noun(evaluation.sample_count, "image"),
      .help = QString("%1 box prompts and %2 clicks. Metrics are comparable only with the same hash: %3")
                  .arg(format_count(evaluation.box_prompt_count), format_count(evaluation.click_prompt_count), hash),
      .caveat = describe_omissions(evaluation)};
}

}  // namespace

QString to_qstring(std::string_view utf8) {
  return QString::fromUtf8(QByteArrayView(utf8));
}

QString format_number(double value) {
  const bool is_fixed_notation = value == 0 || (std::abs(value) >= 1e-4 && std::abs(value) < 1e3);
  return is_fixed_notation ? QString::number(value, 'g', 3) : QString::number(value, 'e', 2);
}

QString format_perplexity(double perplexity) {
  return perplexity < 1e4 ? QString::number(perplexity, 'f', 2) : format_number(perplexity);
}

QString format_percent(double fraction) {
  return QString::number(100 * fraction, 'f', 1) + '%';
}

QString format_count(std::int64_t count) {
  return QLocale(QLocale::English).toString(static_cast<qlonglong>(count));
}

QString format_count_with_noun(std::int64_t count, const QString& noun) {
  return format_count(count) + ' ' + noun + (count == 1 ? "" : "s");
}

QString format_score(double score) {
  return QString::number(score, 'f', 3);
}

QString format_metric_value(const MetricInfo& metric, double value) {
  if (metric.unit == MetricUnit::perplexity) return format_perplexity(value);
  if (metric.unit == MetricUnit::fraction) return format_percent(value);
  return metric.unit == MetricUnit::score ? format_score(value) : format_number(value);
}

QString format_change(double before, double after) {
  const double ratio = after / before;
  if (ratio >= 2) return "×" + format_number(ratio);
  return (ratio >= 1 ? "+" : "") + format_percent(ratio - 1);
}

QString format_size(std::int64_t bytes) {
  return to_qstring(format_byte_size(bytes));
}

QString format_duration(double seconds) {
  if (seconds < 10) return QString("%1 s").arg(seconds, 0, 'f', 1);
  const qint64 total_seconds = qRound64(seconds);
  if (total_seconds < 60) return QString("%1 s").arg(total_seconds);
  if (total_seconds < 3600) return QString("%1 min %2 s").arg(total_seconds / 60).arg(total_seconds % 60);
  return QString("%1 h %2 min").arg(total_seconds / 3600).arg(total_seconds / 60 % 60);
}

QString format_shape(std::int64_t rows, std::int64_t columns) {
  return QString("%1 × %2").arg(rows).arg(columns);
}

std::vector<EvalProtocol> get_protocols(const RunRecord& run) {
  std::vector<EvalProtocol> protocols;
  protocols.reserve(run.evaluations.size());
  for (const Evaluation& evaluation : run.evaluations) {
    protocols.push_back(
        (evaluation.kind == EvaluationKind::text ? make_text_protocol : make_image_protocol)(evaluation));
  }
  return protocols;
}

QString get_basename(const QString& name) {
  return name.section('/', -1, -1, QString::SectionSkipEmpty);
}

QString get_model_title(const RunRecord& run) {
  return get_basename(to_qstring(run.model.name));
}

QString format_run_title(const RunRecord& run) {
  return run.model.name.empty() && !run.failure_reason.empty() ? "Unreadable run" : to_qstring(get_run_title(run));
}

QString format_creation_time(const RunRecord& run) {
  return QDateTime::fromString(to_qstring(run.created_at), Qt::ISODate).toLocalTime().toString("yyyy-MM-dd HH:mm");
}

}  // namespace espalier::views
