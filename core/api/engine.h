#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/common/corpus.h"
#include "core/common/job.h"
#include "core/config/model_source.h"
#include "core/config/run_record.h"
#include "core/config/runtime.h"
#include "core/datasets/coco.h"
#include "core/project/project.h"

/// The engine API that the CLI and GUI use. `device` is "cpu", "cuda", "cuda:N", or empty to select the GPU if there is
/// one and the CPU otherwise.
namespace espalier::engine {

struct DeviceSummary {
  std::string name;  ///< Such as "NVIDIA A100-SXM4-80GB" or "CPU, 2 threads, bf16".
  bool is_gpu = false;
};

/// Throws, naming the cause, if a GPU is present but unusable.
DeviceSummary summarize_device(const std::string& device);

struct ModelSummary {
  ModelSource source;
  ModelKind kind = ModelKind::language;
  std::string family;     ///< Such as "Llama".
  std::string data_type;  ///< Such as "bfloat16".
  std::int64_t parameter_count = 0;
  int block_count = 0;
  int context_length = 0;
  std::int64_t reference_bytes = 0;  ///< Of the weights.
  int expert_count = 0;              ///< Per block.
};

struct FamilySummary {
  std::string name;
  std::vector<std::string> model_types;  ///< As in config.json.
  std::vector<ExportFormat> export_formats;
};

/// Sorted by model type.
std::vector<FamilySummary> list_supported_families();

/// Rejects an unsupported model from its config and tokenizer alone, before its weights are downloaded.
void require_supported_model(const std::filesystem::path& model_directory);

ModelKind get_model_kind(const ModelSource& model);
/// Validates the config, the tensor shapes and the tokenizer, without reading the weights.
ModelSummary summarize_model(const ModelSource& model);

/// Validates `recipe` against `model`, and resolves its defaults. An empty calibration source becomes "c4" if the
/// model is too large to generate calibration data.
Recipe resolve_recipe(const Recipe& recipe, const ModelSource& model, const std::string& device);
/// The same for a remote host: a GPU with `gpu_memory_bytes` or, if that is unset, the CPU.
Recipe resolve_recipe_for_host(const Recipe& recipe, const ModelSource& model,
                               std::optional<std::int64_t> gpu_memory_bytes);
/// Whether this build has the CUDA kernels.
bool has_cuda_support();

/// Called when the run is created and planned, after each block is saved, and when the run ends. May be called on any
/// thread.
using RunObserver = std::function<void(const RunRecord&)>;

struct RunTexts {
  std::optional<Corpus> calibration;          ///< Unset: the model generates the calibration data.
  std::optional<Corpus> evaluation;           ///< Unset, or the same text as `calibration`: a held-out split of it.
  std::optional<Corpus> fallback_evaluation;  ///< Used if `evaluation` is unset and there is no unseen held-out split.
};

/// Loads the data that a resolved recipe names. The engine calls the function that suits the model.
struct DataLoader {
  std::function<RunTexts(const Recipe&)> load_texts;
  std::function<RunImages(const Recipe&)> load_images;
};

struct RunEstimate {
  double seconds = 0;             ///< Approximate. Includes generating calibration data and evaluation.
  std::int64_t memory_bytes = 0;  ///< Peak memory on the compute device.
  std::int64_t disk_bytes = 0;    ///< The increase in project size.
  ExportSizes sizes;
  std::int64_t reference_bytes = 0;  ///< Of the original weights.
  std::int64_t free_memory_bytes = 0;
};

/// Fast; reads no weights, texts or pixels. Rejects a recipe that is invalid for `model`. Excludes the work that
/// earlier runs in `project_path` have cached; the path may be empty, or not exist yet.
RunEstimate estimate_run(const ModelSource& model, const Recipe& recipe, const DataLoader& loader,
                         const std::filesystem::path& project_path, const std::string& device);

/// Adds a run to the project, which is created if necessary, and evaluates it.
RunRecord compress_model(const ModelSource& model, const Recipe& recipe, const DataLoader& loader,
                         const std::filesystem::path& project_path, const std::string& device, const Job& job,
                         const RunObserver& observer);

/// Finishes a partial or failed run from its last saved block, and evaluates it. A language model's run stores its
/// tokens, and loads no text.
RunRecord resume_run(const ModelSource& model, const Project& project, const std::string& run_id,
                     const DataLoader& loader, const std::string& device, const Job& job, const RunObserver& observer);

/// Measures the perplexity of a language model.
Evaluation evaluate_model(const ModelSource& model, const Corpus& text, const EvaluationSpec& spec,
                          const std::string& device, const Job& job);
/// Evaluates a finished run against its reference model, and stores the result with the run. `settings` supplies the
/// evaluation options and the COCO files.
Evaluation evaluate_run(const ModelSource& model, const Project& project, const RunRecord& run, const Recipe& settings,
                        const DataLoader& loader, const std::string& device, const Job& job);

std::vector<KernelCheck> run_self_test(const std::string& device);

/// Adds runs of one model to one project, and does their shared work once: loading and validating the
/// model, loading each dataset, and computing the reference model's evaluation outputs.
class Compressor {
 public:
  Compressor(const ModelSource& model, const std::filesystem::path& project_path, const std::string& device,
             DataLoader loader);
  Compressor(Compressor&&) noexcept;
  ~Compressor();

  /// Performs all up-front validation, and creates no files. Returns the recipe with its defaults resolved.
  Recipe prepare_recipe(const Recipe& requested, const Job& job);

  /// `prepared` is a result of `prepare_recipe`. Creates the project if necessary, and evaluates the run.
  RunRecord run_recipe(const Recipe& prepared, const Job& job, const RunObserver& observer);

  /// Adds another tool's GGUF file or compressed-tensors directory of this model as a run, and evaluates it. Uses the
  /// calibration and evaluation of `settings`.
  RunRecord import_model(const std::filesystem::path& path, const Recipe& settings, const Job& job,
                         const RunObserver& observer);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct ExportOption {
  ExportFormat format = ExportFormat::dense;
  std::optional<std::uintmax_t> bytes;  ///< Size of the output directory. Unset if the format is unsupported.
  std::string unsupported_reason;       ///< Why the run cannot be exported in this format.
};

/// Returns one option per format, in the order of `ExportFormat`. Reads no weights.
std::vector<ExportOption> get_export_options(const ModelSource& model, const Project& project, const RunRecord& run,
                                             const Job& job);

/// Writes a finished run as a model directory or file, and returns its size in bytes. With a `loader`, an export that
/// computes differently from the run is evaluated first, for its model card.
std::uintmax_t export_run(const ModelSource& model, const Project& project, const RunRecord& run, ExportFormat format,
                          const std::filesystem::path& destination, const Job& job, const DataLoader& loader = {});

/// Writes `model` in another format, preserving a packed export's quantized codes. Returns the size in bytes.
std::uintmax_t convert_model(const ModelSource& model, ExportFormat format, const std::filesystem::path& destination,
                             const Job& job);

}  // namespace espalier::engine
