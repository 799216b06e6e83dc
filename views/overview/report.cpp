#include "views/overview/report.h"

#include "views/common/figure_export.h"
#include "views/common/format.h"
#include "views/overview/block_error_plot.h"
#include "views/overview/layer_grid.h"
#include "views/overview/overview.h"

namespace espalier::views {
namespace {

constexpr int kFigureWidth = 900;
constexpr int kPlotHeight = 260;

constexpr const char* kPageTemplate = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>%1</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1e21; background: #fff; max-width: 900px; margin: 2em auto }
img { width: 100%; margin: .6em 0 }
pre { background: #f2f3f5; padding: .8em; white-space: pre-wrap }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .15em .6em; text-align: right; border-bottom: 1px solid #e4e6e9 }
.text { text-align: left }
</style>
</head>
<body>
%2</body>
</html>
)";

QString make_html_element(const char* tag, const QString& text) {
  return QString("<%1>%2</%1>\n").arg(QLatin1String(tag), text.toHtmlEscaped());
}

QString render_table_html(const Table& table) {
  const auto get_css_class = [&](std::size_t column) { return table.columns[column].is_text ? " class=\"text\"" : ""; };
  QString html = "<table>\n<tr>";
  for (std::size_t column = 0; column < table.columns.size(); ++column) {
    const Column& heading = table.columns[column];
    html += QString("<th%1 title=\"%2\">%3</th>")
                .arg(get_css_class(column), heading.help.toHtmlEscaped(), heading.title.toHtmlEscaped());
  }
  for (const auto& row : table.rows) {
    html += "</tr>\n<tr>";
    for (std::size_t column = 0; column < row.size(); ++column) {
      const Cell& cell = row[column];
      const QString bar = cell.bar > 0 ? QString(" style=\"background: linear-gradient(to left, #cfe3f3 %1, #fff %1)\"")
                                             .arg(format_percent(*cell.bar))
                                       : QString();
      html += QString("<td%1%2>%3</td>").arg(get_css_class(column), bar, cell.text.toHtmlEscaped());
    }
  }
  return html + "</tr>\n</table>\n";
}

QString render_metrics_html(const Report& report, int protocol_index) {
  Table table{{{"Metric", {}, true}, {"Value"}, {"Detail", {}, true}}};
  for (const MetricCard& card : make_metric_cards(report.run, protocol_index, report.detail)) {
    if (card.number) table.rows.push_back({{card.title}, {card.value_text}, {card.detail}});
  }
  return render_table_html(table);
}

QString render_image_html(const QImage& image) {
  return QString("<img alt=\"%1\" src=\"data:image/png;base64,%2\">\n")
      .arg(image.text("Title").toHtmlEscaped(), QString::fromLatin1(encode_png(image).toBase64()));
}

QString render_summary_html(const Report& report) {
  const RunRecord& run = report.run;
  QString html =
      make_html_element("p", QString("%1 on %2. Run %3 of %4, %5: %6 of %7 blocks in %8 on %9.")
                                 .arg(to_qstring(format_recipe(run.recipe)), get_model_title(run), to_qstring(run.id),
                                      to_qstring(run.created_at), to_qstring(to_string(run.state)),
                                      QString::number(run.get_finished_block_count()), QString::number(run.block_count),
                                      format_duration(run.compress_seconds), to_qstring(run.device)));
  for (const QString& remark : get_run_remarks(run)) html += make_html_element("p", remark);
  if (report.includes_private_text && !run.failure_reason.empty())
    html += make_html_element("p", to_qstring(run.failure_reason));
  if (report.includes_private_text && !run.notes.empty()) html += make_html_element("pre", to_qstring(run.notes));
  return html;
}

}  // namespace

std::vector<QImage> render_report_figures(const RunRecord& run, const RunDetail& detail) {
  if (run.layers.empty()) return {};
  QPalette light_palette(Qt::white, Qt::white);
  light_palette.setColor(QPalette::PlaceholderText, Qt::darkGray);

  Selection selection;
  LayerGrid grid(selection);
  selection.set_run(run);
  grid.setPalette(light_palette);
  grid.resize(kFigureWidth, grid.sizeHint().height());
  BlockErrorPlot block_errors;
  block_errors.show_run(run, detail);
  block_errors.setPalette(light_palette);
  block_errors.resize(kFigureWidth, kPlotHeight);
  return {render_figure_image(grid), render_figure_image(block_errors)};
}

QString render_report_html(const Report& report) {
  const RunRecord& run = report.run;
  const QString title = format_run_title(run) + ", " + get_model_title(run);
  QString body = make_html_element("h1", title) + render_summary_html(report);

  const std::vector<EvalProtocol> protocols = get_protocols(run);
  if (protocols.empty()) body += make_html_element("h2", "Not evaluated") + render_metrics_html(report, -1);
  for (int index = 0; index < std::ssize(protocols); ++index) {
    const EvalProtocol& protocol = protocols[index];
    body += make_html_element("h2", "Evaluated on " + protocol.title) + render_metrics_html(report, index) +
            make_html_element("p", protocol.caveat + ' ' + protocol.help);
  }
  body += make_html_element("h2", "Recipe") + make_html_element("pre", report.command) +
          make_html_element("p", to_qstring(run.versions + ". The model's hash is " + run.model.hash + '.'));
  if (!run.ablations.empty()) body += make_html_element("h2", "Ablation") + render_table_html(make_ablation_table(run));
  body += make_html_element("h2", "Layers");
  for (const QImage& figure : report.figures) body += render_image_html(figure);
  body += render_table_html(make_layer_table(run));
  return QString(kPageTemplate).arg(title.toHtmlEscaped(), body);
}

}  // namespace espalier::views
