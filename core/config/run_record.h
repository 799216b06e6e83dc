#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/config/compression_plan.h"
#include "core/config/evaluation.h"
#include "core/config/recipe.h"

namespace espalier {

/// Identifies a model, so that a project can locate it and detect changes to it.
struct ModelIdentity {
  std::string name;      ///< A Hugging Face id, or an absolute path.
  std::string revision;  ///< The Hub commit, if `name` is an id.
  /// "WEIGHTS-FILES": the hash of the weights and the model config, and that of the tokenizer, chat template,
  /// generation and preprocessor files. A run stored without the second part is checked by the first alone.
  std::string hash;

  std::string_view get_weights_hash() const { return std::string_view(hash).substr(0, hash.find('-')); }

  bool operator==(const ModelIdentity&) const = default;
};

/// How much the calibration data uses one expert.
struct ExpertUsage {
  std::int64_t token_count = 0;
  double saliency = 0;  ///< The mean norm of its weighted output, over all tokens.

  bool operator==(const ExpertUsage&) const = default;
};

/// The compression result of one linear layer.
struct LayerRecord {
  std::string name;        ///< The module, such as "model.layers.3.mlp.down_proj".
  std::string projection;  ///< Its role in the block, such as "down_proj".
  int block_index = 0;
  std::int64_t row_count = 0;     ///< Output features.
  std::int64_t column_count = 0;  ///< Input features.
  double sparsity = 0;            ///< The fraction of weights that the mask prunes.
  double bits_per_weight = 0;
  double error = 0;           ///< The damped output error per token: the sum of the per-weight OBS errors.
  double relative_error = 0;  ///< `error` divided by the squared output norm of the original weights.
  double damping = 0;         ///< Exceeds the recipe's if the Cholesky factorization of H failed with less.
  int expert_index = kNoExpert;
  ExpertUsage expert_usage;
  bool is_removed = false;  ///< With its expert. Its sparsity is then 1.

  bool operator==(const LayerRecord&) const = default;
};

/// The KL reduction from restoring the original weights of one block, or of one projection in every block.
struct Ablation {
  int block_index = -1;    ///< Or -1 for a projection.
  std::string projection;  ///< Or empty for a block.
  double kl = 0;           ///< Of the whole run, on the sequences used for the ablation.
  double kl_recovered = 0;

  bool operator==(const Ablation&) const = default;
};

/// Latency of the forward pass through all blocks, without the embedding and lm_head.
struct SpeedMeasurement {
  std::string device;
  std::int64_t token_count = 0;
  double dense_seconds = 0;
  double sparse_seconds = 0;  ///< With the run's 2:4 layers on the sparse tensor cores.

  bool operator==(const SpeedMeasurement&) const = default;
};

/// Such as "1.31x as fast as dense on NVIDIA A100 (412 ms against 540 ms for 16384 tokens)".
std::string format_speed(const SpeedMeasurement& speed);

struct KernelCheck {
  std::string name;
  double relative_error = 0;  ///< Relative to the magnitude of the reference result.
  double tolerance = 0;

  bool has_passed() const { return relative_error <= tolerance; }
};

/// The values of RunRecord's fields with the same names.
struct ExportSizes {
  std::int64_t packed_bytes = 0;
  std::int64_t export_bytes = 0;
};

/// A run that is in progress, was stopped or was killed is `partial`, and can be resumed.
enum class RunState { partial, done, failed };

struct RunRecord {
  std::string id;
  std::string parent_id;   ///< The run that this one was derived from, or empty.
  std::string created_at;  ///< ISO 8601, UTC.
  RunState state = RunState::partial;
  std::string failure_reason;  ///< Set for a failed run.
  ModelIdentity model;
  ModelKind kind = ModelKind::language;
  std::int64_t parameter_count = 0;  ///< Of the whole model.
  std::int64_t reference_bytes = 0;  ///< Of its original weights.
  std::int64_t packed_bytes = 0;     ///< Of the packed export. 0 if unknown.
  /// Of the export for the recipe's runtime, or of the packed export if it has none. 0 if unknown.
  std::int64_t export_bytes = 0;
  Recipe recipe;
  CompressionPlan plan;
  std::string device;      ///< Such as "NVIDIA A100-SXM4-80GB" or "CPU, 2 threads, bf16".
  std::string device_key;  ///< `get_backend_key` of the device on which the run started.
  std::string versions;    ///< Of Espalier and LibTorch.
  int block_count = 0;
  double compress_seconds = 0;      ///< From calibration to the saved run, excluding evaluation.
  std::vector<LayerRecord> layers;  ///< Of the finished blocks, in the order solved.
  std::vector<std::string>
      bimodal_attentions;  ///< Segment Anything: the attention modules whose keys BIG classifies as bimodal.

  // Metadata, which may change after the run is done.
  std::string name;  ///< User-assigned, or empty.
  std::string notes;
  bool has_weights = true;  ///< False after Project::discard_weights. Masks, heatmaps and metrics remain.
  std::vector<Evaluation> evaluations;

  std::vector<SpeedMeasurement> speed_measurements;
  std::vector<Ablation> ablations;

  int get_finished_block_count() const { return layers.empty() ? 0 : layers.back().block_index + 1; }
  bool has_experts() const;
  /// Means over the compressed layers, weighted by their sizes.
  double get_mean_sparsity() const;
  double get_mean_bits_per_weight() const;

  bool operator==(const RunRecord&) const = default;
};

/// Returns `run.name` or, if it is empty, `format_recipe(run.recipe)`.
std::string get_run_title(const RunRecord& run);

std::string to_string(RunState state);
RunState parse_run_state(std::string_view name);

/// The JSON objects are flat, so they also serve as rows of the project's tables. A missing measurement is null.
void to_json(nlohmann::json& json, const LayerRecord& layer);
void to_json(nlohmann::json& json, const SpeedMeasurement& speed);
void to_json(nlohmann::json& json, const Ablation& ablation);
void from_json(const nlohmann::json& json, Ablation& ablation);
void from_json(const nlohmann::json& json, LayerRecord& layer);
void from_json(const nlohmann::json& json, SpeedMeasurement& speed);

/// Whether `run` can be evaluated, exported and prompted.
inline bool has_final_weights(const RunRecord& run) {
  return run.state == RunState::done && run.has_weights;
}

/// Whether `run` was stopped after its last block and before its first evaluation was stored.
inline bool is_evaluation_pending(const RunRecord& run) {
  return has_final_weights(run) && run.recipe.evaluation.sample_count != 0 && run.evaluations.empty();
}

inline bool is_resumable(const RunRecord& run) {
  return (run.state != RunState::done && run.recipe.method != Method::imported) || is_evaluation_pending(run);
}

/// The kind of the evaluations that a run of this kind of model makes.
inline EvaluationKind get_evaluation_kind(ModelKind kind) {
  return kind == ModelKind::sam ? EvaluationKind::images : EvaluationKind::text;
}

}  // namespace espalier
