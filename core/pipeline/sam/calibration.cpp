#include "core/pipeline/sam/calibration.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "core/backend/tensor_transfer.h"
#include "core/common/hash.h"
#include "core/common/job.h"
#include "core/pipeline/sam/dataset.h"
#include "core/pipeline/sam/run_storage.h"
#include "core/pipeline/sam/settings.h"
#include "core/project/statistics_cache.h"
#include "core/solvers/hessian.h"

namespace espalier::sam {
namespace {

constexpr std::int64_t kMaxSampleRows = 8192;
/// Inputs with at most this many rows, such as prompt tokens, are kept in full.
constexpr std::int64_t kMaxUnsampledRows = 32;
constexpr std::int64_t kSampledQueryCount = 32;
constexpr std::int64_t kMaxSampledKeyElements = 1 << 24;

class ActivationObserver {
 public:
  void add(const at::Tensor& rows, const at::Tensor& sampled_rows) {
    mins_ = mins_.defined() ? at::minimum(mins_, rows.amin(0)) : rows.amin(0);
    maxes_ = maxes_.defined() ? at::maximum(maxes_, rows.amax(0)) : rows.amax(0);
    if (sampled_row_count_ >= kMaxSampleRows) return;
    chunks_.push_back(sampled_rows);
    sampled_row_count_ += sampled_rows.size(0);
  }

  ActivationStatistics finish() && { return {at::cat(std::exchange(chunks_, {})), mins_, maxes_}; }

 private:
  std::vector<at::Tensor> chunks_;
  std::int64_t sampled_row_count_ = 0;
  at::Tensor mins_;
  at::Tensor maxes_;
};

class LayerObserver {
 public:
  LayerObserver(const Backend& backend, std::int64_t columns)
      : second_moment_(backend, columns), sum_(at::zeros({columns}, backend.get_float_options())) {}

  ActivationObserver input;

  /// Subtracts an approximate mean first, so that 16-bit rounding does not dominate a low-variance channel.
  void add_moments(const at::Tensor& rows) {
    if (!shift_.defined()) shift_ = rows.mean(0);
    const at::Tensor shifted = rows - shift_;
    sum_ += shifted.sum(0);
    row_count_ += rows.size(0);
    // Rows are batched, because each update reads and writes the whole matrix.
    constexpr std::int64_t kChunkRows = 1024;
    pending_rows_.push_back(shifted);
    if (row_count_ - flushed_row_count_ >= kChunkRows) flush();
  }

  LayerStatistics finish() && {
    flush();
    const at::Tensor mean = sum_ / row_count_;
    return {std::move(input).finish(), row_count_, mean + shift_,
            std::move(second_moment_).finalize().addr_(mean, mean, 1, -1)};
  }

 private:
  void flush() {
    if (!pending_rows_.empty()) second_moment_.add_batch(at::cat(std::exchange(pending_rows_, {})));
    flushed_row_count_ = row_count_;
  }

  HessianAccumulator second_moment_;
  at::Tensor sum_;
  at::Tensor shift_;
  std::vector<at::Tensor> pending_rows_;
  std::int64_t row_count_ = 0;
  std::int64_t flushed_row_count_ = 0;
};

struct AttentionObserver {
  std::array<ActivationObserver, kOperandCount> operands;
  std::vector<AttentionInputs> samples;
  std::int64_t candidate_count = 0;
};

class CalibrationOps : public TensorOps {
 public:
  CalibrationOps(const ModelConfig& config, const StateDict& tensors, const Backend& backend, std::size_t image_count,
                 std::uint64_t seed)
      : TensorOps(backend, tensors),
        generator_(at::make_generator<at::CPUGeneratorImpl>(seed)),
        covariance_fraction_(get_covariance_fraction(image_count)),
        sample_fraction_(static_cast<double>(kSampleRows) / static_cast<double>(config.grid_size * config.grid_size) /
                         static_cast<double>(image_count)) {
    for (const Sublayer& sublayer : config.get_sublayers()) {
      for (const Layer& layer : sublayer.layers)
        layers_.try_emplace(layer.module, get_module_backend(layer.module), layer.columns);
    }
  }

  void begin_sublayer(const Sublayer& sublayer, const std::vector<Value>& inputs) override {
    TensorOps::begin_sublayer(sublayer, inputs);
    // The decoder runs once per prompt of each image.
    passes_per_image_ = sublayer.in_encoder ? 1 : kPromptsPerKind;
  }

  Value linear(const std::string& module, const Value& input) override {
    if (const auto found = layers_.find(module); found != layers_.end()) {
      found->second.input.add(input, sample_rows(input, sample_fraction_));
      found->second.add_moments(sample_rows(input, covariance_fraction_));
    }
    return TensorOps::linear(module, input);
  }

  Value compute_attention(const Sublayer& sublayer, const Value& queries, const Value& keys,
                          const Value& values) override {
    AttentionObserver& observer = attentions_[sublayer.module];
    const std::array operands{queries, keys, values};
    for (std::size_t operand = 0; operand < kOperandCount; ++operand) {
      const at::Tensor rows = operands[operand].flatten(2).flatten(0, 1);
      observer.operands[operand].add(rows, sample_rows(rows, sample_fraction_));
    }
    constexpr std::int64_t kCandidateWindowCount = 4;
    for (std::int64_t attempt = 0; attempt < std::min(kCandidateWindowCount, queries.size(0)); ++attempt)
      update_reservoir(observer, {queries, keys, values});
    return TensorOps::compute_attention(sublayer, queries, keys, values);
  }

  void finish(CalibrationStatistics& calibration) && {
    for (auto& [module, observer] : layers_) calibration.layers[module] = std::move(observer).finish();
    for (auto& [module, observer] : attentions_) {
      AttentionStatistics& statistics = calibration.attentions[module];
      for (std::size_t operand = 0; operand < kOperandCount; ++operand)
        statistics.operands[operand] = std::move(observer.operands[operand]).finish();
      statistics.samples = std::move(observer.samples);
    }
  }

 private:
  std::int64_t sample_index(std::int64_t count) { return at::randint(count, {1}, generator_).item<std::int64_t>(); }

  at::Tensor sample_indices(std::int64_t count, std::int64_t total) {
    return at::randperm(total, generator_).slice(0, 0, count).to(get_backend().device);
  }

  at::Tensor sample_rows(const at::Tensor& rows, double fraction) {
    const std::int64_t total = rows.size(0);
    const double sample_count = std::ceil(fraction * static_cast<double>(total) / passes_per_image_);
    return rows.index_select(
        0, sample_indices(total <= kMaxUnsampledRows ? total : static_cast<std::int64_t>(sample_count), total));
  }

  /// Reservoir sampling, so that every image and prompt has the same probability.
  void update_reservoir(AttentionObserver& observer, const AttentionInputs& inputs) {
    const std::int64_t capacity = std::clamp<std::int64_t>(kMaxSampledKeyElements / inputs.keys[0].numel(), 4, 32);
    const std::int64_t slot =
        observer.candidate_count < capacity ? observer.candidate_count : sample_index(observer.candidate_count + 1);
    ++observer.candidate_count;
    if (slot >= capacity) return;
    const std::int64_t window = sample_index(inputs.queries.size(0));
    const auto select_window = [&](const at::Tensor& operand) { return operand.narrow(0, window, 1); };
    const at::Tensor query_indices = sample_indices(kSampledQueryCount, inputs.queries.size(1));
    observer.samples.resize(std::min(observer.candidate_count, capacity));
    observer.samples[slot] = {.queries = select_window(inputs.queries).index_select(1, query_indices),
                              .keys = select_window(inputs.keys).clone(),
                              .values = select_window(inputs.values).clone(),
                              .query_indices = query_indices};
  }

  at::Generator generator_;
  double covariance_fraction_;
  double sample_fraction_;
  double passes_per_image_ = 1;
  std::map<std::string, LayerObserver> layers_;
  std::map<std::string, AttentionObserver> attentions_;
};

/// A calibration occupies one cache file.
constexpr int kCacheFileIndex = 0;
constexpr std::int64_t kBoxColumns = 5;

void for_each_tensor(CalibrationStatistics& calibration, const auto& visit) {
  const auto visit_activations = [&](const std::string& name, ActivationStatistics& activations) {
    visit(name + ".sample", activations.sample);
    visit(name + ".lows", activations.channel_mins);
    visit(name + ".highs", activations.channel_maxes);
  };
  for (auto& [module, layer] : calibration.layers) {
    visit_activations(module, layer.input);
    visit(module + ".mean", layer.mean);
    visit(module + ".covariance", layer.covariance);
  }
  for (auto& [module, attention] : calibration.attentions) {
    for (std::size_t operand = 0; operand < kOperandCount; ++operand) {
      visit_activations(fmt::format("{}.{}", module, operand), attention.operands[operand]);
    }
    for (std::size_t index = 0; index < attention.samples.size(); ++index) {
      AttentionInputs& sample = attention.samples[index];
      visit(fmt::format("{}.queries{}", module, index), sample.queries);
      visit(fmt::format("{}.keys{}", module, index), sample.keys);
      visit(fmt::format("{}.values{}", module, index), sample.values);
      visit(fmt::format("{}.places{}", module, index), sample.query_indices);
    }
  }
}

NamedTensors serialize_calibration(CalibrationStatistics& calibration) {
  NamedTensors tensors;
  for_each_tensor(calibration,
                  [&](const std::string& name, const at::Tensor& tensor) { tensors[name] = to_view(tensor); });
  const auto put_count = [&](const std::string& module, std::int64_t count) {
    tensors[module + ".count"] = to_view(at::tensor(count));
  };
  for (const auto& [module, layer] : calibration.layers) put_count(module, layer.row_count);
  for (const auto& [module, attention] : calibration.attentions) put_count(module, std::ssize(attention.samples));
  std::vector<float> boxes;
  for (std::size_t image_index = 0; image_index < calibration.boxes.size(); ++image_index) {
    for (const Box& box : calibration.boxes[image_index]) {
      boxes.insert(boxes.end(), {static_cast<float>(image_index), box.left, box.top, box.right, box.bottom});
    }
  }
  tensors["boxes"] = to_view(at::tensor(boxes));
  return tensors;
}

CalibrationStatistics deserialize_calibration(const NamedTensors& tensors, const ModelConfig& config,
                                              std::size_t image_count, at::Device device) {
  const auto get_count = [&](const std::string& module) {
    return tensors.at(module + ".count").as_span<std::int64_t>()[0];
  };
  CalibrationStatistics calibration{.boxes = std::vector<std::vector<Box>>(image_count)};
  for (const Sublayer& sublayer : config.get_sublayers()) {
    for (const Layer& layer : sublayer.layers) calibration.layers[layer.module].row_count = get_count(layer.module);
    if (sublayer.kind == SublayerKind::attention)
      calibration.attentions[sublayer.module].samples.resize(get_count(sublayer.module));
  }
  for_each_tensor(calibration, [&](const std::string& name, at::Tensor& tensor) {
    tensor = to_tensor(tensors.at(name)).to(device);
  });
  for (auto row = tensors.at("boxes").as_span<float>(); row.size() >= kBoxColumns; row = row.subspan(kBoxColumns)) {
    calibration.boxes.at(std::lround(row[0])).push_back({row[1], row[2], row[3], row[4]});
  }
  return calibration;
}

}  // namespace

double get_covariance_fraction(std::size_t image_count) {
  constexpr double kCovarianceImageCount = 8;
  constexpr double kMinFraction = 0.25;
  return std::max(kCovarianceImageCount / static_cast<double>(image_count), kMinFraction);
}

CalibrationStatistics run_calibration(const ModelConfig& config, const StateDict& tensors, const Backend& backend,
                                      const ImageList& images, std::uint64_t seed, const Job& job) {
  CalibrationOps ops(config, tensors, backend, images.files.size(), seed);
  ProgressMeter meter(job, static_cast<double>(images.files.size()));
  CalibrationStatistics calibration;
  for (const ImageFile& file : images.files) {
    meter.begin_step(fmt::format("calibrating on image {} of {}", calibration.boxes.size() + 1, images.files.size()));
    const Predictor predictor(config, ops, images.load_image(file));
    std::vector<PromptRecord> records = generate_prompts(predictor, file, /*has_detections=*/false, kPromptsPerKind);
    if (records.empty())
      records = generate_prompts(predictor, {.hash = file.hash}, /*has_detections=*/false, kPromptsPerKind);
    std::vector<Box>& boxes = calibration.boxes.emplace_back();
    for (const PromptRecord& record : records) {
      if (record.prompt.box) boxes.push_back(*record.prompt.box);
    }
    meter.advance_progress(1);
  }
  std::move(ops).finish(calibration);
  return calibration;
}

CalibrationStatistics load_or_run_calibration(const Model& model, const Backend& backend, const ImageList& images,
                                              const Project& project, const RunRecord& run, const Job& job) {
  const ModelConfig& config = model.get_config();
  const std::uint64_t seed = run.recipe.calibration.seed;
  const std::string cache_key = fmt::format("{} {} {} {} {}", run.model.hash, compute_protocol_hash(images), seed,
                                            get_backend_key(backend), run.versions);
  const StatisticsCache cache(project, compute_hash(cache_key));
  const FileDescriptor cache_lock = acquire_cache_lock(cache_key, project, job);
  if (!cache.has_block(kCacheFileIndex)) {
    CalibrationStatistics calibration = model.get_checkpoint().read_unchanged(
        [&] { return run_calibration(config, load_initial_tensors(model), backend, images, seed, job); });
    cache.write_block(kCacheFileIndex, serialize_calibration(calibration));
  }
  // The first run also reads from the cache, so that all runs have the same memory layout and bit-identical results.
  return deserialize_calibration(cache.read_block(kCacheFileIndex, ""), config, images.files.size(), backend.device);
}

}  // namespace espalier::sam
