#pragma once

#include <QByteArray>
#include <QImage>
#include <QString>

class QAbstractItemModel;
class QAbstractItemView;
class QWidget;

/// Figure and table export. The File menu lists the visible exportable widgets, and a right click saves one.
namespace espalier::views {

/// Item data role of a cell's numeric value. CSV export writes it, if present, instead of the display text.
inline constexpr int kNumberRole = Qt::UserRole;

/// Every `Plot` calls this itself. Other widgets are exported with `QWidget::render`, including their children.
void enable_figure_export(QWidget& widget, const QString& title);
void enable_csv_export(QAbstractItemView& table, const QString& title);

/// The export title is the widget's accessible name.
bool has_figure_export(const QWidget& widget);
bool has_csv_export(const QWidget& widget);

/// Renders at twice the on-screen size.
QImage render_figure_image(QWidget& figure);
QByteArray encode_png(const QImage& image);
/// Returns a one-page PDF of the figure's size, with vector lines and text.
QByteArray render_figure_pdf(QWidget& figure);
/// Returns UTF-8 CSV in model order. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe.
QByteArray to_csv(const QAbstractItemModel& table);

}  // namespace espalier::views
