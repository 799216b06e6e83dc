#pragma once

#include <vector>

#include "core/common/job.h"
#include "core/models/sam/predictor.h"
#include "core/pipeline/sam/calibration.h"
#include "core/pipeline/sam/layer_solver.h"

namespace espalier::sam {

struct TrainingExample {
  std::vector<at::Tensor> inputs;  ///< Computed by the preceding quantized sublayers.
  at::Tensor target;               ///< The sublayer's output in the reference model.
};

/// Propagates the calibration images through the reference and the quantized model, one sublayer at a time.
class SublayerActivationCache {
 public:
  /// The caller stores each solved sublayer in `quantized`. All arguments must outlive this object.
  SublayerActivationCache(const ModelConfig& config, const StateDict& reference, const StateDict& quantized,
                          Backend backend, const ImageList& images, const CalibrationStatistics& calibration);

  /// For each sublayer in order, call `compute_examples` and then `forward_quantized`.
  std::vector<TrainingExample> compute_examples(const Sublayer& sublayer);
  void forward_quantized(const Sublayer& sublayer);

 private:
  struct ImageState {
    at::Tensor reference;
    at::Tensor quantized;
    std::vector<PointTensors> prompts;
  };

  const ModelConfig& config_;
  const StateDict& reference_;
  const StateDict& quantized_;
  Backend backend_;
  std::vector<ImageState> states_;
};

struct ReconstructionSettings {
  bool is_layerwise = false;  ///< AdaRound: each layer matches its own reference output; activations are not quantized.
  double drop_probability =
      0;  ///< QDrop: the probability that an activation element skips quantization during training.
};

/// The differentiable operation set of `Graph`: runs one sublayer with soft rounding and trainable scales.
class ReconstructionOps : public TensorOps {
 public:
  /// `solved` must already be stored in `tensors`.
  ReconstructionOps(const Backend& backend, const StateDict& tensors, SolvedSublayer& solved,
                    ReconstructionSettings settings, at::Generator generator);

  Value linear(const std::string& module, const Value& input) override;
  Value compute_attention(const Sublayer& sublayer, const Value& queries, const Value& keys,
                          const Value& values) override;

  /// Restricts a global attention to these queries. An undefined tensor selects all.
  void set_query_indices(at::Tensor query_indices) { query_indices_ = std::move(query_indices); }

  std::vector<at::Tensor> get_rounding_variables() const;
  const std::vector<at::Tensor>& get_scales() const { return scales_; }
  /// If `is_layerwise`, returns and resets the sum of the per-layer losses.
  at::Tensor take_layer_loss() { return std::exchange(layer_loss_, {}); }
  /// sum(1 - |2 h - 1|^exponent), which is 0 once every soft rounding h is 0 or 1.
  at::Tensor compute_rounding_regularizer(double exponent) const;

  /// Writes the hard-rounded codes and the trained scales to `solved`.
  void commit_parameters();

 private:
  struct TrainableLayer {
    SolvedLayer* solved;
    ActivationQuantizer quantizer;
    at::Tensor floor_codes;        ///< floor(weight / scale + zero point).
    at::Tensor rounding_variable;  ///< The weight rounds up if this is >= 0.
  };

  at::Tensor make_trainable(const at::Tensor& scale);
  ActivationQuantizer make_trainable(ActivationQuantizer quantizer);
  at::Tensor apply_qdrop(const at::Tensor& quantized, const at::Tensor& unquantized);

  SolvedSublayer& solved_;
  ReconstructionSettings settings_;
  at::Generator generator_;
  std::map<std::string, TrainableLayer> layers_;
  std::array<ActivationQuantizer, kOperandCount> operand_quantizers_;
  at::Tensor softmax_scale_;
  std::vector<at::Tensor> scales_;
  at::Tensor query_indices_;
  at::Tensor layer_loss_;
};

/// The squared error, summed over channels and averaged over rows.
at::Tensor compute_reconstruction_loss(const at::Tensor& output, const at::Tensor& target);

/// The training loop of AdaRound, BRECQ, QDrop and PTQ4SAM-L. Optimizes `solved`, whose initial state must be stored in
/// `tensors`, and advances `meter` by 1 in total.
void reconstruct_sublayer(const ModelConfig& config, const StateDict& tensors, const Backend& backend,
                          const Recipe& recipe, const Sublayer& sublayer, const std::vector<TrainingExample>& examples,
                          SolvedSublayer& solved, ProgressMeter& meter);

}  // namespace espalier::sam
