#include "core/pipeline/llm/expert_usage.h"

#include <ATen/ATen.h>

#include "core/common/hash.h"
#include "core/pipeline/llm/calibration.h"
#include "core/pipeline/llm/fisher.h"
#include "core/project/statistics_cache.h"

namespace espalier {
namespace {

constexpr const char* kUsageKey = "expert_usage";

void store_expert_usage(const Decoder& decoder, const at::Tensor& sequences, const MemoryPlan& memory_plan,
                        const StatisticsCache& cache, const Job& job) {
  const int block_count = decoder.get_config().get_block_count();
  const std::vector<at::Tensor> chunks =
      sequences.split(get_sequences_per_chunk(decoder.get_backend(), sequences.size(1)));
  ActivationCache activations(decoder, chunks, memory_plan);
  BlockPrefetcher<DecoderBlock> blocks(decoder, [&](int index) { return decoder.load_block(index); });
  ProgressMeter meter(job, static_cast<double>(block_count * std::ssize(chunks)));
  for (int index = 0; index < block_count; ++index) {
    meter.begin_step(fmt::format("ranking the experts, block {} of {}", index + 1, block_count));
    const DecoderBlock block = blocks.get_next();
    at::Tensor table = at::empty({0, 2}, at::kDouble);
    for (const LinearGroup& group : block.linear_groups) {
      const bool is_measured = group.has_experts() && group.is_output;
      ExpertUsageMeter usage;
      for (std::size_t chunk = 0; chunk < chunks.size(); ++chunk) {
        const GroupInputs inputs = activations.compute_inputs(group, chunk);
        if (is_measured) usage.add_chunk(group, inputs.state);
        meter.advance_progress(1 / static_cast<double>(block.linear_groups.size()));
      }
      if (is_measured) table = usage.finalize();
      activations.set_previous_group(group);
    }
    decoder.get_model().get_checkpoint().require_unchanged();
    cache.write_block(index, {{kUsageKey, to_view(table)}});
  }
}

}  // namespace

void ExpertUsageMeter::add_chunk(const LinearGroup& group, const BlockState& state) {
  const std::vector<Linear>& experts = group.linear.get_experts();
  const ExpertRouting routing(state, std::ssize(experts));
  const at::Tensor& inputs = state[BlockState::kActivations];
  if (!sums_.defined()) sums_ = at::zeros({std::ssize(experts), 2}, inputs.options().dtype(at::kDouble));
  for (std::int64_t index = 0; index < std::ssize(experts); ++index) {
    const at::Tensor rows = routing.slice_rows(inputs, index);
    if (rows.size(0) == 0) continue;
    sums_[index][0].add_(rows.size(0));
    sums_[index][1].add_(at::linalg_vector_norm(experts[index](rows), 2, 1, false, at::kFloat).sum());
  }
  token_count_ += state[BlockState::kExpertIndices].size(0);
}

at::Tensor ExpertUsageMeter::finalize() const {
  at::Tensor table = sums_.cpu().clone();
  table.select(1, 1).div_(token_count_);
  return table;
}

std::vector<ExpertUsage> to_expert_usage(const at::Tensor& table) {
  std::vector<ExpertUsage> usage;
  for (const at::Tensor& row : table.unbind()) usage.push_back({row[0].item<std::int64_t>(), row[1].item<double>()});
  return usage;
}

std::vector<std::vector<ExpertUsage>> measure_expert_usage(const Decoder& decoder, const at::Tensor& sequences,
                                                           const MemoryPlan& memory_plan, const Project& project,
                                                           const RunRecord& run, const Job& job) {
  const std::string cache_key = fmt::format("{} {}", kUsageKey, make_statistics_key(decoder, sequences, run));
  const StatisticsCache cache(project, compute_hash(cache_key));
  const FileDescriptor cache_lock = acquire_cache_lock(cache_key, project, job);
  std::vector<std::vector<ExpertUsage>> usage;
  for (int block = 0; block < decoder.get_config().get_block_count(); ++block) {
    if (!cache.has_block(block)) store_expert_usage(decoder, sequences, memory_plan, cache, job);
    usage.push_back(to_expert_usage(to_tensor(cache.read_block(block, kUsageKey).at(kUsageKey))));
  }
  return usage;
}

}  // namespace espalier
