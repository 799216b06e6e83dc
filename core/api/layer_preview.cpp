#include "core/api/internal/run_replay.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cstdlib>

#include "core/api/internal/stored_runs.h"
#include "core/backend/allocator.h"
#include "core/backend/backend.h"
#include "core/backend/tensor_transfer.h"
#include "core/common/job.h"
#include "core/pipeline/llm/calibration.h"
#include "core/pipeline/llm/embeddings.h"
#include "core/pipeline/llm/fisher.h"
#include "core/pipeline/llm/layer_codec.h"
#include "core/solvers/methods.h"

namespace espalier {
namespace {

constexpr std::int64_t kMinDeviceCheckpoints = 4;
constexpr std::int64_t kDefaultBudgetBytes = std::int64_t{1} << 30;

}  // namespace

ActivationCheckpoints::ActivationCheckpoints(at::Device device, std::int64_t checkpoint_bytes)
    : device_(kMinDeviceCheckpoints * checkpoint_bytes < get_free_memory(device) / 4 ? device : at::Device(at::kCPU)) {
  const std::int64_t available_bytes = get_free_memory(device_) / 4;
  capacity_ = std::max<std::int64_t>(
      1, std::min(available_bytes, std::max(kDefaultBudgetBytes, kMinDeviceCheckpoints * checkpoint_bytes)) /
             checkpoint_bytes);
}

int ActivationCheckpoints::find_nearest(int block) const {
  const auto after = checkpoints_.upper_bound(block);
  return after == checkpoints_.begin() ? -1 : std::prev(after)->first;
}

void ActivationCheckpoints::insert(int block, HiddenStates hidden_states) {
  if (checkpoints_.size() >= capacity_) {
    // Evict the lowest priority: blocks of recomputation saved / (1 + distance to `block`).
    const auto get_priority = [&](const auto& entry) {
      return static_cast<double>(entry.first - find_nearest(entry.first - 1)) / (1 + std::abs(entry.first - block));
    };
    checkpoints_.erase(std::ranges::min_element(checkpoints_, {}, get_priority));
  }
  checkpoints_[block] = std::move(hidden_states);
}

}  // namespace espalier

namespace espalier::engine {
namespace {

using State = LayerProblem::State;

constexpr int kSparsitySteps = 10;

/// Throws InputError if `method` does not support `setting`, whatever the layer's shape.
void validate_for_method(const LayerSetting& setting, Method method) {
  if (setting == LayerSetting{}) return;
  Recipe recipe = apply_default_compression({.method = method});
  recipe.layer_rules.push_back({.pattern = "*", .sparsity = setting.sparsity, .bits = setting.bits});
  validate_settings(recipe);
}

/// The layer of `state`, as `method` would compress it with `setting`.
PlannedLayer make_planned_layer(const LayerSetting& setting, Method method, const State& state) {
  validate_for_method(setting, method);
  Recipe recipe = state.run->record.recipe;
  recipe.method = method;
  const std::vector<PlannedLayer>& layers = state.run->record.plan.layers;
  PlannedLayer layer = state.planned;
  layer.config = make_layer_config(recipe, setting.sparsity, setting.bits, get_base_scheme(recipe, layers));
  // The run's own bits preview the run's own format.
  if (setting.bits && setting.bits == state.planned.config.get_bits())
    layer.config.quant_scheme = state.planned.config.quant_scheme;
  apply_fallback_format(layer.config, get_gguf_column_span(state.run->model.get_config(), layer));
  validate_layer_config(layer, layers);
  return layer;
}

SolvedLayer to_solved_layer(const PlannedLayer& layer, const LayerSolution& solution, const State& state) {
  const EncodedLayer encoded =
      encode_layer(layer, solution, state.problem.hessian.diagonal(), state.output_second_moment);
  SolvedLayer solved{encoded.record, layer.config};
  for (const auto& [name, tensor] : encoded.tensors) solved.tensors[name] = to_view(tensor);
  return solved;
}

OutputFisher get_layer_fisher(const State& state, const Backend& backend, const Job& job) {
  const ReplayContext& run = *state.run;
  const StatisticsCache cache =
      estimate_fisher(Decoder(run.model, backend, run.sequences.size(1)), run.sequences, run.project, run.record, job);
  const std::size_t projection_count =
      run.model.get_config().blocks[state.planned.block].get_group(state.location.group_index).projections.size();
  const BlockFisher fisher = load_fisher(cache, state.planned.block, backend.device);
  return fisher.at(state.location.group_index)
      .get_layer(std::max(0, state.planned.expert_index) * projection_count + state.location.index_in_group);
}

std::vector<CurvePoint> compute_curve(const LayerProblem& problem, const std::vector<LayerSetting>& settings,
                                      const Job& job, const LayerProblem::CurveObserver& observer) {
  std::vector<CurvePoint> points;
  for (const LayerSetting& setting : settings) {
    points.push_back({setting, problem.compute_preview(setting, job).record});
    if (observer) observer(points);
  }
  return points;
}

/// The solver inputs shared by the layers of one linear group, or of one of its experts.
struct GroupProblem {
  int block = 0;
  std::size_t group_index = 0;
  int expert_index = kNoExpert;
  SolverProblem problem;
  Objective objective;
  at::Tensor inverse_diagonal;
  at::Tensor output_second_moment;
};

}  // namespace

const LayerRecord& LayerProblem::get_layer() const {
  return state_->record;
}

LayerSetting LayerProblem::get_setting() const {
  return {state_->planned.config.sparsity, state_->planned.config.get_bits()};
}

QuantScheme LayerProblem::get_quant_scheme() const {
  return get_base_scheme(state_->run->record.recipe, state_->run->record.plan.layers);
}

SolvedLayer LayerProblem::compute_preview(const LayerSetting& setting, const Job& job) const {
  const PlannedLayer layer = make_planned_layer(setting, Method::sparsegpt, *state_);
  const Backend backend = state_->run->make_backend(job);
  // Only a device guard: an allocator guard would release cached memory that the next preview needs.
  const c10::DeviceGuard device_guard(backend.device);
  LayerSolution solution = solve_with_obs(backend, state_->objective, state_->problem.weights, layer.config,
                                          state_->run->record.recipe.mask_block_size);
  solution.inverse_diagonal = state_->inverse_diagonal;
  return to_solved_layer(layer, solution, *state_);
}

SolvedLayer LayerProblem::solve_layer(const LayerSetting& setting, const Job& job) const {
  const Recipe& recipe = state_->run->record.recipe;
  const PlannedLayer layer = make_planned_layer(setting, recipe.method, *state_);
  const Backend backend = state_->run->make_backend(job);
  const AllocatorGuard allocator_guard(backend);
  SolverProblem problem = state_->problem;
  problem.layers = {{layer.rows, layer.config}};
  if (get_method_info(recipe.method).needs_fisher)
    problem.layers[0].output_fisher = get_layer_fisher(*state_, backend, job);
  return to_solved_layer(layer, espalier::solve_layers(backend, problem, recipe).front(), *state_);
}

std::vector<CurvePoint> LayerProblem::compute_sparsity_curve(std::optional<int> bits, const Job& job,
                                                             const CurveObserver& observer) const {
  std::vector<LayerSetting> settings;
  for (int step = 1; step < kSparsitySteps; ++step) {
    settings.push_back({Sparsity{.fraction = static_cast<double>(step) / kSparsitySteps}, bits});
  }
  return compute_curve(*this, settings, job, observer);
}

std::vector<CurvePoint> LayerProblem::compute_bits_curve(std::optional<Sparsity> sparsity, const Job& job,
                                                         const CurveObserver& observer) const {
  std::vector<LayerSetting> settings;
  for (int bits = QuantScheme::kMinBits; bits <= QuantScheme::kMaxBits; ++bits) settings.push_back({sparsity, bits});
  return compute_curve(*this, settings, job, observer);
}

Recipe apply_layer_setting(Recipe recipe, const std::string& layer_name, const LayerSetting& setting) {
  std::erase_if(recipe.layer_rules, [&](const LayerRule& rule) { return rule.pattern == layer_name; });
  LayerRule rule{
      .pattern = layer_name, .skip = setting == LayerSetting{}, .sparsity = setting.sparsity, .bits = setting.bits};
  if (!rule.skip) {
    // Explicitly disable the sparsity or bits that `setting` omits, if the recipe or another rule would set them.
    const Recipe resolved = apply_default_compression(recipe);
    const auto any_rule_sets = [&](auto field) {
      return std::ranges::any_of(
          recipe.layer_rules, [&](const LayerRule& other) { return other.*field && other.matches_module(layer_name); });
    };
    if (!rule.sparsity && (resolved.sparsity || resolved.prunes_to_size() || any_rule_sets(&LayerRule::sparsity))) {
      rule.sparsity = Sparsity{};
    }
    if (!rule.bits && (resolved.quantization || any_rule_sets(&LayerRule::bits) || any_rule_sets(&LayerRule::format)))
      rule.bits = LayerRule::kUnquantizedBits;
  }
  recipe.layer_rules.push_back(rule);
  return recipe;
}

/// Uses the same chunks and operations as the original run, so it reproduces the same problems exactly. Checkpoints
/// are copied and never modified in place, so cancellation is safe at any point.
class RunReplay::State {
 public:
  explicit State(std::shared_ptr<const ReplayContext> run)
      : run_(std::move(run)),
        config_(run_->model.get_config()),

        compressed_(make_compressed_model(run_->model, run_->project, run_->record, run_->backend)),
        chunks_(run_->sequences.split(get_sequences_per_chunk(run_->backend, run_->sequences.size(1)))),
        model_count_(get_method_info(run_->record.recipe.method).needs_fisher ? 2 : 1),
        checkpoints_(run_->backend.device, static_cast<std::int64_t>(model_count_ * sizeof(float)) *
                                               run_->sequences.numel() * config_.get_state_width()) {}

  LayerProblem get_problem(const std::string& name, const Job& job) {
    const auto record = std::ranges::find(run_->record.layers, name, &LayerRecord::name);
    const std::vector<PlannedLayer>& layers = run_->record.plan.layers;
    const auto planned = std::ranges::find(layers, name, &PlannedLayer::module);
    if (record == run_->record.layers.end() || planned == layers.end()) {
      throw InputError("run {} has no finished layer {}", run_->record.id, name);
    }
    if (planned->config.is_removed)
      throw InputError("run {} removed the expert of {}, so it has no preview", run_->record.id, name);
    const BlockSpec::ProjectionLocation location =
        config_.blocks.at(planned->block).find_projection(planned->label).value();
    if (!cached_problem_ || cached_problem_->block != planned->block ||
        cached_problem_->group_index != location.group_index ||
        cached_problem_->expert_index != planned->expert_index) {
      cached_problem_.reset();
      cached_problem_ = replay_to_group(planned->block, location.group_index, planned->expert_index, job);
    }

    LayerProblem::State layer{run_, *record, *planned, location};
    const auto slice_rows = [&](const at::Tensor& stacked) {
      return stacked.defined() ? stacked.narrow(0, location.first_row, planned->rows) : stacked;
    };
    layer.problem = cached_problem_->problem;
    layer.problem.max_magnitude = layer.problem.weights.abs().max().to(at::kFloat);
    layer.problem.weights = slice_rows(cached_problem_->problem.weights);
    layer.problem.error_input_covariance = slice_rows(cached_problem_->problem.error_input_covariance);
    layer.objective = {slice_rows(cached_problem_->objective.target_weights), cached_problem_->objective.factor};
    layer.inverse_diagonal = cached_problem_->inverse_diagonal;
    layer.output_second_moment = slice_rows(cached_problem_->output_second_moment);
    return LayerProblem(std::make_shared<const LayerProblem::State>(std::move(layer)));
  }

 private:
  /// For each chunk, a checkpoint holds the compressed hidden states and then, for `refined`, the reference ones.
  enum ModelVariant : std::size_t { kCompressed, kReference };

  GroupProblem replay_to_group(int block, std::size_t group_index, int expert_index, const Job& job) {
    const Backend backend = run_->make_backend(job);
    const AllocatorGuard allocator_guard(backend);
    const Decoder decoder(run_->model, backend, run_->sequences.size(1));
    if (checkpoints_.find_nearest(block) < 0) embed_chunks(decoder);
    const int start = checkpoints_.find_nearest(block);
    ProgressMeter meter(job, static_cast<double>((block - start + 1) * std::ssize(chunks_)));
    for (int index = start; index < block; ++index) {
      meter.begin_step(fmt::format("replaying the run, block {} of {}", index + 1, block + 1));
      forward_block(decoder, index, meter);
    }
    meter.begin_step("collecting the layer's inputs");
    GroupProblem result{block, group_index, expert_index,
                        calibrate_group(decoder, block, group_index, expert_index, meter)};
    result.objective = make_objective(backend, result.problem, run_->record.recipe);
    result.inverse_diagonal = compute_inverse_diagonal(backend, result.objective.factor);
    result.output_second_moment = compute_output_second_moment(backend, result.problem);
    return result;
  }

  void embed_chunks(const Decoder& decoder) {
    const Embedding reference = decoder.load_embedding();
    const std::optional<CompressedLayer> table = load_calibration_embedding(run_->model, run_->project, run_->record);
    const std::array variants{table ? decoder.load_embedding(table) : reference, reference};
    ActivationCheckpoints::HiddenStates hidden_states;
    for (const at::Tensor& chunk : chunks_) {
      decoder.get_backend().throw_if_stopped();
      for (const Embedding& embedding : variants | std::views::take(model_count_))
        hidden_states.push_back(embedding(chunk).to(checkpoints_.get_device()));
    }
    checkpoints_.insert(0, std::move(hidden_states));
  }

  std::array<DecoderBlock, 2> load_block_variants(const Decoder& decoder, int index) const {
    const DecoderBlock reference = decoder.load_block(index);
    return {compressed_.make_compressed(reference, config_, index), reference};
  }

  BlockState copy_block_input(int index, std::size_t chunk, std::size_t variant) const {
    return checkpoints_.at(index)[chunk * model_count_ + variant].to(run_->backend.device).clone();
  }

  void forward_block(const Decoder& decoder, int index, ProgressMeter& meter) {
    const std::array<DecoderBlock, 2> variants = load_block_variants(decoder, index);
    ActivationCheckpoints::HiddenStates block_outputs;
    for (std::size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
      for (std::size_t variant = 0; variant < model_count_; ++variant) {
        BlockState state = copy_block_input(index, chunk, variant);
        variants[variant].forward(state);
        block_outputs.push_back(state.to(checkpoints_.get_device()));
      }
      meter.advance_progress(1);
    }
    checkpoints_.insert(index + 1, std::move(block_outputs));
  }

  SolverProblem calibrate_group(const Decoder& decoder, int index, std::size_t group_index, int expert_index,
                                ProgressMeter& meter) const {
    const std::array<DecoderBlock, 2> variants = load_block_variants(decoder, index);
    const std::unique_ptr<GroupCalibrator> calibrator =
        make_calibrator(decoder.get_backend(), variants[kReference].linear_groups[group_index],
                        compute_distinct_fraction(run_->sequences));
    for (std::size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
      std::array<GroupInputs, 2> inputs;
      for (std::size_t variant = 0; variant < model_count_; ++variant) {
        inputs[variant].state = copy_block_input(index, chunk, variant);
        variants[variant].compute_group_input(group_index, inputs[variant].state);
      }
      inputs[kCompressed].stored_activations = inputs[kCompressed].get_activations();
      calibrator->add_chunk(inputs[kCompressed], model_count_ > kReference ? &inputs[kReference] : nullptr);
      meter.advance_progress(1);
    }
    return calibrator->make_problem(std::max(0, expert_index));
  }

  std::shared_ptr<const ReplayContext> run_;
  const ModelConfig& config_;

  CompressedModel compressed_;
  std::vector<at::Tensor> chunks_;
  std::size_t model_count_;
  ActivationCheckpoints checkpoints_;
  std::optional<GroupProblem> cached_problem_;
};

RunReplay::RunReplay(const ModelSource& source, const Project& project, const RunRecord& record,
                     const std::string& device, const Job& job) {
  if (record.state == RunState::done) require_weights(record);
  const auto run =
      std::make_shared<const ReplayContext>(Model(source.path), project, record, select_backend(device),
                                            to_tensor(load_required_calibration_tokens(project, record.id)));
  plan_memory(run->model.get_config(), run->backend, record.recipe);
  require_same_model(run->model.verify_weights(job), record);
  state_ = std::make_unique<State>(run);
}

RunReplay::RunReplay(RunReplay&&) noexcept = default;
RunReplay& RunReplay::operator=(RunReplay&&) noexcept = default;
RunReplay::~RunReplay() = default;

LayerProblem RunReplay::make_layer_problem(const std::string& layer_name, const Job& job) {
  return state_->get_problem(layer_name, job);
}

}  // namespace espalier::engine
