#include "views/common/table.h"

#include <QFont>
#include <QHeaderView>
#include <QPainter>
#include <QScopedValueRollback>
#include <QSortFilterProxyModel>
#include <QStyledItemDelegate>
#include <algorithm>
#include <cmath>
#include <numeric>

#include "views/common/colors.h"
#include "views/common/format.h"
#include "views/common/widgets.h"

namespace espalier::views {
namespace {

constexpr int kCellPadding = 18;
constexpr int kMinTextColumnWidth = 70;

class BarDelegate : public QStyledItemDelegate {
 public:
  using QStyledItemDelegate::QStyledItemDelegate;

  void paint(QPainter* painter, const QStyleOptionViewItem& option, const QModelIndex& index) const override {
    QStyledItemDelegate::paint(painter, option, index);
    const double fraction = index.data(TableModel::kBarRole).toDouble();
    QRectF bar = option.rect.adjusted(8, 3, 0, -3);
    bar.setLeft(bar.right() - bar.width() * std::abs(fraction));
    QColor color = option.state.testFlag(QStyle::State_Selected)
                       ? option.palette.highlightedText().color()
                       : get_palette_series_color(fraction < 0 ? 1 : 0, option.palette);
    color.setAlphaF(0.25F);
    if (fraction != 0) painter->fillRect(bar, color);
  }
};

int compute_content_width(const Table& table, int column, const QFontMetrics& metrics) {
  QString longest;
  for (const auto& row : table.rows) {
    if (row[column].text.size() > longest.size()) longest = row[column].text;
  }
  return kCellPadding +
         std::max(metrics.horizontalAdvance(longest), metrics.horizontalAdvance(table.columns[column].title));
}

}  // namespace

void Table::add_bars(int column, double min_full_scale) {
  double full_scale = min_full_scale;
  for (const auto& row : rows) full_scale = std::max(full_scale, std::abs(row[column].number.value_or(0)));
  for (auto& row : rows) {
    Cell& cell = row[column];
    if (cell.number && full_scale > 0) cell.bar = *cell.number / full_scale;
  }
}

Cell make_number_cell(double value) {
  return {format_number(value), value};
}

Cell make_percent_cell(double fraction) {
  return {format_percent(fraction), fraction};
}

Cell make_change_cell(double before, double after) {
  return before == 0 ? Cell{} : Cell{format_change(before, after), after / before - 1};
}

void TableModel::set_table(Table table) {
  const int old_row_count = rowCount();
  const int new_row_count = static_cast<int>(table.rows.size());
  if (table.columns != table_.columns || new_row_count < old_row_count) {
    beginResetModel();
    table_ = std::move(table);
    endResetModel();
    return;
  }
  std::move(table.rows.begin(), table.rows.begin() + old_row_count, table_.rows.begin());
  if (old_row_count > 0) emit dataChanged(index(0, 0), index(old_row_count - 1, columnCount() - 1));
  if (new_row_count == old_row_count) return;
  beginInsertRows({}, old_row_count, new_row_count - 1);
  std::move(table.rows.begin() + old_row_count, table.rows.end(), std::back_inserter(table_.rows));
  endInsertRows();
}

int TableModel::rowCount(const QModelIndex& parent) const {
  return parent.isValid() ? 0 : static_cast<int>(table_.rows.size());
}

int TableModel::columnCount(const QModelIndex& parent) const {
  return parent.isValid() ? 0 : static_cast<int>(table_.columns.size());
}

int TableModel::get_alignment(int column) const {
  return static_cast<int>(Qt::AlignVCenter | (table_.columns[column].is_text ? Qt::AlignLeft : Qt::AlignRight));
}

QVariant TableModel::data(const QModelIndex& index, int role) const {
  if (!index.isValid()) return {};
  const Cell& cell = table_.rows[index.row()][index.column()];
  const bool is_text = table_.columns[index.column()].is_text;
  if (role == Qt::DisplayRole) return cell.text;
  if (role == Qt::ToolTipRole && is_text && !cell.text.isEmpty()) return escape_tooltip(cell.text);
  if (role == Qt::TextAlignmentRole) return get_alignment(index.column());
  if (role == kNumberRole && cell.number) return *cell.number;
  if (role == kBarRole && cell.bar) return *cell.bar;
  if (role == kSortRole) {
    return is_text && !cell.sort_key ? QVariant(cell.text) : QVariant(cell.sort_key.value_or(cell.number.value_or(0)));
  }
  if (role == Qt::FontRole && cell.is_bold) {
    QFont bold_font;
    bold_font.setBold(true);
    return bold_font;
  }
  return {};
}

QVariant TableModel::headerData(int section, Qt::Orientation orientation, int role) const {
  if (orientation != Qt::Horizontal || section < 0 || section >= columnCount()) return {};
  const Column& column = table_.columns[section];
  if (role == Qt::DisplayRole) return column.title;
  if (role == Qt::ToolTipRole && !column.help.isEmpty()) return escape_tooltip(column.help);
  if (role == Qt::TextAlignmentRole) return get_alignment(section);
  if (role == Qt::InitialSortOrderRole && !column.is_text) return Qt::DescendingOrder;
  return {};
}

TableView::TableView(const char* name, const QString& title)
    : source_model_(new TableModel(this)), proxy_model_(new QSortFilterProxyModel(this)) {
  setObjectName(name);
  enable_csv_export(*this, title);
  proxy_model_->setSourceModel(source_model_);
  proxy_model_->setSortRole(TableModel::kSortRole);
  proxy_model_->setFilterCaseSensitivity(Qt::CaseInsensitive);
  setModel(proxy_model_);
  setItemDelegate(new BarDelegate(this));
  setSelectionBehavior(SelectRows);
  setSelectionMode(SingleSelection);
  setShowGrid(false);
  setWordWrap(false);
  setTabKeyNavigation(false);
  setTextElideMode(Qt::ElideMiddle);
  horizontalHeader()->setSortIndicator(-1, Qt::AscendingOrder);
  horizontalHeader()->setSortIndicatorClearable(true);
  horizontalHeader()->setHighlightSections(false);
  setSortingEnabled(true);
  verticalHeader()->hide();
  verticalHeader()->setMinimumSectionSize(1);
  verticalHeader()->setDefaultSectionSize(fontMetrics().height() + 6);

  connect(selectionModel(), &QItemSelectionModel::selectionChanged, this, [this](const QItemSelection& selected) {
    if (!is_updating_ && !selected.isEmpty())
      emit row_selected(proxy_model_->mapToSource(selected.front().topLeft()).row());
  });
  connect(this, &QTableView::activated, this, [this](const QModelIndex& index) {
    // Re-emit `row_selected`: the highlighted row's item may have been deselected elsewhere.
    const int row = proxy_model_->mapToSource(index).row();
    emit row_selected(row);
    emit row_activated(row);
  });
}

void TableView::show_table(Table table) {
  const QScopedValueRollback update_guard(is_updating_, true);
  source_model_->set_table(std::move(table));
  fit_columns();
}

void TableView::set_placeholder(const QString& text) {
  placeholder_ = text;
  viewport()->update();
}

void TableView::set_filter(const QString& pattern) {
  const QScopedValueRollback update_guard(is_updating_, true);
  proxy_model_->setFilterWildcard(pattern);
}

void TableView::highlight_row(int row) {
  const QScopedValueRollback update_guard(is_updating_, true);
  const QModelIndex index = proxy_model_->mapFromSource(source_model_->index(row, 0));
  selectionModel()->setCurrentIndex(index, QItemSelectionModel::ClearAndSelect | QItemSelectionModel::Rows);
  if (!index.isValid()) clearSelection();
}

void TableView::fit_columns() {
  const Table& table = source_model_->get_table();
  const int column_count = source_model_->columnCount();
  std::vector<int> widths(column_count);
  int text_width = 0;
  for (int column = 0; column < column_count; ++column) {
    widths[column] = compute_content_width(table, column, fontMetrics());
    if (table.columns[column].is_text) text_width += widths[column];
  }
  // Distribute extra width evenly over all columns. Take missing width from the text columns.
  const int extra_width = viewport()->width() - std::reduce(widths.begin(), widths.end());
  for (int column = 0; column < column_count; ++column) {
    int width = widths[column];
    if (extra_width >= 0) {
      width += (extra_width + column) / column_count;
    } else if (table.columns[column].is_text) {
      width = std::max(std::min(width, kMinTextColumnWidth), width + extra_width * width / text_width - 1);
    }
    setColumnWidth(column, width);
  }
}

void TableView::resizeEvent(QResizeEvent* event) {
  fit_columns();
  QTableView::resizeEvent(event);
}

void TableView::paintEvent(QPaintEvent* event) {
  QTableView::paintEvent(event);
  if (proxy_model_->rowCount() > 0) return;
  paint_placeholder(*viewport(), source_model_->rowCount() > 0 ? "No row matches the filter." : placeholder_);
}

}  // namespace espalier::views
