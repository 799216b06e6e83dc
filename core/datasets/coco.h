#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/common/job.h"
#include "core/datasets/mask.h"

namespace espalier {

/// Callbacks by top-level key of the array that they read. The empty key selects a top-level array.
using ListReaders = std::map<std::string, std::function<void(const nlohmann::json& entry)>>;

/// Streams each array entry to its callback, with only that entry in memory. An InputError from a callback is rethrown
/// with the file name and entry number as a prefix.
void read_json_lists(std::string_view text, const std::string& file_name, const ListReaders& readers, const Job& job);

}  // namespace espalier

namespace espalier::coco {

struct Instance {
  std::int64_t category = 0;
  Box box;
  bool is_crowd = false;
  std::vector<std::vector<double>> polygons;  ///< Each is x0, y0, x1, y1, ...
  std::string rle;  ///< Used if `polygons` is empty; see `encode_rle`. Also empty for a box without a mask.
};

/// One entry of a detection results file.
struct Detection {
  std::int64_t category = 0;
  Box box;
  double score = 0;
};

struct ImageEntry {
  std::int64_t id = 0;  ///< A non-numeric image or category id is hashed.
  int width = 0;
  int height = 0;
  std::vector<Instance> instances;
  std::vector<Detection> detections;  ///< Sorted by descending score; at most 100.
};

struct Annotations {
  std::map<std::string, ImageEntry> images;  ///< By "file_name", normalized and with forward slashes.
  bool has_detections = false;
};

/// `text` is the decoded file content; `file_name` is used only in error messages.
Annotations parse_annotations(std::string_view text, const std::string& file_name, const Job& job = {});
void add_detections(std::string_view text, const std::string& file_name, Annotations& annotations, const Job& job = {});

/// Maps each image file to its entry, if any. They match if "file_name" is a suffix of the file's path, or the path
/// relative to `image_set.directory` is a suffix of "file_name". The longest match wins; a tie throws InputError. An
/// entry is skipped if a different file of `other_set` matches it at least as well.
std::map<std::filesystem::path, const ImageEntry*> match_images(const Annotations& annotations,
                                                                const ImageSet& image_set,
                                                                const ImageSet* other_set = nullptr);

/// Bit-identical to pycocotools. Returns an all-zero mask for a box without a segmentation.
Mask rasterize_mask(const Instance& instance, const ImageEntry& image);
/// False for a box without a segmentation, and for a segmentation that covers no pixel.
bool has_usable_mask(const Instance& instance, const ImageEntry& image);

/// COCO mask AP, averaged over categories and IoU thresholds 0.5 to 0.95. Does not retain the masks.
class AveragePrecision {
 public:
  struct Prediction {
    std::int64_t category = 0;
    double score = 0;
    Mask mask;
  };

  void add(const ImageEntry& image, const std::vector<Prediction>& predictions);
  /// Unset if no image had an instance.
  std::optional<double> compute_value() const;

 private:
  static constexpr int kThresholdCount = 10;

  enum class MatchOutcome : std::uint8_t { false_positive, true_positive, ignored };

  struct MatchResult {
    double score = 0;
    std::int64_t image_id = 0;  ///< Breaks ties in `score`, followed by `insertion_index`.
    std::size_t insertion_index = 0;
    std::array<MatchOutcome, kThresholdCount> outcomes{};
  };

  struct Category {
    int instance_count = 0;  ///< Excludes crowds.
    std::vector<MatchResult> predictions;
  };

  void add(const ImageEntry& image, std::int64_t category, std::vector<const Prediction*> predictions);
  /// Requires `category.predictions` sorted by descending score.
  static double compute_category_ap(const Category& category, int threshold_index);

  std::map<std::int64_t, Category> categories_;
};

}  // namespace espalier::coco

namespace espalier {

/// The images that a Segment Anything run calibrates and evaluates on.
struct RunImages {
  ImageSet calibration;
  std::optional<ImageSet> evaluation;  ///< Unset, or the same directory as `calibration`: a held-out split of it.
  coco::Annotations annotations;
};

}  // namespace espalier
