#include "core/project/sam_statistics.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <string_view>
#include <type_traits>

#include "core/common/errors.h"
#include "core/common/json.h"
#include "core/project/run_artifact.h"

namespace espalier {

NLOHMANN_JSON_SERIALIZE_ENUM(AttentionKind, {{AttentionKind::encoder, "encoder"},
                                             {AttentionKind::token_self, "token_self"},
                                             {AttentionKind::token_to_image, "token_to_image"},
                                             {AttentionKind::image_to_token, "image_to_token"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TauCandidate, tau, error)

void to_json(nlohmann::json& row, const QuantizerRecord& record) {
  row = {
      {"module", record.module}, {"tensor", record.tensor}, {"bits", record.bits}, {"damage", record.ablation_error}};
}

void from_json(const nlohmann::json& row, QuantizerRecord& record) {
  record = {row.at("module"), row.at("tensor"), row.at("bits"), row.at("damage")};
}

namespace {

using nlohmann::json;

constexpr const char* kStatisticsName = "sam";

template <typename Element>
constexpr DataType kElementDataType = std::is_same_v<Element, double>  ? DataType::f64
                                      : std::is_same_v<Element, float> ? DataType::f32
                                                                       : DataType::u8;

/// Stores a non-owning view: `values` must stay alive until `statistics` is written.
template <typename Values>
void write_array(RunArtifact& statistics, const std::string& key, const Values& values) {
  if (values.empty()) return;
  statistics.tensors[key] = {.type = kElementDataType<typename Values::value_type>,
                             .shape = {std::ssize(values)},
                             .bytes = std::as_bytes(std::span(values))};
}

template <typename Values>
void read_array(const RunArtifact& statistics, const std::string& key, Values& values) {
  using Element = Values::value_type;
  const auto found = statistics.tensors.find(key);
  if (found == statistics.tensors.end()) return;
  if (found->second.type != kElementDataType<Element>)
    throw InputError("the run's {} is corrupt: unexpected dtype", key);
  const std::span elements = found->second.as_span<Element>();
  values.assign_range(elements);
}

json get_table(const RunArtifact& statistics, const std::string& key) {
  const auto found = statistics.tables.find(key);
  return found != statistics.tables.end() ? found->second : json::array();
}

void for_each_distribution(auto& attention, const auto& visit) {
  visit("keys_before", attention.keys_before);
  visit("keys_after", attention.keys_after);
  visit("queries_before", attention.queries_before);
  visit("queries_after", attention.queries_after);
}

void visit_columns(auto& attention, const auto& visit) {
  visit("name", attention.name);
  visit("kind", attention.kind);
  visit("is_folded", attention.is_transformed);
  visit("is_relative_to_row_peak", attention.is_relative_to_row_max);
  visit("bits", attention.bits);
  visit("tau", attention.tau);
  visit("scale", attention.scale);
  for_each_distribution(attention, [&](const std::string& key_prefix, auto& distribution) {
    visit(key_prefix + "_low", distribution.density.low);
    visit(key_prefix + "_high", distribution.density.high);
  });
}

void visit_quant_params(const std::string& key_prefix, auto& quant_params, const auto& visit) {
  visit(key_prefix + "_scale", quant_params.scale);
  visit(key_prefix + "_zero", quant_params.zero_point);
  visit(key_prefix + "_bits", quant_params.bits);
}

void visit_arrays(auto& attention, const auto& visit) {
  visit(attention.name + ".probabilities", attention.probability_histogram);
  for_each_distribution(attention, [&](const std::string& key_prefix, auto& distribution) {
    const std::string prefix = attention.name + "." + key_prefix;
    visit(prefix + ".density", distribution.density.values);
    visit(prefix + ".channel_lows", distribution.channel_mins);
    visit(prefix + ".channel_means", distribution.channel_means);
    visit(prefix + ".channel_highs", distribution.channel_maxes);
  });
}

void visit_score(auto& score, const auto& visit) {
  visit("path", score.path);
  visit("width", score.width);
  visit("height", score.height);
  visit("prompts", score.prompt_count);
  visit("iou_to_float", score.iou_to_reference);
  visit("worst_left", score.worst_box.left);
  visit("worst_top", score.worst_box.top);
  visit("worst_right", score.worst_box.right);
  visit("worst_bottom", score.worst_box.bottom);
  visit("worst_iou", score.worst_iou);
}

std::string get_gallery_name(const Evaluation& evaluation) {
  // The hash may come from an untrusted project, so it must not escape the run directory.
  std::string name = "gallery-" + evaluation.data_hash;
  std::ranges::replace(name, '/', '-');
  return name;
}

std::string consume_line(std::string_view& text) {
  std::string line(text.substr(0, text.find('\n')));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

}  // namespace

void store_quantizer_statistics(const Project& project, const std::string& run_id,
                                const QuantizerStatistics& statistics) {
  RunArtifact stored;
  stored.tables["quantizers"] = statistics.quantizers;
  stored.tables["totals"].push_back({{"bit_operation_ratio", statistics.bit_operation_ratio}});
  for (const AttentionRecord& attention : statistics.attentions) {
    json& row = stored.tables["attentions"].emplace_back();
    visit_columns(attention, make_row_writer(row));
    for_each_distribution(attention, [&](const std::string& key_prefix, const ActivationDistribution& distribution) {
      const UniformQuantParams quant_params = distribution.quant_params.value_or(UniformQuantParams{});
      visit_quant_params(key_prefix, quant_params, make_row_writer(row));
    });
    visit_arrays(attention, [&](const std::string& key, const auto& values) { write_array(stored, key, values); });
    stored.tables[attention.name + ".trials"] = attention.tau_candidates;
  }
  project.write_artifact(run_id, kStatisticsName, stored);
}

QuantizerStatistics load_quantizer_statistics(const Project& project, const std::string& run_id) {
  const RunArtifact stored = project.read_artifact(run_id, kStatisticsName);
  QuantizerStatistics statistics;
  get_table(stored, "quantizers").get_to(statistics.quantizers);
  for (const json& row : get_table(stored, "totals"))
    row.at("bit_operation_ratio").get_to(statistics.bit_operation_ratio);
  for (const json& row : get_table(stored, "attentions")) {
    AttentionRecord& attention = statistics.attentions.emplace_back();
    visit_columns(attention, make_row_reader(row));
    for_each_distribution(attention, [&](const std::string& key_prefix, ActivationDistribution& distribution) {
      UniformQuantParams quant_params;
      visit_quant_params(key_prefix, quant_params, make_row_reader(row));
      if (quant_params.bits > 0) distribution.quant_params = quant_params;
    });
    visit_arrays(attention, [&](const std::string& key, auto& values) { read_array(stored, key, values); });
    get_table(stored, attention.name + ".trials").get_to(attention.tau_candidates);
  }
  return statistics;
}

void store_gallery(const Project& project, const std::string& run_id, const Evaluation& evaluation,
                   const std::vector<ImageScore>& scores) {
  RunArtifact stored;
  // Stored as lines, because a table would pad every row to the longest RLE string.
  std::string mask_lines;
  for (const ImageScore& score : scores) {
    visit_score(score, make_row_writer(stored.tables["photos"].emplace_back()));
    mask_lines += score.reference_rle + '\n' + score.quantized_rle + '\n';
  }
  write_array(stored, "masks", mask_lines);
  project.write_artifact(run_id, get_gallery_name(evaluation), stored);
}

std::vector<ImageScore> load_gallery(const Project& project, const std::string& run_id, const Evaluation& evaluation) {
  const RunArtifact stored = project.read_artifact(run_id, get_gallery_name(evaluation));
  std::string mask_lines;
  read_array(stored, "masks", mask_lines);
  std::string_view remaining_lines = mask_lines;
  std::vector<ImageScore> scores;
  for (const json& row : get_table(stored, "photos")) {
    ImageScore& score = scores.emplace_back();
    visit_score(score, make_row_reader(row));
    score.reference_rle = consume_line(remaining_lines);
    score.quantized_rle = consume_line(remaining_lines);
  }
  return scores;
}

}  // namespace espalier
