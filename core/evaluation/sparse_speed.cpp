#include "core/evaluation/sparse_speed.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/DeviceAccelerator.h>

#include <algorithm>
#include <array>

#include "core/common/job.h"
#include "core/models/llm/decoder.h"

namespace espalier {
namespace {

constexpr std::int64_t kBenchmarkTokenCount = 16384;
constexpr int kMaxSequenceLength = 2048;

bool supports_sparse_cores(const PlannedLayer& layer) {
  constexpr std::int64_t kAlignment = 16;
  const std::optional<Sparsity>& sparsity = layer.config.sparsity;
  return layer.expert_index == kNoExpert && sparsity && sparsity->group_size == 4 && sparsity->pruned_count >= 2 &&
         layer.rows % kAlignment == 0 && layer.columns % kAlignment == 0;
}

/// Returns the median seconds of several passes, which excludes the first pass's warm-up.
double time_forward(const DecoderBlock& block, const BlockState& state) {
  const at::DeviceIndex device_index = state.get_hidden_states().device().index();
  std::array<double, 7> seconds{};
  for (double& pass_seconds : seconds) {
    BlockState copy = state.clone();
    at::accelerator::synchronizeDevice(device_index);
    const Stopwatch stopwatch;
    block.forward(copy);
    at::accelerator::synchronizeDevice(device_index);
    pass_seconds = stopwatch.get_elapsed_seconds();
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

}  // namespace

void require_sparse_core_support(const CompressionPlan& plan, const Backend& backend) {
  if (std::ranges::none_of(plan.layers, supports_sparse_cores)) {
    throw InputError(
        "only 2:4 layers whose dimensions are multiples of 16 run on sparse tensor cores, and this run has none. "
        "They do not accelerate unstructured sparsity, 4:8 or quantization");
  }
  if (!backend.is_gpu()) throw InputError("sparse tensor cores require an NVIDIA GPU, and the device is the CPU");
}

SpeedMeasurement measure_sparse_speed(const Model& model, const Backend& backend, const CompressionPlan& plan,
                                      const WeightLoader& load_weights, const Job& job) {
  const ModelConfig& config = model.get_config();
  const std::int64_t sequence_length = std::min(config.context_length, kMaxSequenceLength);
  const Decoder decoder(model, backend, sequence_length);
  // Uses random tokens, because a matmul of zeros runs faster than one of realistic values.
  BlockState state = decoder.load_embedding()(
      at::randint(config.vocab_size, {kBenchmarkTokenCount / sequence_length / 8 * 8, sequence_length},
                  at::make_generator<at::CPUGeneratorImpl>(0)));

  SpeedMeasurement speed{.device = describe_backend(backend), .token_count = state[BlockState::kTokenIds].numel()};
  ProgressMeter meter(job, config.get_block_count());
  for (int index = 0; index < config.get_block_count(); ++index) {
    meter.begin_step(fmt::format("timing block {} of {}", index + 1, config.get_block_count()));
    DecoderBlock block = decoder.load_block(index);
    speed.dense_seconds += time_forward(block, state);
    for (std::size_t group_index = 0; group_index < block.linear_groups.size(); ++group_index) {
      Linear& linear = block.linear_groups[group_index].linear;
      linear.set_weight(load_weights(index, config.blocks[index].get_group(group_index)));
      if (std::ranges::all_of(get_group_layers(plan, config, index, group_index), supports_sparse_cores))
        linear.enable_sparse_matmul();
    }
    speed.sparse_seconds += time_forward(block, state);
    block.forward(state);
    meter.advance_progress(1);
  }
  return speed;
}

}  // namespace espalier
