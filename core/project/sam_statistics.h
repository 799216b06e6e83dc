#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/common/kernel_density.h"
#include "core/datasets/image.h"
#include "core/project/project.h"
#include "core/project/run_artifact.h"

/// The statistics that a Segment Anything run stores, so that its views open without the model.
namespace espalier {

/// value = (code - `zero_point`) * `scale`, for codes of `bits` bits.
struct UniformQuantParams {
  double scale = 0;
  double zero_point = 0;
  int bits = 0;

  bool operator==(const UniformQuantParams&) const = default;
};

/// The distribution of an attention's keys or queries.
struct ActivationDistribution {
  Density density;  ///< Pooled over tokens and channels.
  std::vector<float> channel_mins;
  std::vector<float> channel_means;
  std::vector<float> channel_maxes;
  /// The median over tokens if scales are per token. Unset if the tensor is not quantized.
  std::optional<UniformQuantParams> quant_params;

  bool operator==(const ActivationDistribution&) const = default;
};

struct TauCandidate {
  int tau = 0;
  double error = 0;  ///< The relative error of A V at the best scale for `tau`.

  bool operator==(const TauCandidate&) const = default;
};

enum class AttentionKind { encoder, token_self, token_to_image, image_to_token };

struct AttentionRecord {
  /// Bins of `probability_histogram` per factor of 2, descending from probability 1.
  static constexpr int kBinsPerLog2 = 4;

  std::string name;
  AttentionKind kind = AttentionKind::encoder;
  bool is_transformed =
      false;  ///< Whether `*_after` differs from `*_before`, by BIG's sign flips or `refined`'s balancing.
  ActivationDistribution
      keys_before;  ///< Input of the bimodality test. `quant_params` is fitted to the untransformed keys.
  ActivationDistribution keys_after;
  ActivationDistribution queries_before;
  ActivationDistribution queries_after;

  std::vector<float>
      probability_histogram;            ///< The fraction of values per bin. The last bin includes all smaller values.
  bool is_relative_to_row_max = false;  ///< If true (`refined`), the histogram is of exp(logit - row maximum).
  int bits = 0;                         ///< 16 if the softmax is not quantized.
  int tau = 0;  ///< Code c decodes to scale * 2^(-c / tau), and the last code to 0. If 0, c decodes to scale * c.
  double scale = 0;
  std::vector<TauCandidate> tau_candidates;

  bool operator==(const AttentionRecord&) const = default;
};

/// The ablation of one quantizer: its error with all others disabled.
struct QuantizerRecord {
  std::string module;  ///< A layer's or an attention's name.
  std::string tensor;  ///< "weights", "input", "queries", "keys", "values" or "softmax".
  int bits = 0;
  double ablation_error = 0;  ///< The squared error of the module's output, divided by that output's variance.

  bool operator==(const QuantizerRecord&) const = default;
};

struct QuantizerStatistics {
  std::vector<AttentionRecord> attentions;
  std::vector<QuantizerRecord> quantizers;
  /// fp32 bit operations divided by this run's, over the linear layers and attention matmuls of one image.
  double bit_operation_ratio = 0;

  bool operator==(const QuantizerStatistics&) const = default;
};

/// The result for one evaluated image, with its lowest-IoU box prompt.
struct ImageScore {
  std::string path;
  int width = 0;
  int height = 0;
  int prompt_count = 0;
  double iou_to_reference = 0;  ///< The mean over the image's box prompts.
  Box worst_box;
  double worst_iou = 0;
  std::string reference_rle;  ///< The two masks for `worst_box`; see `decode_rle`.
  std::string quantized_rle;

  bool operator==(const ImageScore&) const = default;
};

void store_quantizer_statistics(const Project& project, const std::string& run_id,
                                const QuantizerStatistics& statistics);
/// Empty if the run has not stored any yet.
QuantizerStatistics load_quantizer_statistics(const Project& project, const std::string& run_id);

void store_gallery(const Project& project, const std::string& run_id, const Evaluation& evaluation,
                   const std::vector<ImageScore>& scores);
std::vector<ImageScore> load_gallery(const Project& project, const std::string& run_id, const Evaluation& evaluation);

}  // namespace espalier

/// The metrics of a run's dense export. They differ from the run's, because the export does not quantize activations.
namespace espalier::sam {

inline constexpr const char* kWeightsOnlyName = "weights-only";

inline void store_weights_only_scores(const Project& project, const std::string& run_id, const Evaluation& scores) {
  project.write_artifact(run_id, kWeightsOnlyName, {.tables = {{"mask_evaluations", nlohmann::json::array({scores})}}});
}

/// Returns one element, or none if the export has not been evaluated.
inline std::vector<Evaluation> load_weights_only_scores(const Project& project, const std::string& run_id) {
  const RunArtifact stored = project.read_artifact(run_id, kWeightsOnlyName);
  if (stored.tables.empty()) return {};
  return stored.tables.begin()->second.get<std::vector<Evaluation>>();
}

}  // namespace espalier::sam
