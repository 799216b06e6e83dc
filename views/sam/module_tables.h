#pragma once

#include <QString>
#include <functional>
#include <string>
#include <vector>

#include "core/project/sam_statistics.h"
#include "views/common/selection.h"
#include "views/common/table.h"

namespace espalier::views {

/// Such as "token to image".
QString get_attention_kind_name(AttentionKind kind);
/// Such as "Encoder 3" or "Decoder 0, token to image".
QString get_attention_title(const AttentionRecord& attention);

/// Whether `layer` is `module` or one of its submodules.
bool is_in_module(const LayerRecord& layer, const std::string& module);
/// Returns the index of the first layer of `run` in `module`, or -1.
int find_first_layer(const RunRecord* run, const std::string& module);

/// One row per attention module, in model order. The current row is synchronized with the selected layer both ways.
class AttentionList : public TableView {
 public:
  using SelectionCallback = std::function<void(const AttentionRecord&)>;

  AttentionList(const char* name, const QString& title, Selection& selection, SelectionCallback on_select);

  /// The default row is the first token-to-image attention, because those modules have the bimodal keys.
  void set_attentions(const std::vector<AttentionRecord>& attentions);
  const std::vector<AttentionRecord>& get_attentions() const { return attentions_; }
  /// `table` must have one row per attention. A name column is prepended.
  void show_metrics(Table table);

  QSize sizeHint() const override;

 private:
  /// Returns -1 if the selected layer belongs to no attention.
  int find_selected_layer_row() const;
  void select_attention(int row);

  Selection& selection_;
  SelectionCallback on_select_;
  std::vector<AttentionRecord> attentions_;
  int current_row_ = -1;
};

/// Lists a run's quantizers by descending output error. Selecting a row selects its layer.
class QuantizerRanking : public TableView {
 public:
  enum ColumnIndex { module, tensor, bits, output_error };

  explicit QuantizerRanking(Selection& selection);

  void show_statistics(const QuantizerStatistics& statistics);

 private:
  std::vector<QuantizerRecord> sorted_quantizers_;
};

}  // namespace espalier::views
