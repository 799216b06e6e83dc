#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/api/analysis.h"
#include "core/api/engine.h"
#include "core/api/layer_preview.h"
#include "core/api/segmenter.h"

/// Resolves model and dataset names. Each function may download files.
namespace espalier::tasks {

ModelSource resolve_model(const std::string& model, const Job& job);
/// Resolves the exact model revision that `run` used.
ModelSource resolve_model(const RunRecord& run, const Job& job);

Corpus load_evaluation_corpus(const EvaluationSpec& spec, const Job& job);
engine::RunTexts load_run_corpora(const Recipe& recipe, const Job& job);

/// The loader uses `job`, which must outlive it.
engine::DataLoader make_data_loader(const Job& job);

// Interactive mask prediction.

engine::Segmenter load_mask_predictor(const std::string& model, const std::string& device, const Job& job);

/// Loads the run's quantized model or, if `use_reference`, its reference model.
engine::Segmenter load_mask_predictor(const std::filesystem::path& project_path,
                                      const std::optional<std::string>& run_id, bool use_reference,
                                      const std::string& device, const Job& job);

// The operations that the GUI and the CLI share. Each resolves its model and datasets by name, then calls the engine.
// An unset `run_id` means the newest run.

engine::ModelSummary open_model(const std::string& model, const Job& job);

RunRecord compress_model(const std::string& model, const Recipe& recipe, const std::filesystem::path& project_path,
                         const std::string& device, const Job& job, const engine::RunObserver& observer = {});

/// Adds the GGUF file or compressed-tensors directory `path` as a run of `reference`. An empty `reference` means the
/// model of the project's newest run.
RunRecord import_model(const std::filesystem::path& path, const std::string& reference, const Recipe& settings,
                       const std::filesystem::path& project_path, const std::string& device, const Job& job,
                       const engine::RunObserver& observer = {});

/// An unset `run_id` means the newest unfinished run.
RunRecord resume_run(const std::filesystem::path& project_path, const std::optional<std::string>& run_id,
                     const std::string& device, const Job& job, const engine::RunObserver& observer = {});

Evaluation evaluate_model(const std::string& model, const EvaluationSpec& spec, const std::string& device,
                          const Job& job);

/// `settings` supplies the evaluation options and the COCO files.
Evaluation evaluate_run(const std::filesystem::path& project_path, const std::optional<std::string>& run_id,
                        const Recipe& settings, const std::string& device, const Job& job);

SpeedMeasurement measure_speed(const std::filesystem::path& project_path, const std::optional<std::string>& run_id,
                               const std::string& device, const Job& job);

std::uintmax_t export_run(const std::filesystem::path& project_path, const std::optional<std::string>& run_id,
                          ExportFormat format, const std::filesystem::path& destination, const Job& job);

std::vector<engine::ExportOption> list_export_options(const std::filesystem::path& project_path,
                                                      const std::string& run_id, const Job& job);

/// `model` is usually the directory of a packed export.
std::uintmax_t convert_model(const std::string& model, ExportFormat format, const std::filesystem::path& destination,
                             const Job& job);

// Tasks that analyze a language model run.

// These two functions never download: they throw InputError if the model is not local or cached.
engine::RunEstimate estimate_run(const std::string& model, const Recipe& requested_recipe,
                                 const std::filesystem::path& project_path, const std::string& device,
                                 const Job& job = {});
/// The result is valid for every run of the same model.
engine::OriginalWeights load_reference_weights(const RunRecord& run, const Job& job);

engine::RunReplay replay_run(const std::filesystem::path& project_path, const std::string& run_id,
                             const std::string& device, const Job& job);

/// Uses the evaluation text of the run's recipe.
std::vector<Ablation> run_ablation(const std::filesystem::path& project_path, const std::optional<std::string>& run_id,
                                   std::optional<int> sequence_count, const std::string& device, const Job& job);

engine::Continuations generate_text(const std::filesystem::path& project_path, const std::vector<std::string>& run_ids,
                                    const engine::GenerationConfig& generation_config, const std::string& device,
                                    const Job& job, const engine::ContinuationObserver& observer = {});

}  // namespace espalier::tasks
