#include "core/evaluation/segmentation.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>

#include "core/backend/tensor_transfer.h"
#include "core/common/hash.h"
#include "core/common/job.h"
#include "core/common/numbers.h"

namespace espalier::sam {
namespace {

enum RecordColumn { kIsBox, kLeft, kTop, kRight, kBottom, kInstance, kDetection, kScore, kRleEnd, kColumnCount };

NamedTensors serialize_records(const std::vector<PromptRecord>& records, const std::string& prefix) {
  std::vector<double> table;
  std::vector<std::uint8_t> rle;
  for (const PromptRecord& record : records) {
    const Prompt& prompt = record.prompt;
    const Box box = prompt.box ? *prompt.box : Box{prompt.clicks.front().x, prompt.clicks.front().y};
    rle.insert(rle.end(), record.reference_rle.begin(), record.reference_rle.end());
    table.insert(table.end(), {prompt.box ? 1.0 : 0.0, box.left, box.top, box.right, box.bottom,
                               static_cast<double>(record.instance_index), static_cast<double>(record.detection_index),
                               record.reference_score, static_cast<double>(rle.size())});
  }
  return {{prefix + ".questions", to_view(at::tensor(table))},
          {prefix + ".runs", to_view(at::tensor(at::ArrayRef(rle)))}};
}

std::vector<PromptRecord> deserialize_records(const NamedTensors& tensors, const std::string& prefix) {
  const std::span<const char> rle = tensors.at(prefix + ".runs").as_span<char>();
  const std::string_view all_rle(rle.data(), rle.size());
  std::vector<PromptRecord> records;
  std::size_t start = 0;
  for (auto row = tensors.at(prefix + ".questions").as_span<double>(); row.size() >= kColumnCount;
       row = row.subspan(kColumnCount)) {
    const auto get_coordinate = [&](RecordColumn column) { return static_cast<float>(row[column]); };
    const auto end = static_cast<std::size_t>(row[kRleEnd]);
    records.push_back({.prompt = row[kIsBox] != 0 ? Prompt{.box = Box{get_coordinate(kLeft), get_coordinate(kTop),
                                                                      get_coordinate(kRight), get_coordinate(kBottom)}}
                                                  : Prompt{.clicks = {{get_coordinate(kLeft), get_coordinate(kTop)}}},
                       .instance_index = std::llround(row[kInstance]),
                       .detection_index = std::llround(row[kDetection]),
                       .reference_rle = std::string(all_rle.substr(start, end - start)),
                       .reference_score = row[kScore]});
    start = end;
  }
  return records;
}

constexpr std::int64_t kWorstTailDivisor = 20;

std::optional<double> compute_mean(std::span<const double> values) {
  if (values.empty()) return std::nullopt;
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

class IouAccumulator {
 public:
  void add(int image_index, double iou_to_reference) { ious_by_image_[image_index].push_back(iou_to_reference); }
  void add_ground_truth(double quantized_iou, double reference_iou) {
    ground_truth_ious_.push_back(quantized_iou);
    reference_ground_truth_ious_.push_back(reference_iou);
  }

  /// Adds the measured ones of the two metrics to `evaluation`, and returns the number of prompts.
  int add_metrics(const MetricInfo& reference_iou, const MetricInfo& ground_truth_iou, Evaluation& evaluation) const {
    std::vector<double> all_ious;
    for (const auto& [image_index, ious] : ious_by_image_) all_ious.append_range(ious);
    if (all_ious.empty()) return 0;
    std::ranges::sort(all_ious);
    const double mean = *compute_mean(all_ious);
    // Prompts of one image are correlated, so the standard error is clustered by image.
    double sum_of_squares = 0;
    for (const auto& [image_index, ious] : ious_by_image_)
      sum_of_squares += std::pow((*compute_mean(ious) - mean) * static_cast<double>(ious.size()), 2);
    MetricValue& iou = evaluation.metrics[&reference_iou];
    iou = {.value = mean,
           .tail = compute_mean(std::span(all_ious).first(ceil_div(std::ssize(all_ious), kWorstTailDivisor)))};
    if (ious_by_image_.size() > 1)
      iou.standard_error = std::sqrt(sum_of_squares) / static_cast<double>(all_ious.size());
    if (const std::optional<double> value = compute_mean(ground_truth_ious_)) {
      evaluation.metrics[&ground_truth_iou] = {.value = *value,
                                               .reference = compute_mean(reference_ground_truth_ious_)};
    }
    return static_cast<int>(all_ious.size());
  }

 private:
  std::map<int, std::vector<double>> ious_by_image_;
  std::vector<double> ground_truth_ious_;
  std::vector<double> reference_ground_truth_ious_;
};

class MaskEvaluator {
 public:
  /// `predictor` may be null if `records` is empty.
  void add(int index, const ImageFile& file, const Image& image, const std::vector<PromptRecord>& records,
           const Predictor* predictor) {
    ImageScore score{.path = std::filesystem::absolute(file.path), .width = image.width, .height = image.height};
    std::vector<coco::AveragePrecision::Prediction> predictions;
    std::vector<coco::AveragePrecision::Prediction> reference_predictions;
    for (const PromptRecord& record : records) {
      Prediction prediction = predictor->predict_mask(record.prompt);
      Mask reference_mask = decode_rle(record.reference_rle, image.width, image.height);
      const double iou = compute_iou(prediction.mask, reference_mask);
      IouAccumulator& accumulator = record.prompt.box ? box_ious_ : click_ious_;
      accumulator.add(index, iou);
      if (record.instance_index >= 0) {
        const Mask ground_truth =
            coco::rasterize_mask(file.annotation->instances.at(record.instance_index), *file.annotation);
        accumulator.add_ground_truth(compute_iou(prediction.mask, ground_truth),
                                     compute_iou(reference_mask, ground_truth));
      }
      if (!record.prompt.box) continue;
      record_box_result(score, record, prediction.mask, iou);
      if (record.detection_index >= 0) {
        const coco::Detection& detection = file.annotation->detections.at(record.detection_index);
        predictions.push_back({detection.category, detection.score, std::move(prediction.mask)});
        reference_predictions.push_back({detection.category, detection.score, std::move(reference_mask)});
      } else if (record.instance_index >= 0) {
        const std::int64_t category = file.annotation->instances.at(record.instance_index).category;
        predictions.push_back({category, prediction.score, std::move(prediction.mask)});
        reference_predictions.push_back({category, record.reference_score, std::move(reference_mask)});
      }
    }
    if (file.annotation != nullptr) {
      average_precision_.add(*file.annotation, predictions);
      reference_average_precision_.add(*file.annotation, reference_predictions);
      for (const coco::Instance& instance : file.annotation->instances) {
        if (!coco::has_usable_mask(instance, *file.annotation)) ++annotations_without_mask_;
      }
    }
    if (score.prompt_count > 0) gallery_.push_back(std::move(score));
  }

  SegmentationResult finish() && {
    std::ranges::stable_sort(gallery_, {}, &ImageScore::iou_to_reference);
    Evaluation evaluation{.kind = EvaluationKind::images, .maskless_annotation_count = annotations_without_mask_};
    evaluation.box_prompt_count = box_ious_.add_metrics(metrics::kBoxIou, metrics::kBoxGroundTruthIou, evaluation);
    evaluation.click_prompt_count =
        click_ious_.add_metrics(metrics::kClickIou, metrics::kClickGroundTruthIou, evaluation);
    if (const std::optional<double> mask_ap = average_precision_.compute_value()) {
      evaluation.metrics[&metrics::kMaskAp] = {.value = *mask_ap,
                                               .reference = reference_average_precision_.compute_value()};
    }
    return {std::move(evaluation), std::move(gallery_)};
  }

 private:
  static void record_box_result(ImageScore& score, const PromptRecord& record, const Mask& mask, double iou) {
    ++score.prompt_count;
    score.iou_to_reference += (iou - score.iou_to_reference) / score.prompt_count;
    if (score.prompt_count > 1 && iou >= score.worst_iou) return;
    score.worst_box = *record.prompt.box;
    score.worst_iou = iou;
    score.reference_rle = record.reference_rle;
    score.quantized_rle = encode_rle(mask);
  }

  int annotations_without_mask_ = 0;
  IouAccumulator box_ious_;
  IouAccumulator click_ious_;
  coco::AveragePrecision average_precision_;
  coco::AveragePrecision reference_average_precision_;
  std::vector<ImageScore> gallery_;
};

}  // namespace

ReferenceMaskCache::ReferenceMaskCache(const Model& model, const StateDict& tensors, const Backend& backend,
                                       const ImageList& images, const Project& project, const std::string& cache_key)
    : model_(model),
      images_(images),
      ops_(backend.with_compute_dtype(at::kFloat), tensors),
      cache_(project, compute_hash(cache_key + get_backend_key(backend))) {}

std::vector<PromptRecord> ReferenceMaskCache::get_records(int index, const Image& image) {
  const ImageFile& file = images_.files[index];
  // One cache file per image, so that evaluating more images reuses the entries of a smaller evaluation.
  const std::string hash = compute_protocol_hash({.files = {file}, .has_detections = images_.has_detections});
  const int file_index = std::stoi(hash.substr(0, 7), nullptr, 16);
  if (cache_.has_block(file_index)) {
    if (const NamedTensors cached = cache_.read_block(file_index, hash); !cached.empty())
      return deserialize_records(cached, hash);
  }
  if (file.annotation != nullptr && file.annotation->instances.empty() && file.annotation->detections.empty())
    return {};
  std::vector<PromptRecord> records =
      generate_prompts(Predictor(model_.get_config(), ops_, image), file, images_.has_detections, SIZE_MAX);
  model_.get_checkpoint().require_unchanged();
  if (!records.empty()) cache_.write_block(file_index, serialize_records(records, hash));
  return records;
}

SegmentationResult evaluate_segmentation(const ModelConfig& config, const StateDict& tensors, const Backend& backend,
                                         const ImageList& images, ReferenceMaskCache& reference_masks, const Job& job) {
  const Stopwatch stopwatch;
  const int image_count = static_cast<int>(images.files.size());
  ProgressMeter meter(job, image_count);
  TensorOps ops(backend, tensors);
  MaskEvaluator evaluator;
  for (int index = 0; index < image_count; ++index) {
    meter.begin_step(fmt::format("evaluating image {} of {}", index + 1, image_count));
    const Image image = images.load_image(images.files[index]);
    const std::vector<PromptRecord> records = reference_masks.get_records(index, image);
    std::optional<Predictor> predictor;
    if (!records.empty()) predictor.emplace(config, ops, image);
    evaluator.add(index, images.files[index], image, records, predictor ? &*predictor : nullptr);
    meter.advance_progress(1);
  }

  SegmentationResult result = std::move(evaluator).finish();
  Evaluation& evaluation = result.evaluation;

  evaluation.data_name = images.image_set->name;
  evaluation.data_hash = compute_protocol_hash(images);
  evaluation.sample_count = image_count;
  evaluation.skipped_file_count = images.skipped_file_count;
  evaluation.seconds = stopwatch.get_elapsed_seconds();
  return result;
}

}  // namespace espalier::sam
