#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "core/pipeline/llm/layer_plan.h"
#include "core/project/project.h"
#include "core/project/run_writer.h"

/// Converts between a layer's `LayerSolution` and its stored tensors.
namespace espalier {

/// A layer in its stored format, with its tensors still on the device.
struct EncodedLayer {
  LayerRecord record;
  std::map<std::string, at::Tensor> tensors;
};

/// `input_second_moment` is E[x^2] per input feature; `output_second_moment` is E[y^2] per uncompressed output.
EncodedLayer encode_layer(const PlannedLayer& layer, const LayerSolution& solution,
                          const at::Tensor& input_second_moment, const at::Tensor& output_second_moment);

/// Adds the codes, scales and zero points of a quantized `solution` to `tensors`.
void encode_codes(const LayerSolution& solution, std::map<std::string, at::Tensor>& tensors);
/// The inverse of `encode_codes`. Sets the `codes`, `quant_params` and `weights`.
LayerSolution decode_codes(const NamedTensors& tensors, const WeightFormat& format, at::ScalarType model_dtype,
                           at::Device device);

/// Loads the compressed weights of a stored run, in the model's dtype.
class StoredWeights {
 public:
  StoredWeights(const Model& model, Project project, const RunRecord& run);

  /// [rows, columns], or undefined if the run did not change this module.
  at::Tensor load_layer(const std::string& module, at::Device device) const;
  at::Tensor load_group(int block, const LinearGroupSpec& layout, at::Device device) const;

 private:
  const Model& model_;
  Project project_;
  std::string run_id_;
  std::map<std::string, LayerRecord> records_;
  std::map<std::string, const WeightFormat*> formats_;
};

/// Writes each compressed block on a background thread while the next is solved. A started write always completes.
class AsyncBlockWriter {
 public:
  using WriteCallback = std::function<void(const std::vector<StoredLayer>&)>;

  AsyncBlockWriter(at::Device device, WriteCallback write) : device_(device), write_(std::move(write)) {}

  void save_block(std::vector<EncodedLayer> layers);
  /// Waits for the pending write and rethrows its exception.
  void wait_for_pending();

 private:
  at::Device device_;
  WriteCallback write_;
  std::future<void> pending_write_;
};

}  // namespace espalier
