#include <list>

#include "core/api/internal/model_backend.h"
#include "core/api/internal/recipe_defaults.h"
#include "core/api/internal/run_tokens.h"
#include "core/api/internal/stored_runs.h"
#include "core/backend/allocator.h"
#include "core/backend/tensor_transfer.h"
#include "core/common/hash.h"
#include "core/evaluation/perplexity.h"
#include "core/export/format_allocation.h"
#include "core/export/imported_model.h"
#include "core/export/runtime_export.h"
#include "core/models/llm/generation.h"
#include "core/pipeline/llm/cost_estimates.h"
#include "core/pipeline/llm/driver.h"
#include "core/pipeline/llm/format_loss.h"
#include "core/pipeline/llm/layer_plan.h"
#include "core/project/run_analysis.h"
#include "core/project/run_artifact.h"

namespace espalier::engine {
namespace {

EvaluationResult evaluate_text(const Model& model, const Backend& backend, const EvaluationText& text,
                               const std::optional<CompressedModel>& compressed, const Job& job,
                               ReferenceCache* reference_cache = nullptr) {
  require_evaluation_memory(model, backend, std::ssize(text.sequences.tokens), text.sequences.sequence_length);
  EvaluationResult result = model.get_checkpoint().read_unchanged(
      [&] { return evaluate_sequences(model, backend, to_tensor(text.sequences), compressed, job, reference_cache); });
  Evaluation& evaluation = result.evaluation;
  evaluation.data_name = text.name;
  evaluation.data_hash = compute_hash(std::as_bytes(std::span(text.sequences.tokens)));
  evaluation.is_sample_text = text.is_sample_text;
  evaluation.token_count = text.total_tokens;
  return result;
}

EvaluationDetail make_evaluation_detail(const EvaluationResult& result, const EvaluationText& text) {
  EvaluationDetail detail{.output_errors = result.output_errors};
  // Pad index 0: the first token of a sequence has no prediction.
  const at::Tensor table = at::constant_pad_nd(result.token_metrics, {1, 0}).flatten(1).to(at::kFloat);
  const auto metrics = table.accessor<float, 2>();
  for (std::int64_t token = 0; token < std::ssize(text.token_texts); ++token) {
    detail.tokens.push_back(
        {text.token_texts[token], metrics[kDivergence][token], metrics[kReferenceLoss][token], metrics[kLoss][token]});
  }
  return detail;
}

Evaluation evaluate_and_store(const Model& model, const Backend& backend, const EvaluationText& text,
                              const Project& project, const RunRecord& run, const Job& job,
                              ReferenceCache* reference_cache) {
  const EvaluationResult result =
      evaluate_text(model, backend, text, make_compressed_model(model, project, run, backend), job, reference_cache);
  store_evaluation_detail(project, run.id, result.evaluation, make_evaluation_detail(result, text));
  project.add_evaluation(run.id, result.evaluation);
  return result.evaluation;
}

constexpr int kDefaultEvalSequenceLength = 2048;

TokenSequences get_generated_calibration(const Model& model, const Backend& backend, const Project& project,
                                         const RunRecord& run, const Job& job) {
  if (std::optional<TokenSequences> cached = find_generated_sequences(project, run)) return std::move(*cached);
  const AllocatorGuard allocator_guard(backend);
  require_memory(compute_generation_memory(model, backend, run.recipe), backend.device,
                 "generating calibration data loads the whole model; free memory, or give a calibration text");
  const CalibrationSpec& spec = run.recipe.calibration;
  return to_sequences(generate_sequences(model, backend, *spec.sample_count, *spec.sequence_length, spec.seed, job));
}

/// The weights that a run takes instead of solving them.
struct Import {
  ImportedModel model;
  std::string name;
};

class LlmSession final : public RunSession {
 public:
  /// `reference_cache` and `import` may be null.
  LlmSession(const Model& model, const Backend& backend, const Job& job, MemoryPlan memory_plan,
             std::shared_ptr<RunTokens> tokens, ReferenceCache* reference_cache, const Import* import = nullptr)
      : model_(model),
        backend_(backend),
        job_(job),
        memory_plan_(memory_plan),
        tokens_(std::move(tokens)),
        reference_cache_(reference_cache),
        import_(import) {}

  RunWriter create_run(const Project& project, RunRecord run) override {
    const ExportSizes planned_sizes = import_ != nullptr
                                          ? compute_sizes(project, run)
                                          : compute_export_sizes(model_, get_compressed_layers(model_, run.plan), run);
    run.packed_bytes = planned_sizes.packed_bytes;
    run.export_bytes = planned_sizes.export_bytes;

    // Hold the lock until `calibration_tokens` is stored; other processes reuse it.
    FileDescriptor cache_lock;
    if (tokens_->calibration.get_count() == 0) {
      cache_lock = acquire_cache_lock("writing the text of " + run.model.hash, project, job_);
      set_generated_calibration(*tokens_, get_generated_calibration(model_, backend_, project, run, job_), model_,
                                job_);
    }
    std::map<std::string, RunArtifact> artifacts = make_resume_data(*tokens_);
    if (import_ != nullptr) {
      run.name = import_->name;
      for (const char* label : {kEmbeddingLabel, kLmHeadLabel}) {
        if (import_->model.layers.contains(label)) artifacts[label].tensors = import_->model.layers.at(label).load();
      }
    }
    return {project, std::move(run), to_view(to_tensor(tokens_->calibration)), artifacts};
  }

  void compress_blocks(const Project& project, RunWriter& writer, const AsyncBlockWriter::WriteCallback& write,
                       const std::function<void()>& on_planned) override {
    const auto compress_within = [&](const MemoryPlan& memory_plan) {
      const AllocatorGuard allocator_guard(backend_);
      const Decoder decoder(model_, backend_, tokens_->calibration.sequence_length);
      const at::Tensor sequences = to_tensor(tokens_->calibration);
      RunStatistics statistics =
          collect_statistics(decoder, sequences, memory_plan, project, writer.get_record(), job_);
      if (!writer.get_record().plan.is_final) {
        const RunRecord& run = writer.get_record();
        CompressionPlan plan = make_final_plan(model_, run.recipe, statistics);
        if (run.recipe.allocates_formats()) {
          FormatLossModel losses(model_, statistics.fisher.value(), run.recipe.method, job_.stop_token);
          store_size_curve(
              project, run.id,
              allocate_formats(model_, run.recipe, std::bind_front(&FormatLossModel::predict_losses, &losses), plan));
        }
        writer.set_plan(std::move(plan));
        on_planned();
      }
      if (import_ != nullptr) {
        statistics.load_solution = [this](const PlannedLayer& layer) {
          return import_->model.load_solution(layer, to_scalar_type(model_.get_dtype()), backend_.device);
        };
      }
      // A copy, because `write` modifies the writer's record on another thread.
      const RunRecord run = writer.get_record();
      espalier::compress_blocks(decoder, sequences, statistics, memory_plan, project, run, write, job_);
    };
    try {
      compress_within(memory_plan_);
    } catch (const c10::OutOfMemoryError&) {
      // Another process allocated the planned memory. A zero budget offloads all activations to the host.
      compress_within({});
    }
  }

  ExportSizes compute_sizes(const Project& project, const RunRecord& run) const override {
    if (import_ != nullptr) return {.export_bytes = import_->model.byte_count};
    return compute_export_sizes(model_, get_compressed_layers(model_, project, run), run);
  }

  std::optional<Evaluation> evaluate_run(const Project& project, const RunRecord& run) override {
    if (!tokens_->evaluation) return std::nullopt;
    return evaluate_and_store(model_, backend_, *tokens_->evaluation, project, run, job_, reference_cache_);
  }

 private:
  const Model& model_;
  const Backend& backend_;
  const Job& job_;
  MemoryPlan memory_plan_;
  std::shared_ptr<RunTokens> tokens_;
  ReferenceCache* reference_cache_;
  const Import* import_;
};

class LlmBackend final : public ModelBackend {
 public:
  explicit LlmBackend(const std::filesystem::path& path) : model_(path) {}

  const Checkpoint& get_checkpoint() const override { return model_.get_checkpoint(); }
  std::string verify_weights(const Job& job) const override { return model_.verify_weights(job); }

  ModelSummary summarize_model() const override {
    const ModelConfig& config = model_.get_config();
    return {.family = std::string(config.family.name),
            .data_type = get_dtype_name(model_.get_dtype()),
            .parameter_count = model_.get_parameter_count(),
            .block_count = config.get_block_count(),
            .context_length = config.context_length,
            .reference_bytes = get_checkpoint_bytes(model_),
            .expert_count = config.get_expert_count()};
  }

  Recipe resolve_recipe(const Recipe& recipe, std::optional<std::int64_t> gpu_capacity) const override {
    return espalier::resolve_recipe(recipe, model_, gpu_capacity);
  }

  CompressionPlan plan_compression(const Recipe& recipe) const override {
    if (recipe.method == Method::imported) return import_.value().model.make_plan(model_);
    return recipe.allocates_formats() ? plan_with_prior_losses(model_, recipe)
                                      : espalier::plan_compression(model_, recipe);
  }

  void open_import(const std::filesystem::path& path) override {
    import_ = {read_imported_model(model_, path), strip_directories(path)};
    if (import_->model.ignores_activations) import_->name += " (weights only)";
  }

  RunEstimate estimate_run(RunRecord run, const DataLoader& /*loader*/, const std::filesystem::path& project_path,
                           const Backend& backend) const override {
    const CacheStatus cache_status = get_cache_status(project_path, run.model.name, run.recipe, backend);
    return {.seconds = estimate_seconds(model_, backend, run.recipe, cache_status),
            .memory_bytes = estimate_memory_bytes(model_, backend, run.recipe, cache_status),
            .disk_bytes = estimate_disk_bytes(model_, run.recipe, cache_status),
            .sizes = compute_export_sizes(model_, get_compressed_layers(model_, run.plan), run)};
  }

  Recipe prepare_run(const RunRecord& run, const DataLoader& loader, const std::filesystem::path& project_path,
                     const Backend& backend, const Job& job) override {
    const Recipe& recipe = run.recipe;
    require_resources(run, project_path, backend);
    if (find_tokens(recipe) == nullptr) {
      auto tokens = std::make_shared<RunTokens>(tokenize_run(model_, recipe, loader.load_texts(recipe), job));
      if (const auto& text = tokens->evaluation) {
        require_evaluation_memory(model_, backend, std::ssize(text->sequences.tokens), text->sequences.sequence_length);
      }
      token_cache_.push_back({recipe.calibration, recipe.evaluation, std::move(tokens)});
    }
    ++find_tokens(recipe)->remaining_run_count;
    return recipe;
  }

  std::unique_ptr<RunSession> start_session(const RunRecord& run, const std::filesystem::path& project_path,
                                            const Backend& backend, const Job& job) override {
    SharedTokens* shared = find_tokens(run.recipe);
    if (shared == nullptr) throw std::logic_error("a recipe must be prepared before it is run");
    const bool uses_reference_cache = --shared->remaining_run_count > 0 || !shared->reference_cache.chunks.empty();
    return std::make_unique<LlmSession>(model_, backend, job, require_resources(run, project_path, backend),
                                        shared->tokens, uses_reference_cache ? &shared->reference_cache : nullptr,
                                        run.recipe.method == Method::imported ? &import_.value() : nullptr);
  }

  std::unique_ptr<RunSession> resume_session(const Project& project, const RunRecord& run, const DataLoader& /*loader*/,
                                             const Backend& backend, const Job& job) const override {
    if (run.recipe.method == Method::imported && run.state != RunState::done)
      throw InputError("run {} is an unfinished import. Delete it, and import the file again", run.id);
    auto tokens = std::make_shared<RunTokens>(load_run_tokens(model_, project, run.id));
    if (is_evaluation_pending(run) && !tokens->evaluation) {
      throw InputError("run {} is done, but has no stored evaluation text; evaluate it on a text instead", run.id);
    }
    return std::make_unique<LlmSession>(model_, backend, job, plan_memory(model_.get_config(), backend, run.recipe),
                                        std::move(tokens), nullptr);
  }

  Evaluation evaluate_run(const Project& project, const RunRecord& run, const Recipe& settings,
                          const DataLoader& loader, const Backend& backend, const Job& job) const override {
    validate_settings({.evaluation = settings.evaluation, .sam = settings.sam}, ModelKind::language);
    const EvaluationSpec& spec = settings.evaluation;
    const int sequence_length = resolve_sequence_length(
        spec.sequence_length, run.recipe.evaluation.sequence_length.value(), model_.get_config());
    const Corpus corpus =
        loader.load_texts({.evaluation = {.source = spec.source, .column = spec.column}}).evaluation.value();
    const EvaluationText text = tokenize_evaluation(model_, corpus, {sequence_length, spec.sample_count},
                                                    load_calibration_content(project, run.id, corpus), job);
    require_same_model(verify_weights(job), run);
    return evaluate_and_store(model_, backend, text, project, run, job, nullptr);
  }

  ExportPlanner make_export_planner(const Project& project, const RunRecord& run) const override {
    return make_planner(get_compressed_layers(model_, project, run));
  }
  ExportPlanner make_export_planner() const override { return make_planner(get_checkpoint().get_packed_layers()); }

 private:
  /// Shared by all prepared recipes with equal `calibration` and `evaluation`.
  struct SharedTokens {
    CalibrationSpec calibration;
    EvaluationSpec evaluation;
    std::shared_ptr<RunTokens> tokens;
    int remaining_run_count = 0;
    ReferenceCache reference_cache;
  };

  SharedTokens* find_tokens(const Recipe& recipe) {
    const auto found = std::ranges::find_if(token_cache_, [&](const SharedTokens& shared) {
      return shared.calibration == recipe.calibration && shared.evaluation == recipe.evaluation;
    });
    return found == token_cache_.end() ? nullptr : &*found;
  }

  MemoryPlan require_resources(const RunRecord& run, const std::filesystem::path& project_path,
                               const Backend& backend) const {
    const MemoryPlan memory_plan = plan_memory(model_.get_config(), backend, run.recipe);
    const CacheStatus cache_status = get_cache_status(project_path, run.model.name, run.recipe, backend);
    require_disk_space(resolve_path(project_path).parent_path(), estimate_disk_bytes(model_, run.recipe, cache_status));
    return memory_plan;
  }

  ExportPlanner make_planner(CompressedLayers layers) const {
    return [this, layers = std::move(layers)](const ExportSettings& settings) {
      return plan_export(model_, layers, settings);
    };
  }

  Model model_;
  std::list<SharedTokens> token_cache_;
  std::optional<Import> import_;
};

}  // namespace

std::unique_ptr<ModelBackend> open_llm_backend(const std::filesystem::path& path) {
  return std::make_unique<LlmBackend>(path);
}

Evaluation evaluate_model(const ModelSource& source, const Corpus& corpus, const EvaluationSpec& spec,
                          const std::string& device, const Job& job) {
  validate_settings(spec);
  const Backend backend = select_backend(device, job.stop_token);
  const AllocatorGuard allocator_guard(backend);
  const Model model(source.path);
  const int sequence_length =
      resolve_sequence_length(spec.sequence_length, kDefaultEvalSequenceLength, model.get_config());
  const EvaluationText text = tokenize_evaluation(model, corpus, {sequence_length, spec.sample_count}, {}, job);
  model.verify_weights(job);
  return evaluate_text(model, backend, text, {}, job).evaluation;
}

}  // namespace espalier::engine
