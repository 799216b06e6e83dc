#include <list>

#include "core/api/internal/model_backend.h"
#include "core/api/internal/stored_runs.h"
#include "core/backend/allocator.h"
#include "core/evaluation/segmentation.h"
#include "core/export/sam_formats.h"
#include "core/models/sam/model.h"
#include "core/pipeline/llm/cost_estimates.h"
#include "core/pipeline/sam/calibration.h"
#include "core/pipeline/sam/dataset.h"
#include "core/pipeline/sam/driver.h"
#include "core/pipeline/sam/resource_estimate.h"
#include "core/pipeline/sam/run_storage.h"
#include "core/pipeline/sam/settings.h"
#include "core/project/sam_statistics.h"

namespace espalier::engine {
namespace {

std::optional<sam::ImageList> select_evaluation_images(const RunImages& images, const Recipe& recipe,
                                                       const sam::ImageList& calibration, const Job& job) {
  if (recipe.evaluation.sample_count == 0) return std::nullopt;
  return sam::select_evaluation_images(images.evaluation ? *images.evaluation : images.calibration, images.annotations,
                                       recipe.evaluation.sample_count, calibration.get_hashes(), job);
}

bool has_annotated_image(const coco::Annotations& annotations, const ImageSet& images) {
  return !coco::match_images(annotations, images).empty();
}

void validate_annotations(const coco::Annotations& annotations, const ImageSet& images) {
  if (annotations.images.empty() || has_annotated_image(annotations, images)) return;
  throw InputError("the annotations match no image in {}; their first image is {}", images.name,
                   annotations.images.begin()->first);
}

std::vector<std::string> find_bimodal_attentions(const sam::ModelConfig& config, const Recipe& recipe,
                                                 const sam::CalibrationStatistics& calibration) {
  std::vector<std::string> names;
  for (const sam::Sublayer& sublayer : config.get_sublayers()) {
    if (sublayer.kind == sam::SublayerKind::attention &&
        sam::has_bimodal_keys(recipe, calibration.attentions.at(sublayer.module)))
      names.push_back(sublayer.module);
  }
  return names;
}

sam::SegmentationResult evaluate_tensors(const sam::Model& model, const Backend& backend, const sam::StateDict& tensors,
                                         const Project& project, const RunRecord& run, const sam::ImageList& images,
                                         const Job& job) {
  const sam::StateDict reference_tensors = model.load_tensors();
  sam::ReferenceMaskCache reference_masks(model, reference_tensors, backend, images, project,
                                          run.model.hash + kVersions);
  return model.get_checkpoint().read_unchanged(
      [&] { return sam::evaluate_segmentation(model.get_config(), tensors, backend, images, reference_masks, job); });
}

Evaluation evaluate_and_store(const sam::Model& model, const Backend& backend, const Project& project,
                              const RunRecord& run, const sam::ImageList& images, const Job& job) {
  const sam::SegmentationResult result =
      evaluate_tensors(model, backend, sam::load_run_tensors(model, project, run), project, run, images, job);
  store_gallery(project, run.id, result.evaluation, result.gallery);
  project.add_evaluation(run.id, result.evaluation);
  return result.evaluation;
}

/// Loads the evaluation images and COCO files of `settings`, with those of `run` as the defaults.
RunImages load_evaluation_images(const RunRecord& run, const Recipe& settings, const DataLoader& loader) {
  const bool uses_run_images = settings.evaluation.source.empty();
  // The run's COCO files apply only to the run's images.
  Recipe recipe{.sam = uses_run_images && settings.sam.annotations_path.empty() ? run.recipe.sam : settings.sam};
  if (!settings.sam.detections_path.empty()) recipe.sam.detections_path = settings.sam.detections_path;
  if (recipe.sam.annotations_path.empty() && !recipe.sam.detections_path.empty()) {
    throw InputError("--detections requires --annotations, because COCO results identify images only by id");
  }
  recipe.calibration.source = uses_run_images ? run.recipe.evaluation.source : settings.evaluation.source;
  if (recipe.calibration.source.empty()) recipe.calibration.source = run.recipe.calibration.source;

  RunImages images = loader.load_images(recipe);
  if (!images.evaluation) images.evaluation = images.calibration;
  return images;
}

/// The images that a recipe selects from `sources`, into which the lists point.
struct SelectedImages {
  SelectedImages(std::shared_ptr<const RunImages> loaded, const Recipe& recipe, const Job& job)
      : sources(std::move(loaded)), calibration(sam::select_calibration_images(*sources, recipe, job)) {}

  std::shared_ptr<const RunImages> sources;
  sam::ImageList calibration;
  std::optional<sam::ImageList> evaluation;
};

class SamSession final : public RunSession {
 public:
  SamSession(const sam::Model& model, const Backend& backend, const Job& job, SelectedImages images)
      : model_(model), backend_(backend), job_(job), images_(std::move(images)) {}

  RunWriter create_run(const Project& project, RunRecord run) override {
    calibrate_once(project, run);
    run.bimodal_attentions = find_bimodal_attentions(model_.get_config(), run.recipe, *calibration_);
    return {project, std::move(run), images_.calibration.get_hashes()};
  }

  void compress_blocks(const Project& project, RunWriter& writer, const AsyncBlockWriter::WriteCallback& write,
                       const std::function<void()>& /*on_planned*/) override {
    if (!writer.get_record().plan.is_final)
      writer.set_plan(sam::plan_compression(model_.get_config(), writer.get_record().recipe));
    // A copy, because `write` modifies the writer's record on another thread.
    const RunRecord run = writer.get_record();
    calibrate_once(project, run);
    sam::quantize_blocks(model_, backend_, images_.calibration, *calibration_, project, run, write, job_);
    calibration_.reset();
  }

  ExportSizes compute_sizes(const Project& project, const RunRecord& run) const override {
    return sam::compute_export_sizes(model_, sam::load_run_tensors(model_, project, run), run);
  }

  std::optional<Evaluation> evaluate_run(const Project& project, const RunRecord& run) override {
    if (!images_.evaluation) return std::nullopt;
    return evaluate_and_store(model_, backend_, project, run, *images_.evaluation, job_);
  }

 private:
  void calibrate_once(const Project& project, const RunRecord& run) {
    if (!calibration_)
      calibration_ = sam::load_or_run_calibration(model_, backend_, images_.calibration, project, run, job_);
  }

  const sam::Model& model_;
  const Backend& backend_;
  const Job& job_;
  SelectedImages images_;
  std::optional<sam::CalibrationStatistics> calibration_;
};

class SamBackend final : public ModelBackend {
 public:
  explicit SamBackend(const std::filesystem::path& path) : model_(path) {}

  const Checkpoint& get_checkpoint() const override { return model_.get_checkpoint(); }
  std::string verify_weights(const Job& job) const override { return model_.verify_and_hash(job); }

  ModelSummary summarize_model() const override {
    const DataType type = get_checkpoint().get_layouts().at(sam::names::kIouToken).type;
    return {.kind = ModelKind::sam,
            .family = "Segment Anything",
            .data_type = model_.is_quantized() ? "quantized" : get_dtype_name(type),
            .parameter_count = model_.get_parameter_count(),
            .block_count = model_.get_config().get_block_count(),
            .reference_bytes = model_.get_byte_count()};
  }

  Recipe resolve_recipe(const Recipe& recipe, std::optional<std::int64_t> gpu_capacity) const override {
    if (model_.is_quantized()) throw InputError("the model is quantized already; open its reference model instead");
    return sam::resolve_recipe(recipe, model_.get_config(), gpu_capacity.has_value());
  }

  CompressionPlan plan_compression(const Recipe& recipe) const override {
    return sam::plan_compression(model_.get_config(), recipe);
  }

  RunEstimate estimate_run(RunRecord run, const DataLoader& loader, const std::filesystem::path& project_path,
                           const Backend& backend) const override {
    Recipe& recipe = run.recipe;
    // Only the numbers of images matter, so the COCO files are not loaded.
    const sam::ImageCounts counts = sam::count_images(
        loader.load_images({.calibration = recipe.calibration, .evaluation = recipe.evaluation}), recipe);
    recipe.calibration.sample_count = counts.calibration;
    const bool is_calibrated = get_cache_status(project_path, run.model.name, recipe, backend).has_statistics;
    const sam::ResourceEstimate resources = sam::estimate_resources(model_.get_config(), recipe);
    return {
        .seconds = sam::estimate_run_seconds(model_.get_config(), backend, recipe, counts.evaluation, is_calibrated),
        .memory_bytes = kProcessBytes + resources.get_peak_bytes(backend),
        .disk_bytes = resources.run_bytes + (is_calibrated ? 0 : resources.cache_bytes),
        .sizes = sam::compute_export_sizes(model_, sam::make_placeholder_tensors(model_, recipe), run)};
  }

  Recipe prepare_run(const RunRecord& run, const DataLoader& loader, const std::filesystem::path& project_path,
                     const Backend& backend, const Job& job) override {
    auto prepared = std::ranges::find(prepared_, get_data_settings(run.recipe), &PreparedImages::requested);
    if (prepared == prepared_.end()) prepared = prepared_.insert(prepared, prepare_images(run.recipe, loader, job));
    Recipe recipe = run.recipe;
    recipe.calibration = prepared->resolved.calibration;
    sam::require_resources(model_.get_config(), recipe, backend, resolve_path(project_path).parent_path());
    return recipe;
  }

  std::unique_ptr<RunSession> start_session(const RunRecord& run, const std::filesystem::path& project_path,
                                            const Backend& backend, const Job& job) override {
    const auto prepared = std::ranges::find(prepared_, get_data_settings(run.recipe), &PreparedImages::resolved);
    if (prepared == prepared_.end()) throw std::logic_error("a recipe must be prepared before it is run");
    sam::require_resources(model_.get_config(), run.recipe, backend, resolve_path(project_path).parent_path());
    return std::make_unique<SamSession>(model_, backend, job, prepared->images);
  }

  std::unique_ptr<RunSession> resume_session(const Project& project, const RunRecord& run, const DataLoader& loader,
                                             const Backend& backend, const Job& job) const override {
    SelectedImages images(std::make_shared<const RunImages>(loader.load_images(run.recipe)), run.recipe, job);
    if (!std::ranges::equal(images.calibration.get_hashes().bytes, project.read_calibration_tokens(run.id).bytes)) {
      throw InputError("the images in {} have changed since run {} started; restore them, or rerun its recipe",
                       run.recipe.calibration.source, run.id);
    }
    images.evaluation = select_evaluation_images(*images.sources, run.recipe, images.calibration, job);
    if (!is_evaluation_pending(run))
      sam::require_resources(model_.get_config(), run.recipe, backend, project.get_path().parent_path());
    return std::make_unique<SamSession>(model_, backend, job, std::move(images));
  }

  Evaluation evaluate_run(const Project& project, const RunRecord& run, const Recipe& settings,
                          const DataLoader& loader, const Backend& backend, const Job& job) const override {
    const RunImages sources = load_evaluation_images(run, settings, loader);
    validate_annotations(sources.annotations, *sources.evaluation);
    return evaluate_and_store(model_, backend, project, run,
                              select_unseen_images(project, run, sources, settings.evaluation.sample_count, job), job);
  }

  ExportPlanner make_export_planner(const Project& project, const RunRecord& run) const override {
    const sam::StateDict tensors = sam::load_run_tensors(model_, project, run);
    return make_planner(tensors, sam::get_compressed_layers(tensors, run.plan));
  }
  ExportPlanner make_export_planner() const override {
    return make_planner(model_.load_tensors(), get_checkpoint().get_packed_layers());
  }

  /// The dense export does not quantize activations.
  bool evaluate_export(const Project& project, const RunRecord& run, ExportFormat format, const DataLoader& loader,
                       const Job& job) const override try {
    const std::optional<int> image_count = run.recipe.evaluation.sample_count;
    if (format != ExportFormat::dense || image_count == 0 || !loader.load_images) return false;
    if (!sam::load_weights_only_scores(project, run.id).empty()) return false;
    const Backend backend = select_backend(run.device_key.starts_with("cpu") ? "cpu" : "", job.stop_token);
    const AllocatorGuard allocator_guard(backend);
    const RunImages sources = load_evaluation_images(run, {}, loader);
    const sam::ImageList images = select_unseen_images(project, run, sources, image_count, job);
    const sam::StateDict tensors =
        sam::make_weights_only_tensors(model_.get_config(), sam::load_run_tensors(model_, project, run));
    sam::store_weights_only_scores(project, run.id,
                                   evaluate_tensors(model_, backend, tensors, project, run, images, job).evaluation);
    return true;
  } catch (const InputError&) {
    // If the images or the GPU are no longer available, the export has no metrics in its model card.
    return false;
  }

  std::vector<Evaluation> get_export_evaluations(const Project& project, const RunRecord& run,
                                                 ExportFormat format) const override {
    return format == ExportFormat::dense ? sam::load_weights_only_scores(project, run.id) : run.evaluations;
  }

 private:
  /// `requested` and `resolved` are results of `get_data_settings`, before and after the images were counted.
  struct PreparedImages {
    Recipe requested;
    Recipe resolved;
    SelectedImages images;
  };

  /// The fields of `recipe` that determine its images.
  static Recipe get_data_settings(const Recipe& recipe) {
    return {.calibration = recipe.calibration,
            .evaluation = recipe.evaluation,
            .sam = {.annotations_path = recipe.sam.annotations_path, .detections_path = recipe.sam.detections_path}};
  }

  static PreparedImages prepare_images(const Recipe& recipe, const DataLoader& loader, const Job& job) {
    SelectedImages images(std::make_shared<const RunImages>(loader.load_images(recipe)), recipe, job);
    const RunImages& sources = *images.sources;
    Recipe resolved = get_data_settings(recipe);
    resolved.calibration.sample_count = static_cast<int>(images.calibration.files.size());
    images.evaluation = select_evaluation_images(sources, resolved, images.calibration, job);
    if (!sources.evaluation || !has_annotated_image(sources.annotations, *sources.evaluation)) {
      validate_annotations(sources.annotations, sources.calibration);
    }
    return {get_data_settings(recipe), resolved, std::move(images)};
  }

  /// Excludes the run's calibration images, and then checks that this is the model of `run`.
  sam::ImageList select_unseen_images(const Project& project, const RunRecord& run, const RunImages& sources,
                                      std::optional<int> count, const Job& job) const {
    sam::ImageList images = sam::select_evaluation_images(*sources.evaluation, sources.annotations, count,
                                                          project.read_calibration_tokens(run.id), job);
    require_same_model(verify_weights(job), run);
    return images;
  }

  ExportPlanner make_planner(const sam::StateDict& tensors, const CompressedLayers& layers) const {
    return [this, tensors, layers](const ExportSettings& settings) {
      return sam::plan_export(model_, tensors, layers, settings);
    };
  }

  sam::Model model_;
  std::list<PreparedImages> prepared_;
};

}  // namespace

std::unique_ptr<ModelBackend> open_sam_backend(const std::filesystem::path& path) {
  return std::make_unique<SamBackend>(path);
}

}  // namespace espalier::engine
