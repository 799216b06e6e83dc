#include <utility>

#include "core/api/engine.h"
#include "core/api/internal/model_backend.h"
#include "core/api/internal/stored_runs.h"
#include "core/backend/allocator.h"

namespace espalier::engine {
namespace {

/// A run of the resolved `recipe` that has not started.
RunRecord make_run_record(const ModelBackend& model, ModelIdentity identity, const Recipe& recipe,
                          const Backend& backend) {
  const ModelSummary summary = model.summarize_model();
  return {.model = std::move(identity),
          .kind = summary.kind,
          .parameter_count = summary.parameter_count,
          .reference_bytes = summary.reference_bytes,
          .recipe = recipe,
          .plan = model.plan_compression(recipe),
          .device = describe_backend(backend),
          .device_key = get_backend_key(backend),
          .versions = kVersions,
          .block_count = summary.block_count};
}

/// The steps that new and resumed runs share, once the run is stored.
struct ActiveRun {
  const Checkpoint& source;
  RunSession& session;
  const Project& project;
  const RunObserver& observer;

  void notify_observer(const RunRecord& run) const {
    if (observer) observer(run);
  }

  /// Stores no block after `source` has changed. On an exception other than cancellation, marks the run as failed.
  void compress_blocks(RunWriter& writer, const std::function<double()>& get_seconds) const {
    notify_observer(writer.get_record());
    try {
      const auto write = [&](const std::vector<StoredLayer>& layers) {
        source.require_unchanged();
        writer.add_block(layers, get_seconds());
        notify_observer(writer.get_record());
      };
      const ExportSizes sizes = source.read_unchanged([&] {
        session.compress_blocks(project, writer, write, [&] { notify_observer(writer.get_record()); });
        return session.compute_sizes(project, writer.get_record());
      });
      writer.mark_done(get_seconds(), sizes);
    } catch (const Cancelled&) {
      throw;
    } catch (const std::exception& error) {
      writer.mark_failed(error.what());
      notify_observer(writer.get_record());
      throw;
    }
    notify_observer(writer.get_record());
  }

  RunRecord evaluate_run(RunRecord run) const {
    if (const std::optional<Evaluation> evaluation = session.evaluate_run(project, run)) {
      run.evaluations.push_back(*evaluation);
      notify_observer(run);
    }
    return run;
  }
};

}  // namespace

struct Compressor::State {
  ModelSource source;
  std::filesystem::path project_path;
  std::string device;
  DataLoader loader;
  double preparation_seconds = 0;  ///< Added to the next run's duration.
  std::unique_ptr<ModelBackend> model;
  std::string model_hash;
};

Compressor::Compressor(const ModelSource& model, const std::filesystem::path& project_path, const std::string& device,
                       DataLoader loader)
    : state_(std::make_unique<State>(model, project_path, device, std::move(loader))) {
  const Stopwatch stopwatch;
  state_->model = open_model_backend(model, get_model_kind(model));
  state_->preparation_seconds = stopwatch.get_elapsed_seconds();
}

Compressor::Compressor(Compressor&&) noexcept = default;
Compressor::~Compressor() = default;

Recipe Compressor::prepare_recipe(const Recipe& requested, const Job& job) {
  State& state = *state_;
  const Backend backend = select_backend(state.device, job.stop_token);

  // Downloads and the reading of data files are not part of a run's duration.
  double loading_seconds = 0;
  const auto time_loading = [&](const auto& load) {
    return [&](const Recipe& recipe) {
      const Stopwatch loading_stopwatch;
      auto data = load(recipe);
      loading_seconds += loading_stopwatch.get_elapsed_seconds();
      return data;
    };
  };
  const DataLoader loader{time_loading(state.loader.load_texts), time_loading(state.loader.load_images)};

  const Stopwatch stopwatch;
  Recipe recipe = state.model->resolve_recipe(requested, find_gpu_capacity(backend));
  Project::validate_writable(state.project_path);
  recipe = state.model->prepare_run({.model = {state.source.name}, .recipe = recipe}, loader, state.project_path,
                                    backend, job);
  if (state.model_hash.empty()) state.model_hash = state.model->verify_weights(job);
  state.preparation_seconds += stopwatch.get_elapsed_seconds() - loading_seconds;
  return recipe;
}

RunRecord Compressor::run_recipe(const Recipe& prepared, const Job& job, const RunObserver& observer) {
  const Stopwatch stopwatch;
  State& state = *state_;
  const Backend backend = select_backend(state.device, job.stop_token);
  const AllocatorGuard allocator_guard(backend);

  state.model->get_checkpoint().require_unchanged();
  RunRecord record =
      make_run_record(*state.model, {state.source.name, state.source.revision, state.model_hash}, prepared, backend);
  const std::unique_ptr<RunSession> session = state.model->start_session(record, state.project_path, backend, job);

  const Project project = Project::open_or_create(state.project_path);
  RunWriter writer = session->create_run(project, std::move(record));
  const ActiveRun active{state.model->get_checkpoint(), *session, project, observer};
  const double preparation_seconds = std::exchange(state.preparation_seconds, 0);
  active.compress_blocks(writer, [&] { return preparation_seconds + stopwatch.get_elapsed_seconds(); });
  return active.evaluate_run(writer.get_record());
}

RunRecord Compressor::import_model(const std::filesystem::path& path, const Recipe& settings, const Job& job,
                                   const RunObserver& observer) {
  state_->model->open_import(path);
  // An import calibrates as RTN does, for the error heatmaps.
  const Recipe prepared = prepare_recipe(
      {.method = Method::rtn, .calibration = settings.calibration, .evaluation = settings.evaluation}, job);
  return run_recipe(
      {.method = Method::imported, .calibration = prepared.calibration, .evaluation = prepared.evaluation}, job,
      observer);
}

RunRecord compress_model(const ModelSource& model, const Recipe& recipe, const DataLoader& loader,
                         const std::filesystem::path& project_path, const std::string& device, const Job& job,
                         const RunObserver& observer) {
  Compressor compressor(model, project_path, device, loader);
  return compressor.run_recipe(compressor.prepare_recipe(recipe, job), job, observer);
}

RunRecord resume_run(const ModelSource& source, const Project& project, const std::string& run_id,
                     const DataLoader& loader, const std::string& device, const Job& job, const RunObserver& observer) {
  const Stopwatch stopwatch;
  const Backend backend = select_backend(device, job.stop_token);
  const AllocatorGuard allocator_guard(backend);
  const RunRecord run = project.read_run(run_id);
  const std::unique_ptr<ModelBackend> model = open_model_backend(source, run.kind);
  require_same_model(model->verify_weights(job), run);
  const std::unique_ptr<RunSession> session = model->resume_session(project, run, loader, backend, job);
  const ActiveRun active{model->get_checkpoint(), *session, project, observer};
  if (is_evaluation_pending(run)) return active.evaluate_run(run);

  RunWriter writer(project, run_id, describe_backend(backend));
  active.compress_blocks(writer, [&] { return run.compress_seconds + stopwatch.get_elapsed_seconds(); });
  return active.evaluate_run(writer.get_record());
}

Evaluation evaluate_run(const ModelSource& model, const Project& project, const RunRecord& run, const Recipe& settings,
                        const DataLoader& loader, const std::string& device, const Job& job) {
  validate_settings(settings.evaluation);
  require_weights(run);
  const Backend backend = select_backend(device, job.stop_token);
  const AllocatorGuard allocator_guard(backend);
  return open_model_backend(model, run.kind)->evaluate_run(project, run, settings, loader, backend, job);
}

RunEstimate estimate_run(const ModelSource& source, const Recipe& recipe, const DataLoader& loader,
                         const std::filesystem::path& project_path, const std::string& device) {
  const Backend backend = select_backend(device);
  const std::unique_ptr<ModelBackend> model = open_model_backend(source, get_model_kind(source));
  const RunRecord run =
      make_run_record(*model, {source.name}, model->resolve_recipe(recipe, find_gpu_capacity(backend)), backend);
  RunEstimate estimate = model->estimate_run(run, loader, project_path, backend);
  estimate.reference_bytes = run.reference_bytes;
  estimate.free_memory_bytes = get_free_memory(backend.device);
  return estimate;
}

}  // namespace espalier::engine
