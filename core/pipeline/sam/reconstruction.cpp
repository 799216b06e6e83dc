#include "core/pipeline/sam/reconstruction.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>

#include <numbers>
#include <ranges>

#include "core/backend/deterministic_guard.h"
#include "core/backend/torch_private.h"
#include "core/common/numbers.h"
#include "core/models/sam/graph.h"
#include "core/pipeline/sam/settings.h"

namespace espalier::sam {
namespace {

constexpr int kReconstructionPromptsPerImage = 2;

class InputCaptureOps : public TensorOps {
 public:
  InputCaptureOps(const Backend& backend, const StateDict& tensors, std::string module)
      : TensorOps(backend, tensors), module_(std::move(module)) {}

  void begin_sublayer(const Sublayer& sublayer, const std::vector<Value>& inputs) override {
    TensorOps::begin_sublayer(sublayer, inputs);
    if (sublayer.module == module_) captured_inputs_ = inputs;
  }

  std::vector<Value> take_inputs() { return std::exchange(captured_inputs_, {}); }

 private:
  std::string module_;
  std::vector<Value> captured_inputs_;
};

// AdaRound's rectified sigmoid is stretched to [-0.1, 1.1] and clamped, so that it reaches exactly 0 and 1.
constexpr double kSigmoidMin = -0.1;
constexpr double kSigmoidRange = 1.2;

at::Tensor compute_rectified_sigmoid(const at::Tensor& rounding_variable) {
  return (rounding_variable.sigmoid() * kSigmoidRange).add_(kSigmoidMin).clamp(0, 1);
}

constexpr double kRoundingLearningRate = 1e-3;
constexpr double kScaleLearningRate = 4e-5;
constexpr double kRegularizerWeight = 0.01;
constexpr double kWarmupFraction = 0.2;
constexpr double kInitialExponent = 20;
constexpr double kFinalExponent = 2;
/// Each scale is clamped to at least this fraction of its initial value.
constexpr double kMinScaleFraction = 0.05;

class Adam {
 public:
  explicit Adam(std::vector<at::Tensor> parameters) : parameters_(std::move(parameters)) {
    for (const at::Tensor& parameter : parameters_) {
      exp_avgs_.push_back(at::zeros_like(parameter));
      exp_avg_sqs_.push_back(at::zeros_like(parameter));
      steps_.push_back(at::zeros({}, parameter.options()));
    }
  }

  void step(double learning_rate) {
    if (parameters_.empty()) return;
    std::vector<at::Tensor> gradients;
    gradients.reserve(parameters_.size());
    for (const at::Tensor& parameter : parameters_)
      gradients.push_back(std::exchange(parameter.mutable_grad(), {}).contiguous());
    apply_adam_step(parameters_, gradients, exp_avgs_, exp_avg_sqs_, steps_, learning_rate);
  }

 private:
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> exp_avgs_;
  std::vector<at::Tensor> exp_avg_sqs_;
  std::vector<at::Tensor> steps_;
};

struct Batch {
  TrainingExample example;
  std::int64_t grid_size = 0;
  at::Tensor query_indices;
};

/// A step on a whole image would take seconds on a CPU, so a batch is a subset of rows, one window, or a subset of
/// queries.
Batch sample_batch(const ModelConfig& config, const Sublayer& sublayer, const std::vector<TrainingExample>& examples,
                   const Backend& backend, const at::Generator& generator) {
  const auto sample_index = [&](std::int64_t count) { return at::randint(count, {1}, generator).item<std::int64_t>(); };
  Batch batch{examples[sample_index(std::ssize(examples))], config.grid_size};
  const bool has_windows = sublayer.window_size > 0 && sublayer.window_size != config.grid_size;
  if (sublayer.kind == SublayerKind::neck ||
      (has_windows && (backend.is_gpu() || sublayer.window_size > config.grid_size)))
    return batch;

  at::Tensor rows = at::randperm(batch.example.target.size(0), generator).slice(0, 0, backend.is_gpu() ? 1024 : 128);
  if (has_windows) {
    const std::int64_t full_windows_per_side = config.grid_size / sublayer.window_size;
    const std::int64_t windows_per_side = ceil_div(config.grid_size, sublayer.window_size);
    const std::int64_t row = sample_index(full_windows_per_side);
    rows = make_window_partition_indices(config.grid_size, sublayer.window_size)
               .view({windows_per_side, windows_per_side, -1})[row][sample_index(full_windows_per_side)];
    batch.grid_size = sublayer.window_size;
  }
  rows = rows.to(backend.device);
  batch.example.target = batch.example.target.index_select(0, rows);
  if (sublayer.window_size == config.grid_size) {
    batch.query_indices = rows;
  } else {
    batch.example.inputs[0] = batch.example.inputs[0].index_select(0, rows);
  }
  return batch;
}

at::Generator make_generator(at::Device device, std::uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device).clone();
  generator.set_current_seed(seed);
  return generator;
}

}  // namespace

SublayerActivationCache::SublayerActivationCache(const ModelConfig& config, const StateDict& reference,
                                                 const StateDict& quantized, Backend backend, const ImageList& images,
                                                 const CalibrationStatistics& calibration)
    : config_(config), reference_(reference), quantized_(quantized), backend_(std::move(backend)) {
  TensorOps ops(backend_, reference);
  for (std::size_t index = 0; index < images.files.size(); ++index) {
    const Image image = images.load_image(images.files[index]);
    const ResizeGeometry geometry(config, image);
    const at::Tensor hidden_states =
        Graph(config, ops).embed_patches(preprocess_image(image, geometry, backend_.device));
    ImageState& state = states_.emplace_back(ImageState{hidden_states, hidden_states});
    for (const Box& box : calibration.boxes[index] | std::views::take(kReconstructionPromptsPerImage)) {
      state.prompts.push_back(to_point_tensors({.box = box}, geometry, backend_.device));
    }
  }
}

std::vector<TrainingExample> SublayerActivationCache::compute_examples(const Sublayer& sublayer) {
  InputCaptureOps reference_ops(backend_, reference_, sublayer.module);
  InputCaptureOps quantized_ops(backend_, quantized_, sublayer.module);
  Graph reference_graph(config_, reference_ops);
  Graph quantized_graph(config_, quantized_ops);
  std::vector<TrainingExample> examples;
  for (ImageState& state : states_) {
    if (sublayer.in_encoder) {
      const at::Tensor sublayer_input =
          std::exchange(state.reference, reference_graph.forward_encoder_sublayer(sublayer, state.reference));
      examples.push_back({{quantized_graph.normalize_input(sublayer, state.quantized)},
                          sublayer.kind == SublayerKind::neck ? state.reference : state.reference - sublayer_input});
      continue;
    }
    for (const PointTensors& points : state.prompts) {
      reference_graph.decode_masks(state.reference, points.coordinates, points.labels);
      quantized_graph.decode_masks(state.quantized, points.coordinates, points.labels);
      examples.push_back({quantized_ops.take_inputs(),
                          reference_graph.forward_sublayer(sublayer, reference_ops.take_inputs(), config_.grid_size)});
    }
  }
  return examples;
}

void SublayerActivationCache::forward_quantized(const Sublayer& sublayer) {
  if (!sublayer.in_encoder) return;
  TensorOps ops(backend_, quantized_);
  for (ImageState& state : states_)
    state.quantized = Graph(config_, ops).forward_encoder_sublayer(sublayer, state.quantized);
}

at::Tensor compute_reconstruction_loss(const at::Tensor& output, const at::Tensor& target) {
  return (output - target).square().sum(1).mean();
}

ReconstructionOps::ReconstructionOps(const Backend& backend, const StateDict& tensors, SolvedSublayer& solved,
                                     ReconstructionSettings settings, at::Generator generator)
    : TensorOps(backend, tensors), solved_(solved), settings_(settings), generator_(std::move(generator)) {
  for (SolvedLayer& layer : solved.layers) {
    TrainableLayer& learned = layers_[layer.layer.module] = {&layer, make_trainable(layer.params.quantizer)};
    if (!layer.quant_params) continue;
    const at::Tensor unrounded_codes =
        layer.original_weights / layer.quant_params->scales + layer.quant_params->zero_points;
    learned.floor_codes = unrounded_codes.floor();
    learned.rounding_variable =
        ((unrounded_codes - learned.floor_codes - kSigmoidMin) / kSigmoidRange).logit().requires_grad_();
  }
  if (!solved.attention || settings.is_layerwise) return;
  const AttentionParams& params = solved.attention->params;
  for (std::size_t operand = 0; operand < kOperandCount; ++operand)
    operand_quantizers_[operand] = make_trainable(params.quantizers[operand]);
  if (params.softmax.bits != SoftmaxQuantParams::kUnquantizedBits)
    softmax_scale_ = make_trainable(at::scalar_tensor(params.softmax.scale, at::kFloat));
}

at::Tensor ReconstructionOps::make_trainable(const at::Tensor& scale) {
  return scales_.emplace_back(scale.to(get_backend().device).clone().requires_grad_());
}

ActivationQuantizer ReconstructionOps::make_trainable(ActivationQuantizer quantizer) {
  if (settings_.is_layerwise) return {};
  if (quantizer.is_enabled()) quantizer.scale = make_trainable(quantizer.scale);
  return quantizer;
}

at::Tensor ReconstructionOps::apply_qdrop(const at::Tensor& quantized, const at::Tensor& unquantized) {
  if (settings_.drop_probability == 0) return quantized;
  return at::where(at::empty(unquantized.sizes(), unquantized.options().dtype(at::kBool))
                       .bernoulli_(settings_.drop_probability, generator_),
                   unquantized, quantized);
}

ReconstructionOps::Value ReconstructionOps::linear(const std::string& module, const Value& input) {
  const TrainableLayer& layer = layers_.at(module);
  const SolvedLayer& solved = *layer.solved;
  const at::Tensor& bias = solved.params.affine.bias;
  const at::Tensor weight = solved.quant_params
                                ? ((layer.floor_codes + compute_rectified_sigmoid(layer.rounding_variable))
                                       .clamp(0, solved.quant_params->get_max_code()) -
                                   solved.quant_params->zero_points) *
                                      solved.quant_params->scales
                                : solved.original_weights;
  // With a bias argument, at::linear dispatches to cuBLASLt, which ignores the thread-local NoTF32Guard.
  at::Tensor output = at::linear(apply_qdrop(layer.quantizer(input), input), weight) + bias;
  if (!settings_.is_layerwise) return output;
  const at::Tensor loss = compute_reconstruction_loss(output, at::linear(input, solved.original_weights) + bias);
  layer_loss_ = layer_loss_.defined() ? layer_loss_ + loss : loss;
  return output.detach();
}

ReconstructionOps::Value ReconstructionOps::compute_attention(const Sublayer& sublayer, const Value& queries,
                                                              const Value& keys, const Value& values) {
  const PreparedAttention& prepared = get_attention(sublayer);
  AttentionInputs inputs =
      prepared.make_inputs(query_indices_.defined() ? queries.index_select(1, query_indices_) : queries, keys, values,
                           [&](Operand operand, const at::Tensor& tensor) {
                             return apply_qdrop(operand_quantizers_[operand](tensor), tensor);
                           });
  inputs.query_indices = query_indices_;
  const at::Tensor logits = compute_logits(inputs);
  const at::Tensor unquantized = compute_softmax(logits, {});
  return compute_context(
      softmax_scale_.defined()
          ? apply_qdrop(compute_softmax(logits, prepared.params.softmax, softmax_scale_), unquantized)
          : unquantized,
      inputs);
}

std::vector<at::Tensor> ReconstructionOps::get_rounding_variables() const {
  std::vector<at::Tensor> variables;
  for (const auto& [module, layer] : layers_) {
    if (layer.rounding_variable.defined()) variables.push_back(layer.rounding_variable);
  }
  return variables;
}

at::Tensor ReconstructionOps::compute_rounding_regularizer(double exponent) const {
  at::Tensor sum = at::zeros({}, get_backend().get_float_options());
  for (const at::Tensor& rounding_variable : get_rounding_variables())
    sum = sum + (1 - (2 * compute_rectified_sigmoid(rounding_variable) - 1).abs().pow(exponent)).sum();
  return sum;
}

void ReconstructionOps::commit_parameters() {
  const auto copy_scale = [](const ActivationQuantizer& learned, ActivationQuantizer& destination) {
    if (learned.is_enabled()) destination.scale = learned.scale.detach().cpu();
  };
  for (const auto& [module, layer] : layers_) {
    copy_scale(layer.quantizer, layer.solved->params.quantizer);
    if (layer.rounding_variable.defined())
      layer.solved->set_codes(
          (layer.floor_codes + (layer.rounding_variable >= 0)).clamp_(0, layer.solved->quant_params->get_max_code()));
  }
  if (!solved_.attention) return;
  AttentionParams& params = solved_.attention->params;
  for (std::size_t operand = 0; operand < kOperandCount; ++operand)
    copy_scale(operand_quantizers_[operand], params.quantizers[operand]);
  if (softmax_scale_.defined()) params.softmax.scale = softmax_scale_.item<float>();
}

void reconstruct_sublayer(const ModelConfig& config, const StateDict& tensors, const Backend& backend,
                          const Recipe& recipe, const Sublayer& sublayer, const std::vector<TrainingExample>& examples,
                          SolvedSublayer& solved, ProgressMeter& meter) {
  const bool uses_qdrop = recipe.method == Method::qdrop || recipe.method == Method::ptq4sam_l;
  const at::Generator generator = make_generator(at::kCPU, recipe.calibration.seed + sublayer.block);
  ReconstructionOps ops(backend, tensors, solved, {recipe.method == Method::adaround, uses_qdrop ? 0.5 : 0},
                        make_generator(backend.device, recipe.calibration.seed));
  if (ops.get_rounding_variables().empty() && ops.get_scales().empty()) return meter.advance_progress(1);

  Adam rounding_optimizer(ops.get_rounding_variables());
  Adam scale_optimizer(ops.get_scales());
  std::vector<at::Tensor> min_scales;
  for (const at::Tensor& scale : ops.get_scales()) min_scales.push_back(scale * kMinScaleFraction);
  // Autograd's worker threads would not inherit this thread's NoTF32Guard.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const int step_count = *recipe.sam.step_count;
  // At the paper's learning rates, a run with few steps would barely change the parameters.
  const double learning_rate_scale = std::sqrt(static_cast<double>(kPaperStepCount) / step_count);
  for (int step = 0; step < step_count; ++step) {
    const double progress = static_cast<double>(step) / step_count;
    const Batch batch = sample_batch(config, sublayer, examples, backend, generator);
    ops.set_query_indices(batch.query_indices);
    {
      const c10::AutoGradMode grad_mode(true);
      const at::Tensor output = Graph(config, ops).forward_sublayer(sublayer, batch.example.inputs, batch.grid_size);
      at::Tensor loss = ops.take_layer_loss();
      if (!loss.defined()) loss = compute_reconstruction_loss(output, batch.example.target);
      if (progress >= kWarmupFraction) {
        const double exponent =
            std::lerp(kInitialExponent, kFinalExponent, (progress - kWarmupFraction) / (1 - kWarmupFraction));
        loss = loss + kRegularizerWeight * ops.compute_rounding_regularizer(exponent);
      }
      // Otherwise the GPU accumulates the gradients of a gather in nondeterministic order.
      const DeterministicGuard deterministic(/*is_strict=*/false);
      loss.backward();
    }
    rounding_optimizer.step(learning_rate_scale * kRoundingLearningRate);
    scale_optimizer.step(learning_rate_scale * kScaleLearningRate * (1 + std::cos(std::numbers::pi * progress)) / 2);
    for (std::size_t index = 0; index < min_scales.size(); ++index)
      ops.get_scales()[index].clamp_min_(min_scales[index]);
    meter.advance_progress(1.0 / step_count);
  }
  ops.commit_parameters();
}

}  // namespace espalier::sam
