#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/common/atomic_files.h"
#include "core/config/layer_rule.h"
#include "core/config/methods.h"
#include "core/formats/weight_format.h"

namespace espalier {

/// The inference runtime that loads the exported model.
enum class Runtime { transformers, vllm, llama_cpp, onnx };

/// As typed on the command line, indexed by `Runtime`.
inline constexpr std::array<std::string_view, 4> kRuntimeNames{"transformers", "vllm", "llama.cpp", "onnx"};
Runtime parse_runtime(std::string_view name);
std::string to_string(Runtime runtime);

struct QuantScheme {
  static constexpr int kPerRow = 0;
  static constexpr int kMinBits = 2;
  static constexpr int kMaxBits = 8;
  /// In a recipe: allocation selects each layer's format to meet the file size limit.
  static constexpr int kAutoBits = std::numeric_limits<int>::min();

  int bits = 4;
  std::optional<int> group_size;  ///< Unset: the largest of 128, 64 and 32 that divides every layer, else per row.
  bool symmetric = false;

  /// Set by the planner, with `bits` equal to its `code_bits`. Null selects the integer format of `bits`.
  const WeightFormat* format = nullptr;

  const WeightFormat& get_format() const { return format != nullptr ? *format : get_integer_format(bits); }
  bool operator==(const QuantScheme&) const = default;
};

struct CalibrationSpec {
  std::string source;               ///< A path, "wikitext2" or "c4". Empty: the model generates the calibration data.
  std::optional<int> sample_count;  ///< Unset: 128 on a GPU, 32 on the CPU.
  std::optional<int> sequence_length;  ///< Unset: 2048 on a GPU, 512 on the CPU, or the model's limit if less.
  std::uint64_t seed = 0;
  std::string column;  ///< The table column or JSON key that holds the text. Empty: detected by name.

  bool operator==(const CalibrationSpec&) const = default;
};

struct EvaluationSpec {
  std::string source;  ///< A path, "wikitext2" or "c4". Empty: held-out calibration text, else the sample text.
  std::optional<int> sample_count;  ///< Evaluates only this many leading sequences. Unset: all. 0: no evaluation.
  std::optional<int>
      sequence_length;  ///< Unset: as in calibration or, without a run, min(2048, the model's context length).

  std::string column;  ///< As in CalibrationSpec, whose value is the default if `source` is the same.

  bool operator==(const EvaluationSpec&) const = default;
};

/// Settings for Segment Anything only. Its calibration and evaluation sources are image directories, and each
/// `sample_count` is a number of images.
struct SamSettings {
  static constexpr int kMinBits = 4;
  static constexpr int kDensitySteps = 127;

  std::optional<int> activation_bits;  ///< Unset: the weight bits.
  bool static_scales = false;          ///< For `refined`: static instead of per-token scales. Others are always static.
  bool use_big = true;                 ///< For the PTQ4SAM methods: fold the signs of bimodal keys.
  bool use_agq = true;                 ///< For those and `refined`: logarithmic quantization of the softmax output.
  double peak_height = 0.01;           ///< BIG's minimum peak height, as a fraction of the sum of the density values.
  int peak_distance = 32;              ///< BIG's minimum distance between peaks, in steps of the density estimate.
  std::optional<int> step_count;       ///< Gradient steps per sublayer. Unset: 20,000 on a GPU, 200 on the CPU.
  std::string annotations_path;        ///< A COCO file, for prompts and ground-truth masks. Optional.
  std::string detections_path;         ///< A detector's COCO results, used as evaluation prompts. Optional.

  bool operator==(const SamSettings&) const = default;
};

/// All settings that determine a run's result. A stored run's recipe has its defaults resolved.
/// Each field is declared as an option in recipe_options.cpp.
struct Recipe {
  static constexpr std::int64_t kMaxFileSize = 1'000'000'000'000'000;

  Method method = Method::refined;
  std::optional<Sparsity> sparsity;
  std::optional<QuantScheme> quantization;
  std::optional<std::int64_t> file_size_limit;  ///< Maximum bytes of the export for `runtime`.
  std::vector<LayerRule> layer_rules;
  bool compensate_layer_rules =
      false;              ///< Adjusts the layers outside `layer_rules` so that the overall sparsity equals `sparsity`.
  double damping = 0.01;  ///< Added to H's diagonal, as a fraction of its mean.
  int mask_block_size = 128;  ///< Number of columns whose unstructured mask is selected together.
  CalibrationSpec calibration;
  EvaluationSpec evaluation;
  std::optional<Runtime> runtime;
  SamSettings sam;
  std::optional<double> expert_sparsity;            ///< The fraction of each block's experts to remove.
  const WeightFormat* weight_format = nullptr;      ///< Null: the format that `runtime` has for the bits.
  const WeightFormat* embedding_format = nullptr;   ///< Also of lm_head. Null: allocated, or the runtime's default.
  const WeightFormat* activation_format = nullptr;  ///< For W8A8, with per-token scales: int8 or fp8.

  bool allocates_formats() const { return quantization && quantization->bits == QuantScheme::kAutoBits; }
  /// Whether `file_size_limit` determines the sparsity, which shrinks only the packed format.
  bool prunes_to_size() const { return file_size_limit && !runtime && !allocates_formats(); }
  /// Whether `weight_format` determines the group size.
  bool has_fixed_groups() const { return weight_format != nullptr && !weight_format->is_integer(); }
  bool operator==(const Recipe&) const = default;
};

/// If `recipe` requests no pruning, quantization or expert removal, sets 50% sparsity, or 4 bits if its method cannot
/// prune, or 6 bits for Segment Anything.
Recipe apply_default_compression(Recipe recipe, ModelKind kind = ModelKind::language);

/// Throws InputError for a value that is out of range or that the method does not support. Needs no model, so with
/// `refined` the sparsity and bits may still be unset.
void validate_settings(const Recipe& recipe);
/// Also rejects settings that do not apply to `kind`.
void validate_settings(const Recipe& recipe, ModelKind kind);
void validate_settings(const EvaluationSpec& evaluation);

/// Whether allocation, or the solve of the embedding, needs the Fisher estimate whatever the method.
bool needs_fisher_for_formats(const Recipe& recipe);

/// A short label, such as "SparseGPT 2:4, 4 bits" or "Refined W4A8".
std::string format_recipe(const Recipe& recipe);

/// Parses "0.25" or "25%".
double parse_expert_sparsity(std::string_view text);

/// Parses "150MB", "1.5 GB" or "200MiB".
std::int64_t parse_file_size(std::string_view text);

/// Makes the dataset paths of `recipe` independent of the working directory.
void make_sources_absolute(Recipe& recipe);

/// Relative paths in the recipe are resolved against the directory of `path`.
Recipe load_recipe(const std::filesystem::path& path);
void save_recipe(Recipe recipe, const std::filesystem::path& path,
                 OverwritePolicy overwrite_policy = OverwritePolicy::reject);

void to_json(nlohmann::json& json, const Recipe& recipe);
/// Rejects unknown keys and values of the wrong type. Missing keys take their defaults.
void from_json(const nlohmann::json& json, Recipe& recipe);

/// Whether `source` names a public dataset. The name takes precedence over a file with the same name.
bool is_public_dataset(const std::string& source);

/// Resolves relative paths against `directory`. A path that does not exist there is left unchanged.
void resolve_source_paths(Recipe& recipe, const std::filesystem::path& directory);

/// Reduces paths to their base names, for files that are shared with others.
std::string strip_directories(const std::filesystem::path& path);
Recipe strip_directories(Recipe recipe);
/// Replaces each local path with a placeholder, and clears the column names. Public datasets keep their names.
Recipe redact_local_sources(Recipe recipe);

}  // namespace espalier
