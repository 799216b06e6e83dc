#pragma once

#include "core/models/sam/model.h"
#include "core/pipeline/sam/dataset.h"
#include "core/project/statistics_cache.h"

namespace espalier::sam {

/// The evaluation prompts and the reference model's masks for them, shared by a project's runs through its cache.
class ReferenceMaskCache {
 public:
  /// All arguments must outlive this object. `cache_key` identifies the model and the code version.
  ReferenceMaskCache(const Model& model, const StateDict& tensors, const Backend& backend, const ImageList& images,
                     const Project& project, const std::string& cache_key);

  std::vector<PromptRecord> get_records(int index, const Image& image);

 private:
  const Model& model_;
  const ImageList& images_;
  TensorOps ops_;
  StatisticsCache cache_;
};

struct SegmentationResult {
  Evaluation evaluation;
  std::vector<ImageScore> gallery;  ///< Sorted by ascending IoU.
};

/// Compares the masks of the model in `tensors` with the reference model's and, if annotated, with the ground truth.
SegmentationResult evaluate_segmentation(const ModelConfig& config, const StateDict& tensors, const Backend& backend,
                                         const ImageList& images, ReferenceMaskCache& reference_masks, const Job& job);

}  // namespace espalier::sam
