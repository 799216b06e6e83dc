#pragma once

#include <array>
#include <map>
#include <vector>

#include "core/models/sam/model.h"
#include "core/models/sam/quantized_modules.h"
#include "core/pipeline/sam/dataset.h"
#include "core/project/project.h"

namespace espalier::sam {

/// Box prompts per calibration image, and also click prompts per image.
inline constexpr std::size_t kPromptsPerKind = 6;

/// The calibration statistics of one activation tensor.
struct ActivationStatistics {
  at::Tensor sample;        ///< [rows, channels], sampled at random.
  at::Tensor channel_mins;  ///< [channels], over all rows.
  at::Tensor channel_maxes;
};

struct LayerStatistics {
  ActivationStatistics input;
  std::int64_t row_count = 0;  ///< The sample size of `mean` and `covariance`.
  at::Tensor mean;
  at::Tensor covariance;
};

struct AttentionStatistics {
  std::array<ActivationStatistics, kOperandCount> operands;
  std::vector<AttentionInputs>
      samples;  ///< Each is a few queries of one window or prompt, with all keys and no rel_pos tables.
};

struct CalibrationStatistics {
  std::map<std::string, LayerStatistics> layers;
  std::map<std::string, AttentionStatistics> attentions;
  std::vector<std::vector<Box>> boxes;  ///< The box prompts of each image.
};

/// The fraction of each image's rows used for covariances: max(8 / `image_count`, 0.25). Above 1, all rows are used.
double get_covariance_fraction(std::size_t image_count);

/// Runs the reference model once over `images`.
CalibrationStatistics run_calibration(const ModelConfig& config, const StateDict& tensors, const Backend& backend,
                                      const ImageList& images, std::uint64_t seed, const Job& job);

/// `run_calibration` through the project's cache. The key excludes method and bit widths, so a sweep calibrates once.
CalibrationStatistics load_or_run_calibration(const Model& model, const Backend& backend, const ImageList& images,
                                              const Project& project, const RunRecord& run, const Job& job);

}  // namespace espalier::sam
