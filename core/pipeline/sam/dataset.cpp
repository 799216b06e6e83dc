#include "core/pipeline/sam/dataset.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "core/common/files.h"
#include "core/common/hash.h"
#include "core/common/job.h"
#include "core/pipeline/sam/settings.h"

namespace espalier::sam {
namespace {

constexpr int kMaxHeldOut = 50;

/// The images of a set, with their annotations.
struct MatchedImages {
  std::vector<std::filesystem::path> files;
  std::map<std::filesystem::path, const coco::ImageEntry*> annotations;

  /// Datasets store a label image per image under the same stem. Those files have no entry, and are excluded.
  MatchedImages(const ImageSet& image_set, const coco::Annotations& all_annotations,
                const ImageSet* other_set = nullptr)
      : files(image_set.files), annotations(coco::match_images(all_annotations, image_set, other_set)) {
    std::set<std::filesystem::path> stems;
    for (const auto& [file, image] : annotations) stems.insert(file.stem());
    std::erase_if(files, [&](const auto& file) { return !annotations.contains(file) && stems.contains(file.stem()); });
  }

  ImageFile make_image_file(const std::filesystem::path& path) const {
    const auto found = annotations.find(path);
    return {path, std::stoull(compute_hash(MappedFile(path).get_text()), nullptr, 16),
            found == annotations.end() ? nullptr : found->second};
  }
};

MatchedImages match_calibration_images(const RunImages& sources) {
  return {sources.calibration, sources.annotations, sources.evaluation ? &*sources.evaluation : nullptr};
}

void require_box_prompts(const ImageList& list) {
  int crowd_count = 0;
  for (const ImageFile& file : list.files) {
    if (file.annotation == nullptr || (list.has_detections && !file.annotation->detections.empty())) return;
    for (const coco::Instance& instance : file.annotation->instances) {
      if (!instance.is_crowd && !list.has_detections) return;
      crowd_count += instance.is_crowd ? 1 : 0;
    }
  }
  if (crowd_count == 0 || list.has_detections) {
    throw InputError("the {} have no box for any evaluated image of {}",
                     list.has_detections ? "detections" : "annotations", list.image_set->name);
  }
  throw InputError(
      "all {} annotations of the evaluated images of {} have iscrowd=1, and crowds are not used as prompts. Set "
      "iscrowd to 0 for "
      "single objects",
      crowd_count, list.image_set->name);
}

/// Decodes every file first: that is much faster than the image encoder, so a corrupt file fails early.
ImageList validate_images(ImageList list, const Job& job) {
  ProgressMeter meter(job, static_cast<double>(list.files.size()));
  meter.begin_step("validating images");
  for (const ImageFile& file : list.files) {
    list.load_image(file);
    meter.advance_progress(1);
  }
  return list;
}

std::string describe_prompts(const ImageFile& file, bool has_detections) {
  std::string text = fmt::format("{} {} {}", file.hash, file.annotation != nullptr, has_detections);
  if (file.annotation == nullptr) return text;
  const auto append_box = [&](const Box& box) {
    text += fmt::format(" {} {} {} {}", box.left, box.top, box.right, box.bottom);
  };
  for (const coco::Instance& instance : file.annotation->instances) {
    append_box(instance.box);
    text += fmt::format(" {} {} {} {}", instance.category, instance.is_crowd, instance.polygons, instance.rle);
  }
  for (const coco::Detection& detection : file.annotation->detections) {
    append_box(detection.box);
    text += fmt::format(" {} {}", detection.category, detection.score);
  }
  return text;
}

constexpr std::size_t kRandomClickCount = 8;

Mask predict_and_record(const Predictor& predictor, PromptRecord record, std::vector<PromptRecord>& records) {
  Prediction prediction = predictor.predict_mask(record.prompt);
  record.reference_rle = encode_rle(prediction.mask);
  record.reference_score = prediction.score;
  records.push_back(std::move(record));
  return std::move(prediction.mask);
}

std::vector<PromptRecord> generate_random_prompts(const Predictor& predictor, std::mt19937_64& generator,
                                                  std::size_t count) {
  const auto width = static_cast<float>(predictor.get_geometry().width);
  const auto height = static_cast<float>(predictor.get_geometry().height);
  std::uniform_real_distribution<float> distribution(0.05F, 0.95F);
  std::vector<PromptRecord> records;
  for (std::size_t index = 0; index < count; ++index) {
    const Click click{distribution(generator) * width, distribution(generator) * height};
    const Box fallback_box{click.x / 2, click.y / 2, (click.x + width) / 2, (click.y + height) / 2};
    const Box box = compute_bounding_box(predict_and_record(predictor, {.prompt = {.clicks = {click}}}, records))
                        .value_or(fallback_box);
    predict_and_record(predictor, {.prompt = {.box = box}}, records);
  }
  return records;
}

}  // namespace

std::string compute_protocol_hash(const ImageList& images) {
  std::string hashes;
  for (const ImageFile& file : images.files) hashes += compute_hash(describe_prompts(file, images.has_detections));
  return compute_hash(hashes);
}

Image ImageList::load_image(const ImageFile& file) const {
  Image image = image_set->load(file.path);
  if (const coco::ImageEntry* annotation = file.annotation;
      annotation != nullptr && (annotation->width != image.width || annotation->height != image.height)) {
    throw InputError("{} is {} x {} after EXIF orientation, but its annotations are for {} x {}", file.path.string(),
                     image.width, image.height, annotation->width, annotation->height);
  }
  return image;
}

TensorView ImageList::get_hashes() const {
  TensorView view{.type = DataType::i32, .shape = {std::ssize(files), 2}};
  std::byte* bytes = allocate_storage(view).data();
  for (const ImageFile& file : files)
    std::memcpy(std::exchange(bytes, bytes + sizeof file.hash), &file.hash, sizeof file.hash);
  return view;
}

ImageCounts count_images(const RunImages& sources, const Recipe& recipe) {
  const std::optional<int> requested_count = recipe.evaluation.sample_count;
  const bool uses_holdout =
      requested_count != 0 && (!sources.evaluation || sources.evaluation->files == sources.calibration.files);
  const int total_count = static_cast<int>(match_calibration_images(sources).files.size());
  const int holdout_count = uses_holdout ? std::max(1, total_count / 4) : 0;
  const int count =
      recipe.calibration.sample_count.value_or(std::clamp(total_count - holdout_count, 1, kDefaultImageCount));
  if (count + (uses_holdout ? 1 : 0) > total_count) {
    throw InputError(
        "{} has {} images, but calibration needs {}{}", sources.calibration.name, total_count, count,
        uses_holdout ? ", plus one held out for evaluation. Add images, or specify an evaluation directory" : "");
  }
  if (uses_holdout) return {count, std::min(total_count - count, requested_count.value_or(kMaxHeldOut))};
  const int evaluation_count = sources.evaluation ? static_cast<int>(sources.evaluation->files.size()) : 0;
  return {count, std::min(evaluation_count, requested_count.value_or(evaluation_count))};
}

ImageList select_calibration_images(const RunImages& sources, const Recipe& recipe, const Job& job) {
  const int count = count_images(sources, recipe).calibration;
  MatchedImages images = match_calibration_images(sources);
  std::ranges::shuffle(images.files, std::mt19937_64(recipe.calibration.seed));
  ImageList list{.image_set = &sources.calibration};
  for (int index = 0; index < count; ++index) list.files.push_back(images.make_image_file(images.files[index]));
  return validate_images(std::move(list), job);
}

ImageList select_evaluation_images(const ImageSet& image_set, const coco::Annotations& annotations,
                                   std::optional<int> count, const TensorView& calibration_hashes, const Job& job) {
  if (count == 0) throw InputError("an evaluation needs at least one image");
  std::vector<std::uint64_t> used_hashes(calibration_hashes.bytes.size() / sizeof(std::uint64_t));
  std::memcpy(used_hashes.data(), calibration_hashes.bytes.data(), used_hashes.size() * sizeof(std::uint64_t));

  const MatchedImages images(image_set, annotations);
  ImageList list{.image_set = &image_set,
                 .has_detections = annotations.has_detections,
                 .skipped_file_count =
                     image_set.skipped_file_count + static_cast<int>(image_set.files.size() - images.files.size())};
  std::size_t duplicate_count = 0;
  for (const std::filesystem::path& path : images.files) {
    if (std::ssize(list.files) == count) break;
    job.throw_if_stopped();
    const ImageFile file = images.make_image_file(path);
    if (std::ranges::contains(used_hashes, file.hash)) {
      ++duplicate_count;
    } else {
      list.files.push_back(file);
    }
  }
  if (!count && duplicate_count >= used_hashes.size() && std::ssize(list.files) > kMaxHeldOut)
    list.files.resize(kMaxHeldOut);
  if (list.files.empty())
    throw InputError("calibration used every image of {}. Specify another evaluation directory", image_set.name);
  require_box_prompts(list);
  return validate_images(std::move(list), job);
}

std::vector<PromptRecord> generate_prompts(const Predictor& predictor, const ImageFile& file, bool has_detections,
                                           std::size_t max_count) {
  std::mt19937_64 generator(file.hash);
  if (file.annotation == nullptr)
    return generate_random_prompts(predictor, generator, std::min(max_count, kRandomClickCount));

  const coco::ImageEntry& annotation = *file.annotation;
  std::vector<std::int64_t> instance_indices(annotation.instances.size());
  std::ranges::iota(instance_indices, 0);
  std::erase_if(instance_indices, [&](std::int64_t index) { return annotation.instances[index].is_crowd; });
  if (instance_indices.size() > max_count) {
    std::ranges::shuffle(instance_indices, generator);
    instance_indices.resize(max_count);
  }

  std::vector<PromptRecord> records;
  for (const std::int64_t index : instance_indices) {
    const coco::Instance& instance = annotation.instances[index];
    // Without a ground-truth mask, there is no ground-truth IoU, and the click is taken from the reference mask.
    Mask mask = coco::rasterize_mask(instance, annotation);
    const std::int64_t ground_truth_index = compute_area(mask) > 0 ? index : -1;
    if (!has_detections) {
      Mask reference_mask = predict_and_record(
          predictor, {.prompt = {.box = instance.box}, .instance_index = ground_truth_index}, records);
      if (ground_truth_index < 0) mask = std::move(reference_mask);
    }
    if (const std::optional<Click> click = find_innermost_point(mask)) {
      predict_and_record(predictor, {.prompt = {.clicks = {*click}}, .instance_index = ground_truth_index}, records);
    }
  }
  for (std::int64_t index = 0; has_detections && index < std::ssize(annotation.detections); ++index) {
    predict_and_record(predictor, {.prompt = {.box = annotation.detections[index].box}, .detection_index = index},
                       records);
  }
  return records;
}

}  // namespace espalier::sam
