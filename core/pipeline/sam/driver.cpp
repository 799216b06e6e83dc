#include "core/pipeline/sam/driver.h"

#include <ATen/ATen.h>

#include <numbers>

#include "core/backend/matmul.h"
#include "core/pipeline/sam/attention_solver.h"
#include "core/pipeline/sam/range_search.h"
#include "core/pipeline/sam/reconstruction.h"
#include "core/pipeline/sam/run_storage.h"
#include "core/pipeline/sam/settings.h"

namespace espalier::sam {
namespace {

constexpr std::int64_t kAblationRows = 256;
constexpr std::int64_t kHistogramLog2Range = 32;

std::vector<float> to_float_vector(const at::Tensor& tensor) {
  const at::Tensor values = tensor.cpu().contiguous();
  return {values.const_data_ptr<float>(), values.const_data_ptr<float>() + values.numel()};
}

/// `rows` is [rows, num_heads, head_dim].
ActivationDistribution compute_distribution(const at::Tensor& rows, const ActivationQuantizer& quantizer) {
  ActivationDistribution distribution{estimate_tensor_density(rows), to_float_vector(rows.amin(0)),
                                      to_float_vector(rows.mean(0)), to_float_vector(rows.amax(0))};
  if (!quantizer.is_enabled()) return distribution;
  const auto [scales, zero_points] = quantizer.compute_quant_params(rows);
  distribution.quant_params = {scales.median().item<double>(), zero_points.median().item<double>(), quantizer.bits};
  return distribution;
}

std::vector<float> compute_log2_histogram(const at::Tensor& logits, bool is_relative) {
  constexpr std::int64_t kBinCount = kHistogramLog2Range * AttentionRecord::kBinsPerLog2;
  const at::Tensor log_probabilities = is_relative ? logits - logits.amax(3, /*keepdim=*/true) : logits.log_softmax(3);
  const at::Tensor bins = (log_probabilities * (-std::numbers::log2e * AttentionRecord::kBinsPerLog2))
                              .clamp_(0, kBinCount - 1)
                              .to(at::kByte);
  return to_float_vector(at::bincount(bins.flatten(), {}, kBinCount).to(at::kFloat) / bins.numel());
}

/// Statistics are saved just before their block, so an interrupted run may have stored them for one unfinished block.
QuantizerStatistics load_finished_statistics(const Project& project, const RunRecord& run) {
  QuantizerStatistics statistics = load_quantizer_statistics(project, run.id);
  const auto is_unfinished = [&](const std::string& module) {
    return std::ranges::none_of(run.layers, [&](const LayerRecord& layer) { return layer.name.starts_with(module); });
  };
  std::erase_if(statistics.attentions, [&](const AttentionRecord& attention) { return is_unfinished(attention.name); });
  std::erase_if(statistics.quantizers,
                [&](const QuantizerRecord& quantizer) { return is_unfinished(quantizer.module); });
  return statistics;
}

class QuantizationDriver {
 public:
  QuantizationDriver(const Model& model, const Backend& backend, const ImageList& images,
                     const CalibrationStatistics& calibration, const Project& project, const RunRecord& run,
                     const Job& job)
      : config_(model.get_config()),
        backend_(backend.with_compute_dtype(at::kFloat)),
        calibration_(calibration),
        project_(project),
        run_(run),
        reference_(load_initial_tensors(model)),
        quantized_(reference_),
        statistics_(load_finished_statistics(project, run)),
        meter_(job, static_cast<double>(config_.get_sublayers().size())) {
    load_finished_layers(project, run, quantized_);
    statistics_.bit_operation_ratio = compute_bit_operation_ratio(config_, run.recipe);
    if (get_method_info(run.recipe.method).is_gradient_based)
      activation_cache_.emplace(config_, reference_, quantized_, backend, images, calibration);
  }

  void process_blocks(const AsyncBlockWriter::WriteCallback& write) {
    AsyncBlockWriter saver(backend_.device, write);
    const std::vector<Sublayer> sublayers = config_.get_sublayers();
    for (int block = 0; block < config_.get_block_count(); ++block) {
      std::vector<EncodedLayer> layers;
      for (const Sublayer& sublayer : sublayers) {
        if (sublayer.block == block) process_sublayer(sublayer, layers);
      }
      if (layers.empty()) continue;
      store_quantizer_statistics(project_, run_.id, statistics_);
      saver.save_block(std::move(layers));
    }
    saver.wait_for_pending();
  }

 private:
  void process_sublayer(const Sublayer& sublayer, std::vector<EncodedLayer>& layers) {
    meter_.begin_step(fmt::format("block {} of {}, {}", sublayer.block + 1, config_.get_block_count(),
                                  sublayer.module.substr(sublayer.module.rfind('.') + 1)));
    const std::vector<TrainingExample> examples =
        activation_cache_ ? activation_cache_->compute_examples(sublayer) : std::vector<TrainingExample>();
    const bool is_pending = sublayer.block >= run_.get_finished_block_count();
    if (is_pending) {
      SolvedSublayer solved = solve_sublayer(sublayer);
      if (activation_cache_) {
        solved.store(quantized_, sublayer);
        reconstruct_sublayer(config_, quantized_, backend_, run_.recipe, sublayer, examples, solved, meter_);
        solved.store(quantized_, sublayer);
      }
      if (solved.attention)
        add_quantizer_statistics(sublayer, *solved.attention, reference_, calibration_.attentions.at(sublayer.module),
                                 statistics_);
      for (const SolvedLayer& layer : solved.layers) add_quantizer_statistics(backend_, layer, statistics_);
      std::ranges::move(encode_sublayer(backend_, sublayer, solved, run_.recipe), std::back_inserter(layers));
    }
    if (!is_pending || !activation_cache_) meter_.advance_progress(1);
    if (activation_cache_) activation_cache_->forward_quantized(sublayer);
  }

  /// The statistics of the image embedding without positional encoding. It is the v_proj input of the block's
  /// token-to-image attention; its k_proj and the image-to-token q_proj get the same tensor plus the encoding.
  const LayerStatistics* find_image_statistics(const Sublayer& sublayer, std::size_t layer_index) const {
    if (!has_positional_encoding_input(sublayer, layer_index) ||
        !bypasses_positional_encoding(run_.recipe, sublayer.layers[layer_index]))
      return nullptr;
    const auto source_attention = std::ranges::find_if(config_.decoder, [&](const Sublayer& candidate) {
      return candidate.block == sublayer.block && candidate.attention_kind == AttentionKind::token_to_image;
    });
    return &calibration_.layers.at(source_attention->layers[kValues].module);
  }

  SolvedSublayer solve_sublayer(const Sublayer& sublayer) const {
    SolvedSublayer solved;
    if (sublayer.kind == SublayerKind::attention)
      solved.attention =
          solve_attention(run_.recipe, sublayer, reference_, calibration_.attentions.at(sublayer.module));
    for (std::size_t index = 0; index < sublayer.layers.size(); ++index) {
      const Layer& layer = sublayer.layers[index];
      Affine affine = LayerParams::load(reference_, layer.module, backend_.device).affine;
      const bool is_transformed =
          solved.attention && solved.attention->params.transform && index + 1 < sublayer.layers.size();
      if (is_transformed)
        affine = solved.attention->params.transform->get_layer_transform(sublayer, index).fold(affine);
      const LayerStatistics* image_statistics = find_image_statistics(sublayer, index);
      solved.layers.push_back(solve_layer(backend_, run_.recipe, sublayer, layer, affine,
                                          image_statistics ? *image_statistics : calibration_.layers.at(layer.module)));
      if (image_statistics != nullptr) solved.layers.back().params.positional_encoding_weight = affine.weight;
    }
    return solved;
  }

  const ModelConfig& config_;
  Backend backend_;
  const CalibrationStatistics& calibration_;
  const Project& project_;
  const RunRecord& run_;
  StateDict reference_;
  StateDict quantized_;  ///< Updated only by reconstruction methods.
  QuantizerStatistics statistics_;
  ProgressMeter meter_;
  std::optional<SublayerActivationCache> activation_cache_;
};

}  // namespace

void add_quantizer_statistics(const Backend& backend, const SolvedLayer& solved,
                              QuantizerStatistics& quantizer_statistics) {
  const at::Tensor inputs =
      solved.input_sample.slice(0, 0, solved.input_sample.size(0), 1 + solved.input_sample.size(0) / kAblationRows)
          .contiguous();
  const PackedMatrix original(backend, solved.original_weights.t());
  const at::Tensor reference_output = original.matmul(inputs);
  const auto variance = (reference_output - reference_output.mean(0)).square().sum().item<double>();
  const auto add_record = [&](const char* tensor, int bits, const at::Tensor& outputs) {
    const auto error = (outputs - reference_output).square().sum().item<double>();
    quantizer_statistics.quantizers.push_back({solved.layer.module, tensor, bits, variance > 0 ? error / variance : 0});
  };
  if (solved.quant_params)
    add_record("weights", solved.quant_params->bits,
               PackedMatrix(backend, solved.params.affine.weight.t()).matmul(inputs));
  if (const ActivationQuantizer& quantizer = solved.params.quantizer; quantizer.is_enabled())
    add_record("input", quantizer.bits, original.matmul(quantizer(inputs)));
}

void add_quantizer_statistics(const Sublayer& sublayer, const SolvedAttention& solved, const StateDict& tensors,
                              const AttentionStatistics& statistics, QuantizerStatistics& quantizer_statistics) {
  const AttentionParams& params = solved.params;
  const AttentionSamples samples(sublayer, params, tensors, statistics);
  const auto compute_after = [&](Operand operand) {
    return compute_distribution(samples.get_rows(operand), params.quantizers[operand]);
  };
  const auto compute_before = [&](Operand operand) {
    if (!params.transform) return compute_after(operand);
    const ActivationStatistics& activations = statistics.operands[operand];
    return compute_distribution(activations.sample.unflatten(1, {sublayer.num_heads, -1}),
                                fit_static_quantizer(activations, params.quantizers[operand].bits, Method::omse));
  };
  quantizer_statistics.attentions.push_back(
      {.name = sublayer.module,
       .kind = sublayer.attention_kind,
       .is_transformed = params.transform.has_value(),
       .keys_before = compute_before(kKeys),
       .keys_after = compute_after(kKeys),
       .queries_before = compute_before(kQueries),
       .queries_after = compute_after(kQueries),
       .probability_histogram = compute_log2_histogram(samples.get_logits(), params.softmax.is_relative),
       .is_relative_to_row_max = params.softmax.is_relative,
       .bits = params.softmax.bits,
       .tau = params.softmax.tau,
       .scale = params.softmax.scale,
       .tau_candidates = solved.tau_candidates});

  constexpr std::array kOperandNames{"queries", "keys", "values"};
  for (const Operand operand : {kQueries, kKeys, kValues}) {
    const ActivationQuantizer& quantizer = params.quantizers[operand];
    if (quantizer.is_enabled())
      quantizer_statistics.quantizers.push_back(
          {sublayer.module, kOperandNames[operand], quantizer.bits, samples.compute_ablation_error(operand)});
  }
  if (params.softmax.bits != SoftmaxQuantParams::kUnquantizedBits) {
    quantizer_statistics.quantizers.push_back(
        {sublayer.module, "softmax", params.softmax.bits, samples.compute_ablation_error(params.softmax)});
  }
}

void quantize_blocks(const Model& model, const Backend& backend, const ImageList& images,
                     const CalibrationStatistics& calibration, const Project& project, const RunRecord& run,
                     const AsyncBlockWriter::WriteCallback& write, const Job& job) {
  const at::NoTF32Guard no_tf32_guard;
  QuantizationDriver(model, backend, images, calibration, project, run, job).process_blocks(write);
}

}  // namespace espalier::sam
