#include "core/api/internal/run_tokens.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "core/backend/tensor_transfer.h"
#include "core/common/job.h"
#include "core/common/token_hashes.h"
#include "core/config/recipe.h"
#include "core/project/run_analysis.h"
#include "core/project/run_artifact.h"

namespace espalier {
namespace {

constexpr const char* kEvaluationText = "evaluation-text";

void validate_and_decode(EvaluationText& text, const Model& model, const Tokenizer& tokenizer) {
  const TokenSequences& sequences = text.sequences;
  validate_token_ids(model, sequences);
  const std::size_t sequence_count =
      std::clamp(EvaluationDetail::kMaxTokens / sequences.sequence_length, 1, sequences.get_count());
  text.token_texts = tokenizer.decode(std::span(sequences.tokens).first(sequence_count * sequences.sequence_length));
}

}  // namespace

void validate_token_ids(const Model& model, const TokenSequences& sequences) {
  const std::int64_t vocab_size = model.get_config().vocab_size;
  const auto invalid_token =
      std::ranges::find_if(sequences.tokens, [&](TokenId id) { return id < 0 || id >= vocab_size; });
  if (invalid_token == sequences.tokens.end()) return;
  throw InputError("the text has the token id {}, but the model's vocab_size is {}; check that the tokenizer matches",
                   *invalid_token, vocab_size);
}

RunTokens tokenize_run(const Model& model, const Recipe& recipe, const engine::RunTexts& texts, const Job& job) {
  ProgressMeter(job, 1).begin_step("tokenizing");
  const Tokenizer tokenizer(model.get_checkpoint().get_directory());
  const CalibrationSpec& calibration = recipe.calibration;
  const SequenceRequest request{*recipe.evaluation.sequence_length, recipe.evaluation.sample_count};
  const bool has_evaluation = request.count != 0;

  RunTokens tokens;
  if (texts.calibration) {
    const bool uses_held_out_split =
        has_evaluation && (!texts.evaluation || texts.evaluation->has_same_text(*texts.calibration));
    CalibrationText text =
        make_calibration_text(tokenizer, *texts.calibration, *calibration.sample_count, *calibration.sequence_length,
                              calibration.seed, uses_held_out_split ? std::optional(request) : std::nullopt, job);
    tokens = {std::move(text.sequences), std::move(text.held_out)};
  }
  if (has_evaluation && !tokens.evaluation) {
    const std::optional<Corpus>& corpus = texts.evaluation ? texts.evaluation : texts.fallback_evaluation;
    if (!corpus) throw InputError("the held-out split overlaps the calibration text; evaluate on other text");
    tokens.evaluation = make_evaluation_text(tokenizer, *corpus, request, {tokens.calibration}, job);
  }
  validate_token_ids(model, tokens.calibration);
  if (tokens.evaluation) validate_and_decode(*tokens.evaluation, model, tokenizer);
  return tokens;
}

EvaluationText tokenize_evaluation(const Model& model, const Corpus& corpus, SequenceRequest request,
                                   const CalibrationContent& calibration, const Job& job) {
  if (request.count == 0) throw InputError("an evaluation needs at least one sequence");
  ProgressMeter(job, 1).begin_step("tokenizing");
  const Tokenizer tokenizer(model.get_checkpoint().get_directory());
  EvaluationText text = make_evaluation_text(tokenizer, corpus, request, calibration, job);
  validate_and_decode(text, model, tokenizer);
  return text;
}

void set_generated_calibration(RunTokens& tokens, TokenSequences generated, const Model& model, const Job& job) {
  if (tokens.evaluation) {
    const Tokenizer tokenizer(model.get_checkpoint().get_directory());
    drop_seen_sequences(*tokens.evaluation, tokenizer, generated, job);
    validate_and_decode(*tokens.evaluation, model, tokenizer);
  }
  tokens.calibration = std::move(generated);
}

std::optional<TokenSequences> find_generated_sequences(const Project& project, const RunRecord& run) {
  const std::optional<RunRecord> found = project.find_run([&](const RunRecord& earlier_run) {
    return earlier_run.state != RunState::failed && earlier_run.model.hash == run.model.hash &&
           earlier_run.recipe.calibration == run.recipe.calibration;
  });
  return found.transform(
      [&](const RunRecord& earlier_run) { return load_calibration_tokens(project, earlier_run.id); });
}

CalibrationContent load_calibration_content(const Project& project, const std::string& run_id,
                                            const Corpus& evaluation_corpus) {
  CalibrationContent content{load_calibration_tokens(project, run_id)};
  if (content.sequences.get_count() > 0) return content;
  const RunArtifact stored = project.read_artifact(run_id, kCalibrationHashesArtifact);
  if (const auto hashes = stored.tensors.find("hashes"); hashes != stored.tensors.end()) {
    content.block_hashes.assign_range(hashes->second.as_span<std::int32_t>());
  }
  if (content.block_hashes.empty() && !evaluation_corpus.is_sample_text && !is_public_dataset(evaluation_corpus.name)) {
    throw InputError(
        "run {} was archived without hashes of its calibration text, so an overlap with {} cannot be ruled "
        "out. Archive the project again, or evaluate on wikitext2, c4 or the sample text",
        run_id, evaluation_corpus.name);
  }
  return content;
}

TokenSequences load_calibration_tokens(const Project& project, const std::string& run_id) {
  return to_sequences(to_tensor(project.read_calibration_tokens(run_id)));
}

TokenSequences load_required_calibration_tokens(const Project& project, const std::string& run_id) {
  TokenSequences sequences = load_calibration_tokens(project, run_id);
  if (sequences.get_count() > 0) return sequences;
  throw InputError("run {} was archived without its calibration text; rerun its recipe on your own text", run_id);
}

std::map<std::string, RunArtifact> make_resume_data(const RunTokens& tokens) {
  if (!tokens.evaluation) return {};
  const EvaluationText& text = *tokens.evaluation;
  RunArtifact resume_data{.tensors = {{"tokens", to_view(to_tensor(text.sequences))}}};
  resume_data.tables["about"].push_back(
      {{"name", text.name}, {"is_sample_text", text.is_sample_text}, {"total_tokens", text.total_tokens}});
  return {{kEvaluationText, resume_data}};
}

std::optional<EvaluationText> load_evaluation_text(const Model& model, const Project& project,
                                                   const std::string& run_id) {
  const RunArtifact stored = project.read_artifact(run_id, kEvaluationText);
  if (stored.tensors.empty()) return std::nullopt;
  const nlohmann::json& metadata = stored.tables.at("about").at(0);
  EvaluationText text{metadata.at("name"), metadata.at("is_sample_text"), metadata.at("total_tokens"),
                      to_sequences(to_tensor(stored.tensors.at("tokens")))};
  validate_and_decode(text, model, Tokenizer(model.get_checkpoint().get_directory()));
  return text;
}

RunTokens load_run_tokens(const Model& model, const Project& project, const std::string& run_id) {
  RunTokens tokens{load_required_calibration_tokens(project, run_id), load_evaluation_text(model, project, run_id)};
  validate_token_ids(model, tokens.calibration);
  return tokens;
}

at::Tensor to_tensor(const TokenSequences& sequences) {
  return at::tensor(sequences.tokens, at::kInt).view({sequences.get_count(), sequences.sequence_length});
}

TokenSequences to_sequences(const at::Tensor& tokens) {
  const auto* first = tokens.const_data_ptr<TokenId>();
  return {static_cast<int>(tokens.size(1)), {first, first + tokens.numel()}};
}

}  // namespace espalier
