#include "app/tasks/tasks.h"

#include <algorithm>

#include "app/inputs/images.h"
#include "app/inputs/inputs.h"
#include "core/api/engine.h"
#include "core/config/run_record.h"

namespace espalier::tasks {
namespace {

RunRecord get_sam_run(const Project& project, const std::optional<std::string>& run_id) {
  RunRecord run = project.read_run(run_id);
  if (run.kind != ModelKind::sam) throw InputError("run {} is of a language model; expected Segment Anything", run.id);
  return run;
}

RunImages load_run_images(const Recipe& recipe, const Job& job) {
  RunImages images{.calibration = list_images(recipe.calibration.source)};
  // With an evaluation count of 0, the recipe may still have annotations of the evaluation images, for later use.
  const bool uses_evaluation_images = recipe.evaluation.sample_count != 0 || !recipe.sam.annotations_path.empty();
  if (uses_evaluation_images && !recipe.evaluation.source.empty())
    images.evaluation = list_images(recipe.evaluation.source);
  images.annotations = load_annotations(recipe.sam.annotations_path, recipe.sam.detections_path, job);
  return images;
}

RunRecord find_latest_unfinished_run(const Project& project) {
  const std::vector<RunRecord> runs = project.list_runs();
  const auto found = std::find_if(runs.rbegin(), runs.rend(),
                                  [](const RunRecord& run) { return is_resumable(run) && !run.model.name.empty(); });
  if (found == runs.rend()) throw InputError("{} has no unfinished run to resume", project.get_path().string());
  return *found;
}

void require_language_model(const RunRecord& run) {
  if (run.kind != ModelKind::language)
    throw InputError("this operation requires a language model, and run {} is of Segment Anything", run.id);
}

RunRecord get_language_model_run(const Project& project, const std::optional<std::string>& run_id) {
  RunRecord run = project.read_run(run_id);
  require_language_model(run);
  return run;
}

}  // namespace

ModelSource resolve_model(const std::string& model, const Job& job) {
  return locate_model(model, {}, job, engine::require_supported_model);
}

ModelSource resolve_model(const RunRecord& run, const Job& job) {
  if (run.model.name.empty()) throw InputError("run {} cannot be read: {}", run.id, run.failure_reason);
  return locate_model(run.model.name, run.model.revision, job);
}

Corpus load_evaluation_corpus(const EvaluationSpec& spec, const Job& job) {
  return spec.source.empty() ? load_sample_corpus()
                             : load_corpus(spec.source, CorpusPurpose::evaluation, job, spec.column);
}

engine::RunTexts load_run_corpora(const Recipe& recipe, const Job& job) {
  engine::RunTexts corpora;
  if (!recipe.calibration.source.empty()) {
    corpora.calibration =
        load_corpus(recipe.calibration.source, CorpusPurpose::calibration, job, recipe.calibration.column);
  }
  if (recipe.evaluation.sample_count == 0) return corpora;
  EvaluationSpec evaluation = recipe.evaluation;
  if (corpora.calibration && evaluation.source.empty() && evaluation.column.empty()) {
    corpora.fallback_evaluation = load_sample_corpus();
    return corpora;
  }
  if (evaluation.source.empty()) evaluation.source = recipe.calibration.source;
  if (evaluation.source == recipe.calibration.source && evaluation.column.empty()) {
    evaluation.column = recipe.calibration.column;
  }
  corpora.evaluation = load_evaluation_corpus(evaluation, job);
  return corpora;
}

engine::DataLoader make_data_loader(const Job& job) {
  return {.load_texts = [&job](const Recipe& recipe) { return load_run_corpora(recipe, job); },
          .load_images = [&job](const Recipe& recipe) { return load_run_images(recipe, job); }};
}

engine::Segmenter load_mask_predictor(const std::string& model, const std::string& device, const Job& job) {
  return {resolve_model(model, job), device, job};
}

engine::Segmenter load_mask_predictor(const std::filesystem::path& project_path,
                                      const std::optional<std::string>& run_id, bool use_reference,
                                      const std::string& device, const Job& job) {
  const Project project = Project::open(project_path);
  const RunRecord run = get_sam_run(project, run_id);
  if (use_reference) return {resolve_model(run, job), device, job};
  return {resolve_model(run, job), project, run, device, job};
}

engine::ModelSummary open_model(const std::string& model, const Job& job) {
  return engine::summarize_model(resolve_model(model, job));
}

RunRecord compress_model(const std::string& model, const Recipe& requested_recipe,
                         const std::filesystem::path& project_path, const std::string& device, const Job& job,
                         const engine::RunObserver& observer) {
  // Run the checks that need no model before downloading it.
  validate_settings(requested_recipe);
  Project::validate_writable(project_path);
  engine::summarize_device(device);

  const ModelSource source = resolve_model(model, job);
  Recipe recipe = requested_recipe;
  make_sources_absolute(recipe);
  return engine::compress_model(source, recipe, make_data_loader(job), project_path, device, job, observer);
}

RunRecord import_model(const std::filesystem::path& path, const std::string& reference, const Recipe& settings,
                       const std::filesystem::path& project_path, const std::string& device, const Job& job,
                       const engine::RunObserver& observer) {
  Project::validate_writable(project_path);
  if (reference.empty() && !std::filesystem::exists(project_path))
    throw InputError("a new project needs the reference model (--reference)");
  const ModelSource source =
      reference.empty() ? resolve_model(Project::open(project_path).read_run({}), job) : resolve_model(reference, job);
  Recipe recipe = settings;
  make_sources_absolute(recipe);
  return engine::Compressor(source, project_path, device, make_data_loader(job))
      .import_model(path, recipe, job, observer);
}

RunRecord resume_run(const std::filesystem::path& project_path, const std::optional<std::string>& run_id,
                     const std::string& device, const Job& job, const engine::RunObserver& observer) {
  const Project project = Project::open(project_path);
  const RunRecord run = run_id ? project.read_run(run_id) : find_latest_unfinished_run(project);
  return engine::resume_run(resolve_model(run, job), project, run.id, make_data_loader(job), device, job, observer);
}

Evaluation evaluate_model(const std::string& model, const EvaluationSpec& spec, const std::string& device,
                          const Job& job) {
  const ModelSource source = resolve_model(model, job);
  if (engine::get_model_kind(source) == ModelKind::sam) {
    throw InputError("Segment Anything is evaluated against reference masks, so pass a project with a run of it");
  }
  return engine::evaluate_model(source, load_evaluation_corpus(spec, job), spec, device, job);
}

Evaluation evaluate_run(const std::filesystem::path& project_path, const std::optional<std::string>& run_id,
                        const Recipe& settings, const std::string& device, const Job& job) {
  const Project project = Project::open(project_path);
  const RunRecord run = project.read_run(run_id);
  return engine::evaluate_run(resolve_model(run, job), project, run, settings, make_data_loader(job), device, job);
}

SpeedMeasurement measure_speed(const std::filesystem::path& project_path, const std::optional<std::string>& run_id,
                               const std::string& device, const Job& job) {
  const Project project = Project::open(project_path);
  const RunRecord run = project.read_run(run_id);
  if (run.kind == ModelKind::sam)
    throw InputError("speed requires a 2:4 run of a language model. Benchmark the onnx export in its runtime");
  return engine::measure_speed(resolve_model(run, job), project, run, device, job);
}

std::uintmax_t export_run(const std::filesystem::path& project_path, const std::optional<std::string>& run_id,
                          ExportFormat format, const std::filesystem::path& destination, const Job& job) {
  const Project project = Project::open(project_path);
  const RunRecord run = project.read_run(run_id);
  return engine::export_run(resolve_model(run, job), project, run, format, destination, job, make_data_loader(job));
}

std::vector<engine::ExportOption> list_export_options(const std::filesystem::path& project_path,
                                                      const std::string& run_id, const Job& job) {
  const Project project = Project::open(project_path);
  const RunRecord run = project.read_run(run_id);
  return engine::get_export_options(locate_model_offline(run.model.name, run.model.revision), project, run, job);
}

std::uintmax_t convert_model(const std::string& model, ExportFormat format, const std::filesystem::path& destination,
                             const Job& job) {
  return engine::convert_model(resolve_model(model, job), format, destination, job);
}

engine::RunEstimate estimate_run(const std::string& model, const Recipe& requested_recipe,
                                 const std::filesystem::path& project_path, const std::string& device, const Job& job) {
  job.throw_if_stopped();
  const ModelSource source = locate_model_offline(model, {});
  Recipe recipe = requested_recipe;
  make_sources_absolute(recipe);
  return engine::estimate_run(source, recipe, make_data_loader(job), project_path, device);
}

engine::OriginalWeights load_reference_weights(const RunRecord& run, const Job& job) {
  require_language_model(run);
  return {locate_model_offline(run.model.name, run.model.revision), run, job};
}

engine::RunReplay replay_run(const std::filesystem::path& project_path, const std::string& run_id,
                             const std::string& device, const Job& job) {
  const Project project = Project::open(project_path);
  const RunRecord run = get_language_model_run(project, run_id);
  return {resolve_model(run, job), project, run, device, job};
}

std::vector<Ablation> run_ablation(const std::filesystem::path& project_path, const std::optional<std::string>& run_id,
                                   std::optional<int> sequence_count, const std::string& device, const Job& job) {
  const Project project = Project::open(project_path);
  const RunRecord run = get_language_model_run(project, run_id);
  const auto load_evaluation_text = [&] { return load_evaluation_corpus(run.recipe.evaluation, job); };
  return engine::run_ablation(resolve_model(run, job), project, run, load_evaluation_text, sequence_count, device, job);
}

engine::Continuations generate_text(const std::filesystem::path& project_path, const std::vector<std::string>& run_ids,
                                    const engine::GenerationConfig& generation_config, const std::string& device,
                                    const Job& job, const engine::ContinuationObserver& observer) {
  if (run_ids.empty()) throw InputError("text generation requires at least one run");
  const Project project = Project::open(project_path);
  std::vector<RunRecord> runs;
  runs.reserve(run_ids.size());
  for (const std::string& id : run_ids) runs.push_back(get_language_model_run(project, id));
  return engine::generate_continuations(resolve_model(runs.front(), job), project, runs, generation_config, device, job,
                                        observer);
}

}  // namespace espalier::tasks
