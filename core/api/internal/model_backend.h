#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "core/api/engine.h"
#include "core/backend/backend.h"
#include "core/export/llm_formats.h"
#include "core/io/checkpoint.h"
#include "core/pipeline/llm/layer_codec.h"
#include "core/project/run_writer.h"

/// The steps of a run that depend on the kind of model. run_lifecycle.cpp and export.cpp put them in order.
namespace espalier::engine {

/// The data of one new or resumed run. It holds references to its `ModelBackend`, `Backend` and `Job`.
class RunSession {
 public:
  virtual ~RunSession() = default;

  /// Stores `run` as a new partial run, with the data that resuming it needs.
  virtual RunWriter create_run(const Project& project, RunRecord run) = 0;
  /// Finalizes the stored plan and calls `on_planned` if necessary, then passes each unfinished block to `write`.
  virtual void compress_blocks(const Project& project, RunWriter& writer, const AsyncBlockWriter::WriteCallback& write,
                               const std::function<void()>& on_planned) = 0;
  /// Of a run whose blocks are all stored.
  virtual ExportSizes compute_sizes(const Project& project, const RunRecord& run) const = 0;
  /// Evaluates `run` on its recipe's data, and stores the result. Returns nullopt if there is no such data.
  virtual std::optional<Evaluation> evaluate_run(const Project& project, const RunRecord& run) = 0;
};

/// Reads no weights. The plan must not outlive the `ModelBackend`.
using ExportPlanner = std::function<ExportPlan(const ExportSettings&)>;

/// An open model.
class ModelBackend {
 public:
  virtual ~ModelBackend() = default;

  virtual const Checkpoint& get_checkpoint() const = 0;
  /// Leaves `source` empty.
  virtual ModelSummary summarize_model() const = 0;
  /// Reads every weight, and returns `ModelIdentity::hash`.
  virtual std::string verify_weights(const Job& job) const = 0;

  /// Validates `recipe` and resolves its defaults. `gpu_capacity` is in bytes, or unset for the CPU.
  virtual Recipe resolve_recipe(const Recipe& recipe, std::optional<std::int64_t> gpu_capacity) const = 0;
  virtual CompressionPlan plan_compression(const Recipe& recipe) const = 0;
  /// `run` is not stored, and has no layers. Leaves `reference_bytes` and `free_memory_bytes` at 0.
  virtual RunEstimate estimate_run(RunRecord run, const DataLoader& loader, const std::filesystem::path& project_path,
                                   const Backend& backend) const = 0;

  /// Validates the resources and data of `run`, and keeps the data for `start_session`. Returns the
  /// recipe with the defaults that depend on the data resolved too.
  virtual Recipe prepare_run(const RunRecord& run, const DataLoader& loader, const std::filesystem::path& project_path,
                             const Backend& backend, const Job& job) = 0;
  /// The recipe of `run` is a result of `prepare_run`. Checks the resources again, since other runs may have used them
  /// since.
  virtual std::unique_ptr<RunSession> start_session(const RunRecord& run, const std::filesystem::path& project_path,
                                                    const Backend& backend, const Job& job) = 0;
  virtual std::unique_ptr<RunSession> resume_session(const Project& project, const RunRecord& run,
                                                     const DataLoader& loader, const Backend& backend,
                                                     const Job& job) const = 0;
  /// See `engine::evaluate_run`. Validates the data first, and then that this is the model of `run`.
  virtual Evaluation evaluate_run(const Project& project, const RunRecord& run, const Recipe& settings,
                                  const DataLoader& loader, const Backend& backend, const Job& job) const = 0;

  /// Reads another tool's export of this model. Runs with `Method::imported` then take their weights from it.
  virtual void open_import(const std::filesystem::path& /*path*/) {
    throw InputError("import supports only language models");
  }

  /// For the weights of `run`, or of the checkpoint as it is.
  virtual ExportPlanner make_export_planner(const Project& project, const RunRecord& run) const = 0;
  virtual ExportPlanner make_export_planner() const = 0;
  /// For a format that computes differently from the run: evaluates it and stores the result. Returns whether it did.
  virtual bool evaluate_export(const Project& /*project*/, const RunRecord& /*run*/, ExportFormat /*format*/,
                               const DataLoader& /*loader*/, const Job& /*job*/) const {
    return false;
  }
  /// The evaluations that the model card of an export in `format` may report.
  virtual std::vector<Evaluation> get_export_evaluations(const Project& /*project*/, const RunRecord& run,
                                                         ExportFormat /*format*/) const {
    return run.evaluations;
  }
};

std::unique_ptr<ModelBackend> open_llm_backend(const std::filesystem::path& path);
std::unique_ptr<ModelBackend> open_sam_backend(const std::filesystem::path& path);

inline std::unique_ptr<ModelBackend> open_model_backend(const ModelSource& source, ModelKind kind) {
  return (kind == ModelKind::sam ? open_sam_backend : open_llm_backend)(source.path);
}

}  // namespace espalier::engine
