#include "views/compare/comparison_tables.h"

#include <algorithm>
#include <cmath>

#include "views/common/format.h"
#include "views/overview/run_summary.h"

namespace espalier::views {
namespace {

/// Returns the indices in `first` and `second` of the newest protocol of `first` that both have, or {-1, -1}.
std::pair<int, int> find_common_protocol(const std::vector<EvalProtocol>& first,
                                         const std::vector<EvalProtocol>& second) {
  for (int index = static_cast<int>(first.size()) - 1; index >= 0; --index) {
    const auto found = std::ranges::find(second, first[index].key, &EvalProtocol::key);
    if (found != second.end()) return {index, static_cast<int>(found - second.begin())};
  }
  return {-1, -1};
}

Cell make_setting_cell(const std::string& value) {
  return {value.empty() ? "–" : to_qstring(value)};
}

}  // namespace

Table make_settings_table(const RunComparison& comparison) {
  Table table{{{"Setting", "Only settings that differ are listed.", true},
               {"A", "In the first run.", true},
               {"B", "In the second run.", true}}};
  for (const SettingDifference& difference : comparison.settings) {
    table.rows.push_back(
        {{to_qstring(difference.setting)}, make_setting_cell(difference.first), make_setting_cell(difference.second)});
  }
  return table;
}

Table make_metrics_table(const RunRecord& first, const RunRecord& second) {
  const std::vector<EvalProtocol> protocols = get_protocols(first);
  const auto [first_index, second_index] = find_common_protocol(protocols, get_protocols(second));
  const Column name_column =
      first_index < 0 ? Column{"No common evaluation", "Use Run > Evaluate on both runs with the same data.", true}
                      : Column{protocols[first_index].title, protocols[first_index].help, true};
  Table table{{name_column, {"A", "The first run."}, {"B", "The second run."}, {"Change", "From A to B."}}};
  const std::vector<MetricCard> first_cards = make_metric_cards(first, first_index, {});
  const std::vector<MetricCard> second_cards = make_metric_cards(second, second_index, {});
  for (std::size_t index = 0; index < first_cards.size(); ++index) {
    const MetricCard& a = first_cards[index];
    const MetricCard& b = second_cards[index];
    if (!a.number || !b.number) continue;
    table.rows.push_back(
        {{a.title}, {a.value_text, a.number}, {b.value_text, b.number}, make_change_cell(*a.number, *b.number)});
  }
  return table;
}

Table make_layer_comparison_table(const RunComparison& comparison) {
  const bool has_output_errors = std::ranges::all_of(comparison.layers, [](const LayerComparison& layer) {
    return layer.first_output_error && layer.second_output_error;
  });
  const QString help = has_output_errors
                           ? "Relative squared error of the layer's output against the reference model, on the common "
                             "evaluation data. Includes the error propagated from earlier layers."
                           : "Relative error of the layer on the calibration data of its run.";
  Table table{{{"Layer", "Double-click a row to see where the masks differ.", true},
               {"Error A", help},
               {"Error B", help},
               {"Change", "From A to B. The bar saturates at 4× and at 0.25× the error."},
               {"Sparsity A", "Fraction of the layer's weights that are pruned."},
               {"Sparsity B", "Fraction of the layer's weights that are pruned."},
               {"Bits A", "Bits per weight in the packed export."},
               {"Bits B", "Bits per weight in the packed export."}}};
  for (const LayerComparison& layer : comparison.layers) {
    const double first_error = has_output_errors ? *layer.first_output_error : layer.first.relative_error;
    const double second_error = has_output_errors ? *layer.second_output_error : layer.second.relative_error;
    Cell change = make_change_cell(first_error, second_error);
    if (change.number) change.bar = std::clamp(std::log2(first_error / second_error) / 2, -1.0, 1.0);
    table.rows.push_back({{.text = to_qstring(layer.first.name), .sort_key = table.rows.size()},
                          make_number_cell(first_error),
                          make_number_cell(second_error),
                          change,
                          make_percent_cell(layer.first.sparsity),
                          make_percent_cell(layer.second.sparsity),
                          make_number_cell(layer.first.bits_per_weight),
                          make_number_cell(layer.second.bits_per_weight)});
  }
  return table;
}

}  // namespace espalier::views
