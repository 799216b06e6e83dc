#include "views/common/figure_export.h"

#include <qcustomplot.h>

#include <QAbstractItemView>
#include <QBuffer>
#include <QPdfWriter>
#include <QRegularExpression>

namespace espalier::views {
namespace {

constexpr const char* kFigureProperty = "offered_as_figure";
constexpr const char* kCsvProperty = "offered_as_csv";
constexpr int kImageScale = 2;
constexpr double kPointsPerInch = 72;

void paint_figure(QWidget& figure, QCPPainter& painter) {
  painter.setMode(QCPPainter::pmNoCaching);
  // Cosmetic pens would stay one pixel wide at any scale.
  painter.setMode(QCPPainter::pmNonCosmetic);
  if (auto* plot = qobject_cast<QCustomPlot*>(&figure)) {
    plot->ensurePolished();
    plot->toPainter(&painter);
  } else {
    figure.render(&painter);
  }
}

QString format_csv_cell(const QString& text) {
  static const QRegularExpression formula_prefix(R"(^(\s*[-+=@]|[\t\r]))");
  static const QRegularExpression special_characters("[\",;\t\r\n]");
  QString cell = text.contains(formula_prefix) ? QString('\'' + text) : text;
  return cell.contains(special_characters) ? QString('"' + cell.replace('"', "\"\"") + '"') : cell;
}

QString format_csv_cell(const QModelIndex& index) {
  const QVariant value = index.data(kNumberRole);
  bool is_number = false;
  const double number = value.toDouble(&is_number);
  if (!is_number || value.typeId() == QMetaType::QString) return format_csv_cell(index.data().toString());
  return QString::number(number, 'g', QLocale::FloatingPointShortest);
}

}  // namespace

void enable_figure_export(QWidget& widget, const QString& title) {
  widget.setAccessibleName(title);
  widget.setProperty(kFigureProperty, true);
}

void enable_csv_export(QAbstractItemView& table, const QString& title) {
  table.setAccessibleName(title);
  table.setProperty(kCsvProperty, true);
}

bool has_figure_export(const QWidget& widget) {
  return widget.property(kFigureProperty).toBool();
}

bool has_csv_export(const QWidget& widget) {
  return widget.property(kCsvProperty).toBool();
}

QImage render_figure_image(QWidget& figure) {
  QImage image(figure.size() * kImageScale, QImage::Format_RGB32);
  image.setDevicePixelRatio(kImageScale);
  image.setText("Title", figure.accessibleName());
  image.fill(figure.palette().base().color());
  QCPPainter painter(&image);
  paint_figure(figure, painter);
  painter.end();
  return image;
}

QByteArray encode_png(const QImage& image) {
  QBuffer buffer;
  image.save(&buffer, "PNG");
  return buffer.data();
}

QByteArray render_figure_pdf(QWidget& figure) {
  QBuffer buffer;
  buffer.open(QIODevice::WriteOnly);
  QPdfWriter writer(&buffer);
  writer.setTitle(figure.accessibleName());
  writer.setCreator("Espalier");
  // Use the screen resolution, so that text metrics match the widget's layout.
  writer.setResolution(figure.logicalDpiX());
  const QSizeF page_size = QSizeF(figure.size()) * kPointsPerInch / figure.logicalDpiX();
  writer.setPageLayout({QPageSize(page_size, QPageSize::Point, {}, QPageSize::ExactMatch), QPageLayout::Portrait, {}});
  QCPPainter painter(&writer);
  painter.setMode(QCPPainter::pmVectorized);
  paint_figure(figure, painter);
  painter.end();
  return buffer.data();
}

QByteArray to_csv(const QAbstractItemModel& table) {
  QString csv;
  for (int row = -1; row < table.rowCount(); ++row) {
    QStringList cells;
    for (int column = 0; column < table.columnCount(); ++column) {
      cells.append(row < 0 ? format_csv_cell(table.headerData(column, Qt::Horizontal).toString())
                           : format_csv_cell(table.index(row, column)));
    }
    csv += cells.join(',') + "\r\n";
  }
  return csv.toUtf8();
}

}  // namespace espalier::views
