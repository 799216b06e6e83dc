#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/common/job.h"
#include "core/common/tensor_view.h"
#include "core/config/recipe.h"
#include "core/datasets/coco.h"
#include "core/models/sam/predictor.h"

namespace espalier::sam {

struct ImageFile {
  std::filesystem::path path;
  std::uint64_t hash = 0;                        ///< Of the file content.
  const coco::ImageEntry* annotation = nullptr;  ///< Null if the image is not annotated.
};

/// The calibration or evaluation images. Holds non-owning pointers to its `ImageSet` and annotations.
struct ImageList {
  const ImageSet* image_set = nullptr;
  std::vector<ImageFile> files;
  bool has_detections = false;
  int skipped_file_count = 0;  ///< Non-image files and label images in `image_set`.

  /// Rejects an image whose size differs from its annotation's.
  Image load_image(const ImageFile& file) const;
  /// i32 [images, 2]. A run stores this in the dataset that holds a language model's calibration tokens.
  TensorView get_hashes() const;
};

/// Hashes the content of the images and all of their annotations.
std::string compute_protocol_hash(const ImageList& images);

struct ImageCounts {
  int calibration = 0;
  int evaluation = 0;  ///< An upper bound: duplicates of calibration images are excluded later.
};

/// Calibration uses `recipe.calibration.samples` images. The default is 32, reduced so that a quarter of the images
/// remain if the evaluation set is held out. Does not read any image.
ImageCounts count_images(const RunImages& sources, const Recipe& recipe);

ImageList select_calibration_images(const RunImages& sources, const Recipe& recipe, const Job& job);

/// The first `count` images not in `calibration_hashes`. The default is all, or 50 if the directory was also used for
/// calibration. Rejects annotations that yield no box prompt.
ImageList select_evaluation_images(const ImageSet& image_set, const coco::Annotations& annotations,
                                   std::optional<int> count, const TensorView& calibration_hashes, const Job& job);

/// A prompt for one image, with the reference model's prediction.
struct PromptRecord {
  Prompt prompt;                     ///< A box, or one click.
  std::int64_t instance_index = -1;  ///< The source instance or detection, or -1.
  std::int64_t detection_index = -1;
  std::string reference_rle;  ///< The mask; see `decode_rle`.
  double reference_score = 0;
};

/// With an annotation, each instance yields its box and a click at its innermost point; detections replace the boxes.
/// Without one, each seeded random click also yields its mask's bounding box. At most `max_count` of each kind.
std::vector<PromptRecord> generate_prompts(const Predictor& predictor, const ImageFile& file, bool has_detections,
                                           std::size_t max_count);

}  // namespace espalier::sam
