#include "views/sam/module_tables.h"

#include <QRegularExpression>
#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "views/common/format.h"

namespace espalier::views {
namespace {

constexpr int kWidthInCharacters = 64;

int find_row(const std::vector<AttentionRecord>& attentions, const auto& predicate) {
  const auto found = std::ranges::find_if(attentions, predicate);
  return found == attentions.end() ? -1 : static_cast<int>(found - attentions.begin());
}

}  // namespace

QString get_attention_kind_name(AttentionKind kind) {
  constexpr std::array kNames{"encoder self", "token self", "token to image", "image to token"};
  return kNames.at(static_cast<std::size_t>(kind));
}

QString get_attention_title(const AttentionRecord& attention) {
  static const QRegularExpression digits(R"(\d+)");
  const QString number = digits.match(to_qstring(attention.name)).captured();
  if (attention.kind == AttentionKind::encoder) return "Encoder " + number;
  return (number.isEmpty() ? QString("Final") : QString("Decoder " + number)) + ", " +
         get_attention_kind_name(attention.kind);
}

bool is_in_module(const LayerRecord& layer, const std::string& module) {
  return (layer.name + '.').starts_with(module + '.');
}

int find_first_layer(const RunRecord* run, const std::string& module) {
  if (!run) return -1;
  const auto found = std::ranges::find_if(run->layers, [&](const auto& layer) { return is_in_module(layer, module); });
  return found == run->layers.end() ? -1 : static_cast<int>(found - run->layers.begin());
}

AttentionList::AttentionList(const char* name, const QString& title, Selection& selection, SelectionCallback on_select)
    : TableView(name, title), selection_(selection), on_select_(std::move(on_select)) {
  connect(this, &TableView::row_selected, this, [this](int row) {
    select_attention(row);
    if (find_selected_layer_row() != row)
      selection_.set_layer(find_first_layer(selection_.get_run(), attentions_[row].name));
  });
  connect(&selection, &Selection::layer_changed, this, [this] {
    if (const int row = find_selected_layer_row(); row >= 0 && row != current_row_) select_attention(row);
  });
}

QSize AttentionList::sizeHint() const {
  return {kWidthInCharacters * fontMetrics().averageCharWidth(), TableView::sizeHint().height()};
}

int AttentionList::find_selected_layer_row() const {
  const LayerRecord* layer = selection_.get_layer();
  return find_row(attentions_, [&](const auto& item) { return layer && is_in_module(*layer, item.name); });
}

void AttentionList::select_attention(int row) {
  current_row_ = row;
  on_select_(attentions_[row]);
  // Queued, so that the rows are populated and laid out before the view scrolls to this one.
  QMetaObject::invokeMethod(this, [this] { highlight_row(current_row_); }, Qt::QueuedConnection);
}

void AttentionList::set_attentions(const std::vector<AttentionRecord>& attentions) {
  attentions_ = attentions;
  if (attentions.empty()) return;
  // Layer 0 is the default selection, so it is not treated as a user choice.
  int row = selection_.get_layer_index() > 0 ? find_selected_layer_row() : -1;
  if (row < 0) row = current_row_;
  if (row < 0) {
    row = find_row(attentions, [](const auto& item) { return item.kind == AttentionKind::token_to_image; });
  }
  select_attention(std::clamp(row, 0, static_cast<int>(attentions.size()) - 1));
}

void AttentionList::show_metrics(Table table) {
  table.columns.insert(table.columns.begin(), {"Attention", "Attention modules, in execution order.", true});
  for (std::size_t row = 0; row < attentions_.size(); ++row) {
    table.rows[row].insert(table.rows[row].begin(),
                           {.text = get_attention_title(attentions_[row]), .sort_key = static_cast<double>(row)});
  }
  show_table(std::move(table));
}

QuantizerRanking::QuantizerRanking(Selection& selection) : TableView("quantizers", "Quantizers by output error") {
  const auto select_layer = [this, &selection](int row) {
    selection.set_layer(find_first_layer(selection.get_run(), sorted_quantizers_[row].module));
  };
  connect(this, &TableView::row_selected, this, select_layer);
  connect(this, &TableView::row_activated, this, select_layer);
}

void QuantizerRanking::show_statistics(const QuantizerStatistics& statistics) {
  sorted_quantizers_ = statistics.quantizers;
  std::ranges::sort(sorted_quantizers_, std::greater(), &QuantizerRecord::ablation_error);
  Table table{
      .columns = {{"Module", "A layer or an attention module. Double-click a row to open the layer's heatmaps.", true},
                  {"Tensor", "The quantized tensor.", true},
                  {"Bits", "Bit width of the quantizer."},
                  {"Output error",
                   "Squared error in the module's output with only this quantizer enabled, divided by the variance of "
                   "that output."}}};
  for (const QuantizerRecord& quantizer : sorted_quantizers_) {
    table.rows.push_back({{to_qstring(quantizer.module)},
                          {to_qstring(quantizer.tensor)},
                          make_number_cell(quantizer.bits),
                          make_number_cell(quantizer.ablation_error)});
  }
  table.add_bars(output_error);
  show_table(std::move(table));
  highlight_row(-1);
}

}  // namespace espalier::views
