#include "core/pipeline/llm/layer_codec.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "core/backend/bitmask.h"
#include "core/backend/tensor_transfer.h"
#include "core/pipeline/llm/layer_plan.h"
#include "core/project/stored_layer.h"

namespace espalier {
namespace {

constexpr double kMinPeakError = 1e-20;

at::Tensor encode_errors(const at::Tensor& errors, double peak_error) {
  const double min_error = peak_error * std::exp2(-stored::kMaxErrorCode / stored::kErrorCodesPerLog2);
  const double rounded_offset = 0.5 - stored::kErrorCodesPerLog2 * std::log2(min_error);
  return errors.clamp_min(min_error).log2_().mul_(stored::kErrorCodesPerLog2).add_(rounded_offset).to(at::kByte);
}

std::vector<StoredLayer> copy_to_host(const std::vector<EncodedLayer>& layers, std::optional<c10::Stream> stream) {
  const c10::OptionalStreamGuard guard(stream);
  std::vector<StoredLayer> stored_layers;
  for (const EncodedLayer& layer : layers) {
    NamedTensors& tensors = stored_layers.emplace_back(StoredLayer{.record = layer.record}).tensors;
    for (const auto& [name, tensor] : layer.tensors) tensors[name] = to_view(copy_to_host_async(tensor));
  }
  if (stream) stream->synchronize();
  return stored_layers;
}

}  // namespace

void encode_codes(const LayerSolution& solution, std::map<std::string, at::Tensor>& tensors) {
  const WeightQuantParams& params = solution.quant_params.value();
  tensors[stored::kCodes] = solution.codes.to(at::kByte);
  tensors[stored::kScales] = params.scales.to(at::kHalf);
  tensors[stored::kZeros] = params.zero_points.to(at::kByte);
  if (params.super_scales.defined()) tensors[stored::kSuperScales] = params.super_scales;
  if (params.super_offsets.defined()) tensors[stored::kSuperOffsets] = params.super_offsets;
}

LayerSolution decode_codes(const NamedTensors& tensors, const WeightFormat& format, at::ScalarType model_dtype,
                           at::Device device) {
  const auto load_tensor = [&](const char* name) {
    return tensors.contains(name) ? copy_to_device(to_tensor(tensors.at(name)), device).to(at::kFloat) : at::Tensor();
  };
  const WeightQuantParams params{load_tensor(stored::kScales),
                                 load_tensor(stored::kZeros),
                                 format.code_bits,
                                 format.has_levels() ? &format : nullptr,
                                 load_tensor(stored::kSuperScales),
                                 load_tensor(stored::kSuperOffsets)};
  const at::Tensor codes = load_tensor(stored::kCodes);
  return {.weights = round_to_dtype(model_dtype, params.dequantize(codes)), .quant_params = params, .codes = codes};
}

EncodedLayer encode_layer(const PlannedLayer& layer, const LayerSolution& solution,
                          const at::Tensor& input_second_moment, const at::Tensor& output_second_moment) {
  const double unquantized_bits = 8 * static_cast<double>(solution.weights.itemsize());
  EncodedLayer encoded{.record = {.name = layer.module,
                                  .projection = layer.label,
                                  .block_index = layer.block,
                                  .row_count = layer.rows,
                                  .column_count = layer.columns,
                                  .bits_per_weight = unquantized_bits,
                                  .damping = solution.damping,
                                  .expert_index = layer.expert_index,
                                  .is_removed = layer.config.is_removed},
                       .tensors = {{stored::kInputSecondMoment, input_second_moment.contiguous()}}};
  auto& [record, tensors] = encoded;
  if (record.is_removed) std::tie(record.sparsity, record.bits_per_weight) = std::pair(1, 0);
  if (layer.config.is_skipped()) return encoded;

  enum RowStatistic { kKept, kError, kPeak, kSecondMoment };
  const at::Tensor row_statistics = at::stack({solution.keep_mask.sum(1), solution.error_map.sum(1),
                                               solution.error_map.amax(1), output_second_moment})
                                        .to(at::kCPU, at::kDouble);
  if (!row_statistics.isfinite().all().item<bool>()) throw std::runtime_error(layer.module + " has no finite solution");
  const auto sum_rows = [&](RowStatistic statistic) { return row_statistics[statistic].sum().item<double>(); };
  record.error = sum_rows(kError);
  record.relative_error = sum_rows(kSecondMoment) > 0 ? record.error / sum_rows(kSecondMoment) : 0;
  record.sparsity = 1 - sum_rows(kKept) / static_cast<double>(layer.rows * layer.columns);
  // Incidental zeros in a layer that is only quantized are not reported as sparsity.
  if (!layer.config.sparsity && record.sparsity < 0.01) record.sparsity = 0;
  record.bits_per_weight = compute_packed_bits(layer, record.sparsity, unquantized_bits);

  if (layer.config.sparsity || record.sparsity > 0) tensors[stored::kMask] = pack_bits(solution.keep_mask);
  if (solution.quant_params) {
    encode_codes(solution, tensors);
  } else {
    tensors[stored::kValues] = gather_masked(solution.weights, tensors[stored::kMask]);
  }
  if (solution.inverse_diagonal.defined()) tensors[stored::kInverseDiagonal] = solution.inverse_diagonal;
  const double peak_error = std::max(row_statistics[kPeak].max().item<double>(), kMinPeakError);
  tensors[stored::kErrorCodes] = encode_errors(solution.error_map, peak_error);
  tensors[stored::kMaxError] = at::full({1}, peak_error, at::kFloat);
  return encoded;
}

StoredWeights::StoredWeights(const Model& model, Project project, const RunRecord& run)
    : model_(model), project_(std::move(project)), run_id_(run.id) {
  for (const LayerRecord& record : run.layers) records_[record.name] = record;
  for (const PlannedLayer& layer : run.plan.layers) {
    if (layer.config.quant_scheme) formats_[layer.module] = &layer.config.quant_scheme->get_format();
  }
}

at::Tensor StoredWeights::load_layer(const std::string& module, at::Device device) const {
  const auto found = records_.find(module);
  if (found == records_.end()) return {};
  const LayerRecord& record = found->second;
  const NamedTensors tensors = project_.read_layer_tensors(run_id_, record, stored::list_weight_tensors());
  if (tensors.empty()) return {};
  const auto load_tensor = [&](const char* name) { return copy_to_device(to_tensor(tensors.at(name)), device); };

  if (!tensors.contains(stored::kCodes))
    return scatter_masked(load_tensor(stored::kValues), load_tensor(stored::kMask), record.column_count);
  if (!formats_.contains(module))
    throw InputError("run {} is corrupt: {} has codes but no weight format", run_id_, module);
  return decode_codes(tensors, *formats_.at(module), to_scalar_type(model_.get_dtype()), device).weights;
}

at::Tensor StoredWeights::load_group(int block, const LinearGroupSpec& layout, at::Device device) const {
  at::Tensor stacked = at::empty({layout.get_weight_count() / layout.in_features, layout.in_features},
                                 at::TensorOptions(to_scalar_type(model_.get_dtype())).device(device));
  for (const GroupLayer& layer : layout.list_layers()) {
    const std::string module = model_.get_module_name(block, layer.get_module_name());
    at::Tensor weights = load_layer(module, device);
    if (!weights.defined()) {
      const at::Tensor original = to_tensor(model_.get_tensor(module + ".weight"));
      weights = copy_to_device(model_.get_config().family.has_transposed_weights ? original.t().contiguous() : original,
                               device);
    }
    if (weights.size(0) == stacked.size(0)) return weights;
    stacked.narrow(0, layer.first_row, weights.size(0)).copy_(weights);
  }
  return stacked;
}

void AsyncBlockWriter::save_block(std::vector<EncodedLayer> layers) {
  wait_for_pending();
  std::optional<c10::Stream> stream;
  if (device_.is_cuda()) {
    stream = get_transfer_stream(device_, TransferDirection::download);
    c10::Event encoded_event(at::kCUDA);
    encoded_event.record(at::accelerator::getCurrentStream(device_.index()));
    encoded_event.block(*stream);
  }
  pending_write_ = std::async(std::launch::async, [this, stream, layers = std::move(layers)]() mutable {
    const std::vector<StoredLayer> stored_layers = copy_to_host(layers, stream);
    layers.clear();
    write_(stored_layers);
  });
}

void AsyncBlockWriter::wait_for_pending() {
  if (pending_write_.valid()) pending_write_.get();
}

}  // namespace espalier
