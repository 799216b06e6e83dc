#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "core/config/run_record.h"
#include "core/config/runtime.h"
#include "core/export/llm_formats.h"

/// Generates an export's README.md. It omits local paths, file names, and the run's name and notes.
namespace espalier {

/// Returns `model` if it is a Hugging Face id, or a generic name for a local path.
std::string get_public_name(const std::string& model);

/// `license` is the source model's license identifier, or empty.
std::string make_model_card(const RunRecord& run, ExportFormat format, const std::string& license = {});
/// A card of about the size that it will have after evaluation, for size estimates.
std::string make_placeholder_card(RunRecord run, ExportFormat format);
/// The end of `settings.model_card`: the size of `plan`, and how to run it. `keeps_activations` is false if the export
/// drops the quantization of a W8A8 run's activations.
std::string make_usage_section(ModelKind kind, const ExportSettings& settings, const ExportPlan& plan,
                               bool keeps_activations);

/// The value of `license` in the front matter of the README.md in a model's directory, or empty.
std::string read_license(const std::filesystem::path& model_directory);

/// Returns `card` with its Format section set to `format`, or empty if Espalier did not generate `card`.
std::string replace_format_section(std::string_view card, ExportFormat format);

}  // namespace espalier
