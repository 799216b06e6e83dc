#include "app/cli/command_result.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include <map>
#include <ranges>

#include "core/common/files.h"
#include "core/common/json.h"

namespace espalier::cli {
namespace {

using Json = nlohmann::json;

constexpr const char* kSampleTextCaveat =
    "The sample text is model-written, so these metrics are not comparable with published ones.\n";

bool is_readable(const RunRecord& run) {
  return !run.model.name.empty();
}

std::string format_protocol(const Evaluation& evaluation) {
  if (evaluation.kind == EvaluationKind::text) {
    return fmt::format("{}, {} x {} tokens, hash {}", evaluation.data_name, evaluation.sample_count,
                       evaluation.sequence_length, evaluation.data_hash);
  }
  const int skipped_count = evaluation.skipped_file_count;
  return fmt::format("{} images of {}{}, {} boxes and {} clicks, hash {}", evaluation.sample_count,
                     evaluation.data_name,
                     skipped_count > 0 ? fmt::format(" (skipping {} other files)", skipped_count) : "",
                     evaluation.box_prompt_count, evaluation.click_prompt_count, evaluation.data_hash);
}

std::string format_field(std::string_view name, const std::string& value) {
  return fmt::format("  {:<24}{}\n", name, value);
}

std::string format_evaluation(const Evaluation& evaluation) {
  std::string text = fmt::format("Evaluated on {}, in {:.1f} s\n", format_protocol(evaluation), evaluation.seconds);
  for (const MetricInfo* metric : get_metrics(evaluation.kind)) {
    if (const auto value = evaluation.find_metric(*metric))
      text += format_field(metric->label, format_metric(*metric, *value));
  }
  if (const int count = evaluation.maskless_annotation_count; count > 0) {
    text += format_field("Without a mask", fmt::format("{} annotations, excluded from ground-truth IoU", count));
  }
  return evaluation.is_sample_text ? text + kSampleTextCaveat : text;
}

const char* get_deployment_mode(const RunRecord& run) {
  return run.recipe.runtime == Runtime::onnx ? "deployable" : "simulated";
}

Json to_format_json(const LayerConfig& config) {
  return config.quant_scheme ? Json(get_format_name(config)) : Json();
}

}  // namespace

std::string format_export_size(std::int64_t bytes, const Recipe& recipe) {
  if (recipe.method == Method::imported) return format_byte_size(bytes) + ", as imported";
  return format_byte_size(bytes) + (recipe.runtime ? " for " + to_string(*recipe.runtime) : ", packed");
}

CommandResult make_result(std::string text, const Json& json) {
  return {std::move(text), to_json_text(json) + '\n'};
}

Json to_summary_json(const RunRecord& run) {
  const bool has_layers = !run.layers.empty();
  Json json{{"run", run.id.empty() ? Json() : Json(run.id)},
            {"parent_run", run.parent_id.empty() ? Json() : Json(run.parent_id)},
            {"name", run.name},
            {"notes", run.notes},
            {"state", to_string(run.state)},
            {"failure", run.failure_reason.empty() ? Json() : Json(run.failure_reason)},
            {"created", run.created_at},
            {"model", run.model.name},
            {"revision", run.model.revision.empty() ? Json() : Json(run.model.revision)},
            {"recipe", is_readable(run) ? Json(run.recipe) : Json()},
            {"device", run.device},
            {"versions", run.versions},
            {"embedding_format", to_format_json(run.plan.embedding)},
            {"lm_head_format", to_format_json(run.plan.lm_head)},
            {"block_count", run.block_count},
            {"finished_blocks", run.get_finished_block_count()},
            {"sparsity", has_layers ? Json(run.get_mean_sparsity()) : Json()},
            {"bits_per_weight", has_layers ? Json(run.get_mean_bits_per_weight()) : Json()},
            {"parameters", run.parameter_count},
            {"dense_bytes", run.reference_bytes},
            {"packed_bytes", run.packed_bytes},
            {"export_bytes", run.export_bytes > 0 ? Json(run.export_bytes) : Json()},
            {"has_weights", run.has_weights},
            {"damage", run.ablations},
            {"evaluations", run.evaluations},
            {"speeds", run.speed_measurements}};
  const Evaluation first_evaluation = run.evaluations.empty() ? Evaluation{} : run.evaluations.front();
  json["seconds"] = {{"compress", has_layers ? Json(run.compress_seconds) : Json()},
                     {"evaluate", run.evaluations.empty() ? Json() : Json(first_evaluation.seconds)}};
  // Every run has the keys of the text metrics.
  write_metric_keys(EvaluationKind::text, first_evaluation, json);
  if (run.kind == ModelKind::sam) {
    write_metric_keys(EvaluationKind::images, first_evaluation, json);
    json["bimodal"] = run.bimodal_attentions;
    json["standing"] = get_deployment_mode(run);
  }
  return json;
}

std::string format_run_entry(const RunRecord& run) {
  std::string text = fmt::format("{:<15}  {:<7}", run.id, to_string(run.state));
  if (is_readable(run)) text += fmt::format("  {}  {}", format_recipe(run.recipe), run.model.name);
  text += '\n';
  if (!run.name.empty()) text += fmt::format("    name: {}\n", run.name);
  if (!run.notes.empty()) text += fmt::format("    notes: {}\n", run.notes);
  if (!run.has_weights) text += "    weights discarded\n";
  if (run.block_count > 0 && run.state != RunState::done) {
    text += fmt::format("    {} of {} blocks saved\n", run.get_finished_block_count(), run.block_count);
  }
  if (!run.failure_reason.empty()) text += fmt::format("    {}\n", run.failure_reason);
  if (run.kind == ModelKind::sam) text += fmt::format("    {}\n", get_deployment_mode(run));
  for (const Evaluation& evaluation : run.evaluations) {
    text += fmt::format("    {} on {}\n", format_headline(evaluation), format_protocol(evaluation));
  }
  for (const SpeedMeasurement& speed : run.speed_measurements) text += fmt::format("    {}\n", format_speed(speed));
  return text;
}

CommandResult make_run_result(const RunRecord& run) {
  std::string text = fmt::format("Run {}: {} of {}\n", run.id, format_recipe(run.recipe), run.model.name);
  if (run.kind == ModelKind::sam) {
    text += format_field("Mode", get_deployment_mode(run));
    for (const std::string& attention : run.bimodal_attentions) text += format_field("Bimodal keys", attention);
  } else {
    text +=
        format_field("Sparsity", fmt::format("{:.1f}% of {} layers", 100 * run.get_mean_sparsity(), run.layers.size()));
  }
  text += format_field("Bits per weight", fmt::format("{:.2f}", run.get_mean_bits_per_weight()));
  if (run.kind == ModelKind::language) text += format_field("Weight formats", describe_formats(run.plan));
  if (run.export_bytes > 0) text += format_field("Export size", format_export_size(run.export_bytes, run.recipe));
  text += format_field("Time", fmt::format("{:.1f} s on {}", run.compress_seconds, run.device));
  for (const Evaluation& evaluation : run.evaluations) text += format_evaluation(evaluation);

  Json json = to_summary_json(run);
  json["layers"] = run.layers;

  std::map<std::string, Json> formats;
  for (const PlannedLayer& layer : run.plan.layers) formats[layer.module] = to_format_json(layer.config);
  for (Json& layer : json["layers"]) layer["weight_format"] = formats[layer["name"]];
  return make_result(text, json);
}

CommandResult make_run_list_result(const std::vector<RunRecord>& runs) {
  std::string text = runs.empty() ? "No runs yet.\n" : "";
  Json entries = Json::array();
  bool has_sample_text = false;
  for (const RunRecord& run : runs) {
    text += format_run_entry(run);
    entries.push_back(to_summary_json(run));
    has_sample_text |= std::ranges::any_of(run.evaluations, &Evaluation::is_sample_text);
  }
  return make_result(has_sample_text ? text + kSampleTextCaveat : text, {{"runs", entries}});
}

CommandResult make_evaluation_result(const Evaluation& evaluation) {
  Json json = evaluation;
  json["seconds"] = {{"compress", nullptr}, {"evaluate", evaluation.seconds}};
  return make_result(format_evaluation(evaluation), json);
}

CommandResult make_export_result(const std::string& destination, ExportFormat format, std::uintmax_t bytes) {
  return make_result(fmt::format("Wrote {} to {}\n", format_byte_size(bytes), destination),
                     {{"format", get_format_info(format).name}, {"path", destination}, {"bytes", bytes}});
}

CommandResult make_recipe_result(const Recipe& recipe, const std::string& destination) {
  return make_result(destination.empty() ? to_json_text(recipe, 2) + '\n'
                                         : fmt::format("Saved {} to {}\n", format_recipe(recipe), destination),
                     recipe);
}

CommandResult make_speed_result(const SpeedMeasurement& speed) {
  return make_result(fmt::format("The run is {}\n", format_speed(speed)), speed);
}

CommandResult make_family_list_result(const std::vector<engine::FamilySummary>& families) {
  const auto format_row = [](const auto&... cells) { return fmt::format("{:<18}{:<37}{}\n", cells...); };
  std::string text = format_row("Family", "model_type", "Export formats");
  Json entries = Json::array();
  for (const engine::FamilySummary& family : families) {
    const std::vector<std::string_view> formats(
        std::from_range, family.export_formats |
                             std::views::transform([](ExportFormat format) { return get_format_info(format).name; }));
    text += format_row(family.name, fmt::to_string(fmt::join(family.model_types, ", ")),
                       fmt::to_string(fmt::join(formats, ", ")));
    entries.push_back({{"name", family.name}, {"model_types", family.model_types}, {"export_formats", formats}});
  }
  return make_result(text, {{"families", entries}});
}

CommandResult make_self_test_result(const std::string& device, const std::vector<KernelCheck>& checks) {
  std::string text = device + '\n';
  Json entries = Json::array();
  for (const KernelCheck& check : checks) {
    text += fmt::format("  {:<24}{:<8}differs by {:.1e}\n", check.name, check.has_passed() ? "ok" : "FAILED",
                        check.relative_error);
    entries.push_back({{"name", check.name}, {"passed", check.has_passed()}, {"difference", check.relative_error}});
  }
  CommandResult result = make_result(text, {{"device", device}, {"checks", entries}});
  result.is_failure = !std::ranges::all_of(checks, &KernelCheck::has_passed);
  return result;
}

CommandResult make_error_result(const std::string& message) {
  return make_result("", {{"error", message}});
}

}  // namespace espalier::cli
