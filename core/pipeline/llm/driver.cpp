#include "core/pipeline/llm/driver.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "core/backend/concurrent_tasks.h"
#include "core/common/job.h"
#include "core/models/llm/decoder.h"
#include "core/pipeline/llm/calibration.h"
#include "core/pipeline/llm/embeddings.h"
#include "core/pipeline/llm/expert_usage.h"
#include "core/pipeline/llm/fisher.h"
#include "core/pipeline/llm/layer_plan.h"
#include "core/solvers/methods.h"
#include "core/solvers/refined.h"

namespace espalier {
namespace {

/// Multiply-accumulates per token to calibrate a group: the previous group's matmul and half of a Gram matrix.
double count_macs_per_token(const BlockSpec& block, std::size_t group_index) {
  const std::size_t previous_index = (group_index + block.get_group_count() - 1) % block.get_group_count();
  const auto columns = static_cast<double>(block.get_group(group_index).in_features);
  return static_cast<double>(block.get_macs_per_token(previous_index)) +
         static_cast<double>(block.get_rows_per_token(group_index)) * columns * columns / 2;
}

double count_total_macs(const ModelConfig& config, std::int64_t tokens) {
  double macs = 0;
  for (const BlockSpec& block : config.blocks) {
    for (std::size_t index = 0; index < block.get_group_count(); ++index) macs += count_macs_per_token(block, index);
  }
  return macs * static_cast<double>(tokens);
}

std::string describe_group(const ModelConfig& config, int block, std::size_t group_index) {
  std::vector<std::string> labels;
  for (const Projection& projection : config.blocks[block].get_group(group_index).projections)
    labels.push_back(projection.label);
  return fmt::format("block {} of {}, {}", block + 1, config.get_block_count(), fmt::join(labels, " "));
}

struct LoadedBlock {
  DecoderBlock block;
  BlockFisher fisher;
};

/// One linear group in both models. Until it is solved, they differ only as `apply_block_plan` makes them.
struct GroupStep {
  int block_index = 0;
  std::size_t group_index = 0;
  LinearGroup reference;
  LinearGroup compressed;
};

class CompressionDriver {
 public:
  /// For `refined`, the reference model runs in step with the compressed one, so its hidden states are not
  /// saved.
  CompressionDriver(const Decoder& decoder, const at::Tensor& sequences, const RunStatistics& statistics,
                    const MemoryPlan& memory_plan, const Project& project, const RunRecord& run, const Job& job)
      : decoder_(decoder),
        config_(decoder.get_config()),
        backend_(decoder.get_backend()),
        run_(run),
        statistics_(statistics),
        stored_weights_(decoder.get_model(), project, run),
        chunks_(sequences.split(get_sequences_per_chunk(backend_, sequences.size(1)))),
        activations_(decoder, chunks_, memory_plan, load_calibration_embedding(decoder.get_model(), project, run)),
        reference_activations_(
            statistics.is_refined ? std::make_optional<ActivationCache>(decoder, chunks_, memory_plan) : std::nullopt),

        meter_(job, count_total_macs(config_, sequences.numel())) {}

  void compress_all(const AsyncBlockWriter::WriteCallback& write) {
    BlockPrefetcher<LoadedBlock> blocks(decoder_, [this](int index) { return load_block(index); });
    AsyncBlockWriter block_writer(backend_.device, write);
    for (int index = 0; index < config_.get_block_count(); ++index) {
      LoadedBlock loaded = blocks.get_next();
      DecoderBlock compressed = loaded.block;
      apply_block_plan(run_.plan, config_, index, compressed);
      std::vector<EncodedLayer> layers;
      for (std::size_t group_index = 0; group_index < compressed.linear_groups.size(); ++group_index) {
        meter_.begin_step(describe_group(config_, index, group_index));
        GroupStep step{index, group_index, std::move(loaded.block.linear_groups[group_index]),
                       std::move(compressed.linear_groups[group_index])};
        const at::Tensor weights = index < run_.get_finished_block_count()
                                       ? replay_group(step)
                                       : compress_group(step, loaded.fisher[group_index], layers);
        if (reference_activations_) reference_activations_->set_previous_group(step.reference);
        step.compressed.linear.set_weight(weights);
        activations_.set_previous_group(step.compressed);
      }
      if (!layers.empty()) block_writer.save_block(std::move(layers));
    }
    block_writer.wait_for_pending();
  }

 private:
  LoadedBlock load_block(int index) const {
    LoadedBlock loaded{decoder_.load_block(index)};
    if (statistics_.is_refined) loaded.fisher = load_fisher(*statistics_.fisher, index, backend_.device);
    loaded.fisher.resize(loaded.block.linear_groups.size());
    return loaded;
  }

  void propagate_chunks(const GroupStep& step,
                        const std::function<void(const GroupInputs&, const GroupInputs*)>& visit) {
    const bool with_hidden_states =
        reference_activations_ && (step.compressed.adds_residual || step.compressed.has_experts());
    for (std::size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
      const GroupInputs compressed = activations_.compute_inputs(step.compressed, chunk, with_hidden_states);
      GroupInputs reference;
      if (reference_activations_)
        reference = reference_activations_->compute_inputs(step.reference, chunk, with_hidden_states);
      if (visit) visit(compressed, reference_activations_ ? &reference : nullptr);
      meter_.advance_progress(count_macs_per_token(config_.blocks[step.block_index], step.group_index) *
                              static_cast<double>(chunks_[chunk].numel()));
    }
  }

  at::Tensor replay_group(const GroupStep& step) {
    propagate_chunks(step, {});
    return stored_weights_.load_group(step.block_index, config_.blocks[step.block_index].get_group(step.group_index),
                                      backend_.device);
  }

  /// Appends the group's layers to `encoded`, and returns their stacked weights.
  at::Tensor compress_group(const GroupStep& step, const GroupFisher& fisher, std::vector<EncodedLayer>& encoded) {
    const LinearGroup& group = step.compressed;
    const bool sets_usage = group.has_experts() && group.is_output;
    const bool measures_usage = sets_usage && statistics_.expert_usage.empty();
    const std::unique_ptr<GroupCalibrator> calibrator = make_calibrator(backend_, group, statistics_.distinct_fraction);
    ExpertUsageMeter usage_meter;
    propagate_chunks(step, [&](const GroupInputs& compressed, const GroupInputs* reference) {
      calibrator->add_chunk(compressed, reference);
      if (measures_usage) usage_meter.add_chunk(group, compressed.state);
    });

    const LinearGroupSpec& spec = config_.blocks[step.block_index].get_group(step.group_index);
    const std::span<const PlannedLayer> planned =
        get_group_layers(run_.plan, config_, step.block_index, step.group_index);
    encoded.resize(encoded.size() + planned.size());
    const std::span<EncodedLayer> results = std::span(encoded).last(planned.size());
    const std::size_t layer_count = spec.projections.size();
    const std::int64_t problem_count = std::max(1, spec.expert_count);
    at::Tensor weights = at::empty_like(group.linear.get_weight());
    run_concurrently(
        backend_, problem_count, estimate_solve_bytes(spec, statistics_.is_refined), [&](std::int64_t index) {
          backend_.throw_if_stopped();
          SolverProblem problem = calibrator->make_problem(static_cast<int>(index));
          const std::size_t first_layer = index * layer_count;
          for (std::size_t layer = first_layer; layer < first_layer + layer_count; ++layer) {
            problem.layers.push_back({planned[layer].rows, planned[layer].config});
            if (statistics_.is_refined) problem.layers.back().output_fisher = fisher.get_layer(layer);
          }
          solve_problem(problem, planned.subspan(first_layer, layer_count), results.subspan(first_layer, layer_count),
                        weights.unflatten(0, {problem_count, -1})[index]);
        });

    if (sets_usage) {
      const std::vector<ExpertUsage> usage =
          measures_usage ? to_expert_usage(usage_meter.finalize()) : statistics_.expert_usage[step.block_index];
      for (EncodedLayer& layer : encoded) {
        if (layer.record.expert_index != kNoExpert) layer.record.expert_usage = usage.at(layer.record.expert_index);
      }
    }
    return weights;
  }

  void solve_problem(const SolverProblem& problem, std::span<const PlannedLayer> planned,
                     std::span<EncodedLayer> results, const at::Tensor& weights) const {
    const std::vector<LayerSolution> solutions =
        statistics_.load_solution
            ? score_solutions(backend_, problem, run_.recipe.damping,
                              {std::from_range, planned | std::views::transform(statistics_.load_solution)})
            : solve_layers(backend_, problem, run_.recipe);
    const at::Tensor second_moment = compute_output_second_moment(backend_, problem);
    std::int64_t first_row = 0;
    for (std::size_t layer = 0; layer < planned.size(); first_row += planned[layer++].rows) {
      results[layer] = encode_layer(planned[layer], solutions[layer], problem.hessian.diagonal(),
                                    second_moment.narrow(0, first_row, planned[layer].rows));
      weights.narrow(0, first_row, planned[layer].rows).copy_(solutions[layer].weights);
    }
  }

  const Decoder& decoder_;
  const ModelConfig& config_;
  const Backend& backend_;
  const RunRecord& run_;
  const RunStatistics& statistics_;

  StoredWeights stored_weights_;
  std::vector<at::Tensor> chunks_;
  ActivationCache activations_;
  std::optional<ActivationCache> reference_activations_;

  ProgressMeter meter_;  ///< Declared after the activation caches, so their embedding time is not in the estimate.
};

}  // namespace

RunStatistics collect_statistics(const Decoder& decoder, const at::Tensor& sequences, const MemoryPlan& memory_plan,
                                 const Project& project, const RunRecord& run, const Job& job) {
  RunStatistics statistics{compute_distinct_fraction(sequences)};
  statistics.is_refined = get_method_info(run.recipe.method).needs_fisher &&
                          has_enough_samples(sequences.numel(), statistics.distinct_fraction);
  if (statistics.is_refined || needs_fisher_for_formats(run.recipe))
    statistics.fisher = estimate_fisher(decoder, sequences, project, run, job);
  if (run.recipe.expert_sparsity)
    statistics.expert_usage = measure_expert_usage(decoder, sequences, memory_plan, project, run, job);
  return statistics;
}

CompressionPlan make_final_plan(const Model& model, const Recipe& recipe, const RunStatistics& statistics) {
  CompressionPlan plan = plan_compression(model, recipe, statistics.expert_usage);
  if (statistics.is_refined) {
    allocate_sparsity(plan, recipe, load_saliency_histograms(*statistics.fisher, model.get_config().get_block_count()));
  }
  if (recipe.prunes_to_size()) clear_ineffective_sparsity(plan, recipe, model);
  plan.is_final = true;
  return plan;
}

void compress_blocks(const Decoder& decoder, const at::Tensor& sequences, const RunStatistics& statistics,
                     const MemoryPlan& memory_plan, const Project& project, const RunRecord& run,
                     const AsyncBlockWriter::WriteCallback& write, const Job& job) {
  if (run.layers.empty() && !statistics.load_solution)
    solve_embeddings(decoder, statistics.fisher, sequences.numel(), statistics.distinct_fraction, project, run, job);
  CompressionDriver(decoder, sequences, statistics, memory_plan, project, run, job).compress_all(write);
}

}  // namespace espalier
