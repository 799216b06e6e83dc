#include "core/project/run_analysis.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "core/common/files.h"
#include "core/common/hash.h"
#include "core/common/json.h"
#include "core/project/run_artifact.h"

namespace espalier {
namespace {

constexpr const char* kTokensTable = "tokens";
constexpr const char* kLayersTable = "layers";

/// Hashed, because the result is used as a file name and `evaluation` may have been read from an untrusted file.
std::string get_artifact_name(const Evaluation& evaluation) {
  const std::string key = fmt::format("{} {}", evaluation.data_hash, evaluation.sequence_length);
  return "evaluation-" + compute_hash(key);
}

void for_each_field(auto& token, const auto& visit) {
  visit("text", token.text);
  visit("kl", token.kl);
  visit("dense_loss", token.reference_loss);
  visit("loss", token.loss);
}

using Json = nlohmann::json;

/// Every value of the run's recipe, keyed by a name such as "calibration samples".
std::map<std::string, std::string> flatten_settings(const RunRecord& run) {
  const Recipe& recipe = run.recipe;
  Json json = recipe;
  json["model"] = run.model.name;
  json["device"] = run.device;
  json["method"] = get_method_info(recipe.method).display_name;
  if (recipe.sparsity) json["sparsity"] = to_string(*recipe.sparsity);
  if (recipe.file_size_limit) json["file_size"] = format_byte_size(*recipe.file_size_limit);
  if (recipe.quantization && recipe.quantization->group_size == QuantScheme::kPerRow) {
    json["quantization"]["group_size"] = "row";
  }
  std::vector<std::string> rules;
  rules.reserve(recipe.layer_rules.size());
  for (const LayerRule& rule : recipe.layer_rules) rules.push_back(to_string(rule));
  json.erase("layers");
  json["layer_rules"] = fmt::to_string(fmt::join(rules, "; "));

  std::map<std::string, std::string> settings;
  const Json flattened = json.flatten();
  for (const auto& item : flattened.items()) {
    std::string name = item.key().substr(1);
    std::ranges::replace_if(name, [](char character) { return character == '/' || character == '_'; }, ' ');
    const Json& value = item.value();
    if (value.is_boolean()) {
      settings[name] = value.get<bool>() ? "yes" : "no";
    } else if (!value.is_null()) {
      settings[name] = value.is_string() ? value.get<std::string>() : to_json_text(value);
    }
  }
  return settings;
}

std::vector<SettingDifference> diff_settings(const RunRecord& first, const RunRecord& second) {
  std::map<std::string, SettingDifference> settings_by_name;
  for (const auto& [name, value] : flatten_settings(first)) settings_by_name[name].first = value;
  for (const auto& [name, value] : flatten_settings(second)) settings_by_name[name].second = value;
  std::vector<SettingDifference> differences;
  for (const auto& [name, values] : settings_by_name) {
    if (values.first != values.second) differences.push_back({name, values.first, values.second});
  }
  return differences;
}

std::optional<CommonEvaluation> find_common_evaluation(const Project& project, const RunRecord& first,
                                                       const RunRecord& second) {
  for (auto first_evaluation = first.evaluations.rbegin(); first_evaluation != first.evaluations.rend();
       ++first_evaluation) {
    const auto second_evaluation = std::ranges::find_if(second.evaluations, [&](const Evaluation& other) {
      return other.kind == EvaluationKind::text && other.has_same_data(*first_evaluation);
    });
    if (second_evaluation == second.evaluations.end()) continue;
    std::optional<EvaluationDetail> first_detail = load_evaluation_detail(project, first.id, *first_evaluation);
    std::optional<EvaluationDetail> second_detail = load_evaluation_detail(project, second.id, *second_evaluation);
    if (!first_detail || !second_detail) return CommonEvaluation{*first_evaluation, *second_evaluation};
    return CommonEvaluation{*first_evaluation, *second_evaluation, std::move(*first_detail), std::move(*second_detail)};
  }
  return std::nullopt;
}

std::optional<double> find_output_error(const EvaluationDetail& detail, const LayerRecord& layer) {
  const auto found = detail.output_errors.find(layer.name);
  return found == detail.output_errors.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

void store_evaluation_detail(const Project& project, const std::string& run_id, const Evaluation& evaluation,
                             const EvaluationDetail& detail) {
  RunArtifact artifact;
  for (const TokenMetrics& token : detail.tokens)
    for_each_field(token, make_row_writer(artifact.tables[kTokensTable].emplace_back()));
  for (const auto& [name, error] : detail.output_errors) {
    artifact.tables[kLayersTable].push_back({{"name", name}, {"output_error", error}});
  }
  project.write_artifact(run_id, get_artifact_name(evaluation), artifact);
}

std::optional<EvaluationDetail> load_evaluation_detail(const Project& project, const std::string& run_id,
                                                       const Evaluation& evaluation) {
  RunArtifact artifact = project.read_artifact(run_id, get_artifact_name(evaluation));
  if (artifact.tables.empty()) return std::nullopt;
  EvaluationDetail detail;
  for (const nlohmann::json& row : artifact.tables[kTokensTable])
    for_each_field(detail.tokens.emplace_back(), make_row_reader(row));
  for (const nlohmann::json& row : artifact.tables[kLayersTable]) {
    detail.output_errors[row.at("name").get<std::string>()] = row.at("output_error").get<double>();
  }
  return detail;
}

RunComparison compare_runs(const Project& project, const RunRecord& first, const RunRecord& second) {
  RunComparison comparison{.settings = diff_settings(first, second),
                           .evaluation = find_common_evaluation(project, first, second)};
  if (first.model.get_weights_hash() != second.model.get_weights_hash()) return comparison;
  for (const LayerRecord& layer : first.layers) {
    const auto other = std::ranges::find(second.layers, layer.name, &LayerRecord::name);
    if (other == second.layers.end()) continue;
    LayerComparison& layer_comparison = comparison.layers.emplace_back(LayerComparison{layer, *other});
    if (!comparison.evaluation) continue;
    layer_comparison.first_output_error = find_output_error(comparison.evaluation->first_detail, layer);
    layer_comparison.second_output_error = find_output_error(comparison.evaluation->second_detail, layer);
  }
  return comparison;
}

void store_size_curve(const Project& project, const std::string& run_id, const std::vector<SizeCurvePoint>& curve) {
  RunArtifact artifact;
  for (const auto& [bytes, kl] : curve) artifact.tables["points"].push_back({{"bytes", bytes}, {"kl", kl}});
  project.write_artifact(run_id, kSizeCurveArtifact, artifact);
}

std::vector<SizeCurvePoint> load_size_curve(const Project& project, const std::string& run_id) {
  RunArtifact artifact = project.read_artifact(run_id, kSizeCurveArtifact);
  std::vector<SizeCurvePoint> curve;
  for (const nlohmann::json& row : artifact.tables["points"]) curve.push_back({row.at("bytes"), row.at("kl")});
  return curve;
}

}  // namespace espalier
