#include "core/export/model_card.h"

#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/common/files.h"
#include "core/common/json.h"
#include "core/common/numbers.h"
#include "core/config/recipe.h"

namespace espalier {
namespace {

constexpr std::string_view kFormatHeading = "\n## Format\n\n";
constexpr std::string_view kActivationsLabel = "\n- Activation format: ";
constexpr std::string_view kCredit = "Compressed with Espalier: ";
constexpr std::string_view kMetricsHeading = "\n## Metrics\n\n";

std::string escape_markdown(std::string_view text) {
  constexpr std::string_view kMarkup = "\\`*_[]<>&|#!~$";
  std::string markdown;
  for (const char character : text) {
    if (kMarkup.contains(character)) markdown += '\\';
    markdown += static_cast<unsigned char>(character) < ' ' ? ' ' : character;
  }
  return markdown;
}

std::string format_front_matter(const RunRecord& run, const std::string& license) {
  std::string fields;
  if (get_public_name(run.model.name) == run.model.name)
    fields += fmt::format("base_model: {}\n", to_json_text(run.model.name));
  if (!license.empty()) fields += fmt::format("license: {}\n", to_json_text(license));
  return fmt::format("---\n{}tags:\n- espalier\n---\n\n", fields);
}

std::string describe_data(const Evaluation& evaluation) {
  if (evaluation.kind == EvaluationKind::images) {
    return fmt::format("{} images, with {} box and {} click prompts", evaluation.sample_count,
                       evaluation.box_prompt_count, evaluation.click_prompt_count);
  }
  // The name of a dataset may be followed by a remark in parentheses.
  const bool is_public =
      evaluation.is_sample_text || is_public_dataset(evaluation.data_name.substr(0, evaluation.data_name.find(" (")));
  return fmt::format("{}{}, {} x {} tokens", is_public ? escape_markdown(evaluation.data_name) : "local text",
                     evaluation.is_sample_text ? " (not comparable with published results)" : "",
                     evaluation.sample_count, evaluation.sequence_length);
}

std::string format_metrics(const RunRecord& run) {
  std::vector<std::string> sections;
  for (const Evaluation& evaluation : run.evaluations) {
    std::string& section =
        sections.emplace_back(fmt::format("On {}:\n\n| metric | value |\n|---|---|\n", describe_data(evaluation)));
    for (const MetricInfo* metric : get_metrics(evaluation.kind)) {
      if (const auto value = evaluation.find_metric(*metric))
        section += fmt::format("| {} | {} |\n", metric->label, format_metric(*metric, *value));
    }
  }
  return sections.empty() ? "This run was not evaluated.\n" : fmt::to_string(fmt::join(sections, "\n"));
}

/// Uses an indented code block because, unlike a fenced one, its content cannot terminate it.
std::string format_recipe_block(const Recipe& recipe) {
  std::string block = "    ";
  for (const char character : to_json_text(redact_local_sources(recipe), 2))
    block += character == '\n' ? "\n    " : std::string(1, character);
  return block + '\n';
}

std::string make_format_section(ExportFormat format) {
  return fmt::format("{}`{}`. {} It loads in {}.\n", kFormatHeading, get_format_info(format).name,
                     get_format_info(format).summary, get_format_info(format).loaders);
}

}  // namespace

std::string get_public_name(const std::string& model) {
  return model.starts_with('/') || model.starts_with('.') ? "Compressed model" : model;
}

std::string read_license(const std::filesystem::path& model_directory) {
  const std::filesystem::path path = model_directory / kModelCardFile;
  if (!std::filesystem::is_regular_file(path)) return "";
  const MappedFile card(path);
  const std::string_view text = card.get_text();
  if (!text.starts_with("---")) return "";
  constexpr std::string_view kKey = "\nlicense:";
  constexpr std::string_view kIdentifierCharacters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_+";
  const std::size_t key_offset = text.substr(0, text.find("\n---")).find(kKey);
  if (key_offset == std::string_view::npos) return "";
  // The value may be quoted, or be the first item of a list.
  std::string_view value = text.substr(key_offset + kKey.size());
  value.remove_prefix(std::min(value.size(), value.find_first_not_of(" \r\n-[\"'")));
  const std::size_t end = std::min(value.size(), value.find_first_not_of(kIdentifierCharacters));
  return value.substr(end).starts_with(':') ? "" : std::string(value.substr(0, end));
}

std::string make_placeholder_card(RunRecord run, ExportFormat format) {
  if (run.recipe.evaluation.sample_count != 0 && run.evaluations.empty()) {
    Evaluation& evaluation = run.evaluations.emplace_back(get_evaluation_kind(run.kind));
    for (const MetricInfo* metric : get_metrics(evaluation.kind)) {
      if (!metric->needs_experts || run.has_experts()) evaluation.metrics[metric] = {.tail = 0};
    }
  }
  const ExportSettings settings{
      .format = format, .model_card = make_model_card(run, format), .runtime = run.recipe.runtime};
  return settings.model_card + make_usage_section(run.kind, settings, {.files = {{.name = "model-Q4_K-100MB.gguf"}}},
                                                  format == ExportFormat::compressed_tensors);
}

std::string make_usage_section(ModelKind kind, const ExportSettings& settings, const ExportPlan& plan,
                               bool keeps_activations) {
  std::string section = fmt::format("\nSize: {}.", format_byte_size(static_cast<std::int64_t>(plan.get_byte_count())));
  if (kind == ModelKind::sam) return section + '\n';
  if (!keeps_activations && settings.model_card.contains(kActivationsLabel))
    section += " This export is weights only, while the metrics above include the quantization of activations.";
  const ExportFormat format = settings.format;
  std::string command = R"(transformers.pipeline("text-generation", "DIRECTORY")("Once upon a time"))";
  if (format == ExportFormat::gguf) command = "llama-cli -m " + plan.files.at(0).name;
  if (format == ExportFormat::packed) command = "espalier-cli export DIRECTORY --format dense --out NEW_DIRECTORY";
  if (format == ExportFormat::compressed_tensors && settings.runtime == Runtime::vllm) command = "vllm serve DIRECTORY";
  return section + fmt::format(" To run it:\n\n    {}\n", command);
}

std::string make_model_card(const RunRecord& run, ExportFormat format, const std::string& license) {
  std::string card = fmt::format("{}# {}\n\n{}{}. ", format_front_matter(run, license),
                                 escape_markdown(get_public_name(run.model.name)), kCredit, format_recipe(run.recipe));
  card += fmt::format("The linear layers have {:.1f}% sparsity, and take {:.2f} bits per weight when packed.\n",
                      100 * run.get_mean_sparsity(), run.get_mean_bits_per_weight());
  card += fmt::format("\n- License: {}", license.empty() ? "that of the original model" : escape_markdown(license));
  if (run.kind == ModelKind::language) card += "\n- Weight formats: " + describe_formats(run.plan);
  if (run.recipe.activation_format != nullptr)
    card += fmt::format("{}{}, per token", kActivationsLabel, run.recipe.activation_format->name);
  card += '\n';
  const bool is_weights_only = run.kind == ModelKind::sam && format == ExportFormat::dense;
  card += fmt::format(
      "{}{}{}\n## Recipe\n\n{}\nMade by {}, on {}.\n", kMetricsHeading,
      is_weights_only ? "This export is weights only: its activations stay in float, as in the metrics below.\n\n" : "",
      format_metrics(run), format_recipe_block(run.recipe), escape_markdown(run.versions), escape_markdown(run.device));
  card += make_format_section(format);
  return card;
}

std::string replace_format_section(std::string_view card, ExportFormat format) {
  const std::size_t section_offset = card.rfind(kFormatHeading);
  // A card without `kMetricsHeading` is from an earlier release, and may contain local file names.
  if (section_offset == std::string_view::npos || !card.contains(kCredit) || !card.contains(kMetricsHeading)) return "";
  const bool drops_activations = format == ExportFormat::dense && card.contains(" IoU ");
  return std::string(card.substr(0, section_offset)) + make_format_section(format) +
         (drops_activations
              ? "This export is weights only: its activations stay in float, so the metrics above do not apply.\n"
              : "");
}

}  // namespace espalier
