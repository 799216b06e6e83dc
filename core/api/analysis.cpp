#include "core/api/analysis.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/api/internal/stored_runs.h"
#include "core/backend/allocator.h"
#include "core/backend/tensor_transfer.h"
#include "core/common/job.h"
#include "core/evaluation/ablation.h"
#include "core/evaluation/sparse_speed.h"
#include "core/io/checkpoint.h"
#include "core/models/llm/generation.h"
#include "core/pipeline/llm/layer_plan.h"
#include "core/pipeline/llm/memory_plan.h"
#include "core/project/stored_layer.h"
#include "core/tokenizer/tokenizer_files.h"

namespace espalier::engine {
namespace {

constexpr double kMaxTemperature = 10;

std::vector<TokenId> tokenize_prompt(const Model& model, const Tokenizer& tokenizer,
                                     const GenerationConfig& generation_config) {
  const ModelConfig& config = model.get_config();
  if (generation_config.max_new_tokens < 1) throw InputError("a continuation needs at least one token");
  const bool is_valid_temperature =
      generation_config.temperature >= 0 && generation_config.temperature <= kMaxTemperature;
  if (!is_valid_temperature) {
    throw InputError("the temperature must be from 0 to {}, not {}", kMaxTemperature, generation_config.temperature);
  }
  TokenSequences prompt{.tokens = tokenizer.encode(generation_config.prompt)};
  if (prompt.tokens.empty()) prompt.tokens.push_back(find_start_token(model, tokenizer));
  validate_token_ids(model, prompt);
  if (std::ssize(prompt.tokens) >= config.context_length) {
    throw InputError("the prompt has {} tokens, and the model's context length is {}; shorten it", prompt.tokens.size(),
                     config.context_length);
  }
  return prompt.tokens;
}

/// Generates with one model per call, so that only one is in memory at a time.
class TextGenerator {
 public:
  TextGenerator(const Model& model, const Backend& backend, const GenerationConfig& generation_config)
      : tokenizer_(model.get_checkpoint().get_directory()),
        prompt_(tokenize_prompt(model, tokenizer_, generation_config)),
        max_length_(std::min<std::int64_t>(std::ssize(prompt_) + generation_config.max_new_tokens,
                                           model.get_config().context_length)),
        decoder_(model, backend, max_length_),
        temperature_(generation_config.temperature),
        uniform_samples_(at::rand({max_length_, 1, 1}, at::make_generator<at::CPUGeneratorImpl>(generation_config.seed))
                             .to(backend.device)),
        stop_tokens_(text::read_stop_tokens(model.get_checkpoint().get_directory())) {
    require_memory(
        compute_resident_bytes(model, backend) + compute_kv_cache_bytes(model.get_config(), backend, max_length_),
        backend.device, "generation loads the whole model at once");
  }

  std::int64_t get_max_length() const { return max_length_; }

  void generate_text(const std::optional<CompressedModel>& compressed, ProgressMeter& meter,
                     const std::function<void(std::string)>& on_text) const {
    const auto load_block = [&](int index, const DecodeState* state) {
      const DecoderBlock reference = decoder_.load_block(index, state);
      return compressed ? compressed->make_compressed(reference, decoder_.get_config(), index) : reference;
    };
    IncrementalDecoder incremental_decoder(
        decoder_, decoder_.load_embedding(compressed ? compressed->embedding : std::nullopt), load_block,
        decoder_.load_lm_head(compressed ? compressed->lm_head : std::nullopt));
    incremental_decoder.reset_state(max_length_);
    std::vector<TokenId> token_ids = prompt_;
    for (std::int64_t position = 1; position < max_length_; ++position) {
      incremental_decoder.decode_step(at::full({1, 1}, token_ids[position - 1], at::kInt));
      meter.advance_progress(1);
      if (position < std::ssize(token_ids)) continue;
      const TokenId next_token = select_token(incremental_decoder.compute_logits(), position);
      if (std::ranges::contains(stop_tokens_, next_token)) {
        return meter.advance_progress(static_cast<double>(max_length_ - 1 - position));
      }
      token_ids.push_back(next_token);
      on_text(fmt::to_string(fmt::join(tokenizer_.decode(std::span(token_ids).subspan(prompt_.size())), "")));
    }
  }

 private:
  TokenId select_token(const at::Tensor& logits, std::int64_t position) const {
    if (temperature_ == 0) return logits.argmax().item<TokenId>();
    return sample_tokens((logits - logits.max()).to(at::kDouble) / temperature_, uniform_samples_[position])
        .item<TokenId>();
  }

  Tokenizer tokenizer_;
  std::vector<TokenId> prompt_;
  std::int64_t max_length_;
  Decoder decoder_;
  double temperature_;
  at::Tensor uniform_samples_;
  std::vector<TokenId> stop_tokens_;
};

}  // namespace

struct OriginalWeights::State {
  Model model;
};

OriginalWeights::OriginalWeights(const ModelSource& source, const RunRecord& run, const Job& job)
    : state_(std::make_shared<const State>(Model(source.path))) {
  if (run.model.revision.empty()) require_same_model(state_->model.verify_weights(job), run);
}

MappedTensors OriginalWeights::get_layer_weights(const LayerRecord& layer) const {
  const Model& model = state_->model;
  const ModelConfig& config = model.get_config();
  const auto has_layer = [&](const LinearGroupSpec& group) {
    return group.in_features == layer.column_count &&
           std::ranges::any_of(group.list_layers(), [&](const GroupLayer& candidate) {
             return candidate.projection->out_features == layer.row_count &&
                    model.get_module_name(layer.block_index, candidate.get_module_name()) == layer.name;
           });
  };
  if (layer.block_index < 0 || layer.block_index >= config.get_block_count() ||
      std::ranges::none_of(config.blocks[layer.block_index].get_groups(), has_layer)) {
    throw InputError("the model has no layer {} of {} x {}", layer.name, layer.row_count, layer.column_count);
  }
  model.get_checkpoint().require_unchanged();
  const TensorView mapped = model.get_tensor(layer.name + ".weight");
  if (config.family.has_transposed_weights) return {{{stored::kOriginal, to_view(to_tensor(mapped).t())}}};
  return {{{stored::kOriginal, mapped}}, [mapped] { release_pages(mapped); }};
}

std::vector<Ablation> run_ablation(const ModelSource& source, const Project& project, const RunRecord& run,
                                   const std::function<Corpus()>& load_text, std::optional<int> sequence_count,
                                   const std::string& device, const Job& job) {
  require_weights(run);
  if (sequence_count && *sequence_count < 1)
    throw InputError("ablation needs at least one sequence, not {}", *sequence_count);
  const Backend backend = select_backend(device, job.stop_token);
  const AllocatorGuard allocator_guard(backend);
  const Model model(source.path);

  std::optional<EvaluationText> evaluation_text = load_evaluation_text(model, project, run.id);
  if (!evaluation_text) {
    const Corpus corpus = load_text();
    evaluation_text = tokenize_evaluation(model, corpus, {run.recipe.evaluation.sequence_length.value()},
                                          load_calibration_content(project, run.id, corpus), job);
  }
  const at::Tensor sequences = to_tensor(evaluation_text->sequences);
  const std::int64_t default_count = std::max<std::int64_t>(1, (backend.is_gpu() ? 8192 : 1024) / sequences.size(1));
  require_same_model(model.verify_weights(job), run);

  std::vector<Ablation> ablations =
      measure_ablations(model, backend, sequences.slice(0, 0, sequence_count.value_or(default_count)),
                        make_compressed_model(model, project, run, backend), job);
  model.get_checkpoint().require_unchanged();
  project.update_metadata(run.id, [&](RunRecord& stored_run) { stored_run.ablations = ablations; });
  return ablations;
}

Continuations generate_continuations(const ModelSource& source, const Project& project,
                                     const std::vector<RunRecord>& runs, const GenerationConfig& generation_config,
                                     const std::string& device, const Job& job, const ContinuationObserver& observer) {
  for (const RunRecord& run : runs) {
    require_weights(run);
    if (run.model.get_weights_hash() != runs.front().model.get_weights_hash())
      throw InputError("these runs are of different models; choose runs of one");
  }
  const Backend backend = select_backend(device, job.stop_token);
  const AllocatorGuard allocator_guard(backend);
  const Model model(source.path);
  const TextGenerator generator(model, backend, generation_config);
  if (!runs.empty()) require_same_model(model.verify_weights(job), runs.front());

  Continuations texts(runs.size() + 1);
  ProgressMeter meter(job, static_cast<double>(std::ssize(texts) * (generator.get_max_length() - 1)));
  for (std::size_t index = 0; index < texts.size(); ++index) {
    meter.begin_step(index == 0 ? "reference model: generating" : get_run_title(runs[index - 1]) + ": generating");
    std::optional<CompressedModel> compressed;
    if (index > 0) compressed = make_compressed_model(model, project, runs[index - 1], backend);
    generator.generate_text(compressed, meter, [&](std::string text) {
      texts[index] = std::move(text);
      if (observer) observer(texts);
    });
  }
  return texts;
}

SpeedMeasurement measure_speed(const ModelSource& source, const Project& project, const RunRecord& run,
                               const std::string& device, const Job& job) {
  require_weights(run);
  const Backend backend = select_backend(device, job.stop_token);
  const AllocatorGuard allocator_guard(backend);
  const Model model(source.path);

  require_sparse_core_support(run.plan, backend);
  require_same_model(model.verify_weights(job), run);
  SpeedMeasurement speed = measure_sparse_speed(model, backend, run.plan,
                                                make_compressed_model(model, project, run, backend).load_weights, job);
  project.add_speed_measurement(run.id, speed);
  return speed;
}

}  // namespace espalier::engine
