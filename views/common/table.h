#pragma once

#include <QAbstractTableModel>
#include <QString>
#include <QTableView>
#include <optional>
#include <vector>

#include "views/common/figure_export.h"

class QSortFilterProxyModel;

namespace espalier::views {

struct Column {
  QString title;
  QString help;
  bool is_text = false;  ///< Left-aligned, and elided if the table is too narrow.

  bool operator==(const Column&) const = default;
};

struct Cell {
  QString text;
  std::optional<double> number;    ///< Unrounded value, for sorting and CSV export.
  std::optional<double> sort_key;  ///< Sort key of a non-numeric cell.
  std::optional<double> bar;       ///< Bar length in [-1, 1]. Negative bars use a different color.
  bool is_bold = false;
};

/// Table contents, shared by `TableView` and the HTML report.
struct Table {
  std::vector<Column> columns;
  std::vector<std::vector<Cell>> rows;

  /// Sets `Cell::bar` in `column` to number / max(largest magnitude in the column, `min_full_scale`).
  void add_bars(int column, double min_full_scale = 0);
};

Cell make_number_cell(double value);
Cell make_percent_cell(double fraction);
/// Formats `after / before` as "+12.0%" or "×3.1". Empty if `before` is zero.
Cell make_change_cell(double before, double after);

class TableModel : public QAbstractTableModel {
 public:
  static constexpr int kSortRole = kNumberRole + 1;
  static constexpr int kBarRole = kNumberRole + 2;

  using QAbstractTableModel::QAbstractTableModel;

  const Table& get_table() const { return table_; }
  /// Views keep their selection and scroll position if the columns are unchanged and the row count does not decrease.
  void set_table(Table table);

  int rowCount(const QModelIndex& parent = {}) const override;
  int columnCount(const QModelIndex& parent = {}) const override;
  QVariant data(const QModelIndex& index, int role) const override;
  QVariant headerData(int section, Qt::Orientation orientation, int role) const override;

 private:
  int get_alignment(int column) const;

  Table table_;
};

class TableModel;

/// A sortable view of a `Table`, with value bars and CSV export. Row indices refer to the unsorted `Table`.
class TableView : public QTableView {
  Q_OBJECT

 public:
  TableView(const char* name, const QString& title);

  void show_table(Table table);
  /// Sets the text shown while the table has no rows.
  void set_placeholder(const QString& text);
  /// Shows only rows whose first cell contains `pattern`, in which * is a wildcard.
  void set_filter(const QString& pattern);
  /// Highlights `row`, or none for -1, without emitting `row_selected`.
  void highlight_row(int row);

 signals:
  void row_selected(int row);
  /// Emitted on double click or Enter.
  void row_activated(int row);

 protected:
  void paintEvent(QPaintEvent* event) override;
  void resizeEvent(QResizeEvent* event) override;

 private:
  void fit_columns();

  TableModel* source_model_;
  QSortFilterProxyModel* proxy_model_;
  QString placeholder_;
  bool is_updating_ = false;
};

}  // namespace espalier::views
