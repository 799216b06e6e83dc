#include <algorithm>
#include <future>
#include <nlohmann/json.hpp>
#include <ranges>

#include "core/api/analysis.h"
#include "core/api/internal/run_replay.h"
#include "core/api/layer_preview.h"
#include "core/backend/tensor_transfer.h"
#include "core/common/json.h"
#include "core/models/llm/decoder.h"
#include "core/project/run_analysis.h"
#include "core/project/stored_layer.h"
#include "core/solvers/hessian.h"
#include "core/tokenizer/tokenizer.h"
#include "tests/support/llm_fixture.h"

namespace espalier::test {
namespace {

namespace fs = std::filesystem;

class RunAnalysis : public TinyLlmTest {
 protected:
  Project open_project() const { return Project::open(project_path); }

  engine::Continuations generate_text(const ModelSource& model, const std::vector<RunRecord>& runs,
                                      const engine::GenerationConfig& generation_config,
                                      const engine::ContinuationObserver& observer = {}) const {
    return engine::generate_continuations(model, Project::open_or_create(project_path), runs, generation_config,
                                          GetParam(), {}, observer);
  }
};
RUN_ON_EACH_DEVICE(RunAnalysis);

TEST_P(RunAnalysis, AblationExcludesCalibrationData) {
  Recipe recipe = make_small_recipe({Method::rtn, {}, QuantScheme{4}});
  texts.calibration = Corpus{"calibration", {make_random_text(40UL * 64 + 8, 1)}};
  recipe.evaluation.sample_count = 0;
  const RunRecord run = compress(recipe);
  const auto run_ablation_on = [&](const Corpus& text) {
    return engine::run_ablation(source, open_project(), run, [&] { return text; }, 1, GetParam(), {});
  };
  EXPECT_THAT([&] { run_ablation_on(*texts.calibration); }, throws_input_error("calibration"));
  EXPECT_GT(run_ablation_on(*texts.evaluation).at(0).kl, 0);
}

// RTN quantizes each layer independently, so skipping layers with a rule is equivalent to restoring them.
TEST_P(RunAnalysis, AblationMatchesSkippingLayers) {
  Recipe recipe = make_small_recipe({Method::rtn, {}, QuantScheme{4}});
  recipe.layer_rules = {parse_layer_rule("layers.2.*=2bits")};
  const RunRecord run = compress(recipe);
  const double kl = run.evaluations.at(0).at(metrics::kKl).value;
  const std::vector<Ablation> ranking = engine::run_ablation(source, open_project(), run, {}, 100, GetParam(), {});
  ASSERT_EQ(ranking.size(), 4 + 7);
  EXPECT_EQ(open_project().read_run(run.id).ablations, ranking);
  EXPECT_TRUE(std::ranges::is_sorted(ranking, std::greater(), &Ablation::kl_recovered));
  EXPECT_EQ(ranking[0].block_index, 2);

  const double tolerance = kl * (backend.is_gpu() ? 3e-2 : 1e-4);
  for (const Ablation& ablation : ranking) {
    Recipe restored = recipe;
    restored.layer_rules.push_back(
        {.pattern = ablation.block_index < 0 ? ablation.projection : fmt::format("layers.{}.*", ablation.block_index),
         .skip = true});
    EXPECT_NEAR(ablation.kl, kl, tolerance);
    EXPECT_NEAR(ablation.kl_recovered, kl - compress(restored).evaluations.at(0).at(metrics::kKl).value, tolerance)
        << restored.layer_rules.back().pattern;
  }
}

TEST_P(RunAnalysis, ComparisonMatchesMetricsWithoutModel) {
  const RunRecord first = compress(make_small_recipe({Method::sparsegpt}));
  const RunRecord second = compress(make_small_recipe({Method::magnitude, parse_sparsity("0.7")}));
  fs::remove_all(source.path);
  const RunComparison comparison = compare_runs(open_project(), first, second);
  EXPECT_THAT(comparison.settings, testing::ElementsAre(SettingDifference{"method", "SparseGPT", "Magnitude"},
                                                        SettingDifference{"sparsity", "50%", "70%"}));
  ASSERT_EQ(comparison.layers.size(), 28);
  for (const LayerComparison& layer : comparison.layers)
    EXPECT_LT(layer.first_output_error.value(), layer.second_output_error.value());

  const CommonEvaluation& common = comparison.evaluation.value();
  std::string text;
  double kl = 0;
  double loss = 0;
  for (const TokenMetrics& token : common.second_detail.tokens) {
    text += token.text;
    kl += token.kl / (15 * 63);
    loss += token.loss / (15 * 63);
  }
  EXPECT_EQ(text, texts.evaluation->documents[0].substr(0, std::size_t{15} * 64));
  EXPECT_EQ(common.second_detail.tokens.at(64).loss, 0);
  EXPECT_NEAR(kl / second.evaluations[0].at(metrics::kKl).value, 1, 1e-5);
  EXPECT_NEAR(loss, std::log(second.evaluations[0].at(metrics::kPerplexity).value), 1e-5);

  RunRecord other = second;
  other.evaluations[0].data_hash = "another text";
  EXPECT_EQ(compare_runs(open_project(), first, other).layers.at(0).first_output_error, std::nullopt);
  other.model.hash = "another model";
  EXPECT_TRUE(compare_runs(open_project(), first, other).layers.empty());
}

TEST_P(RunAnalysis, RunAndExportGenerateSameText) {
  const RunRecord run = compress(make_small_recipe({Method::magnitude, parse_sparsity("0.8")}));
  engine::export_run(source, open_project(), run, ExportFormat::dense, scratch / "export", {});
  for (const double temperature : {0.0, 1.0}) {
    const engine::GenerationConfig generation_config{"the tree", 20, temperature, 3};
    std::vector<engine::Continuations> reports;
    const engine::Continuations both =
        generate_text(source, {run}, generation_config, [&](const auto& partial) { reports.push_back(partial); });
    ASSERT_EQ(reports.size(), 40);
    EXPECT_EQ(reports.back(), both);
    EXPECT_THAT(both.at(0), testing::StartsWith(reports[9][0]));
    EXPECT_NE(both[0], both.at(1));
    EXPECT_EQ(both[1], generate_text({.path = scratch / "export"}, {}, generation_config).at(0));
  }
}

TEST_P(RunAnalysis, GreedyGenerationStopsAtContextLengthOrEos) {
  const Model model(source.path);
  const Decoder decoder(model, backend, 64);
  const Tokenizer tokenizer(source.path);
  BlockState state = decoder.load_embedding()(at::tensor(tokenizer.encode("a leaf"), at::kInt).unsqueeze(0));
  for (int block = 0; block < 4; ++block) decoder.load_block(block).forward(state);
  const auto next_token = decoder.load_lm_head()(state.get_hidden_states())[0][-1].argmax().item<TokenId>();
  EXPECT_EQ(generate_text(source, {}, {"a leaf", 1}).at(0), tokenizer.decode({&next_token, 1}).at(0));

  int tokens = 0;
  generate_text(source, {}, {std::string(60, 'a'), 100}, [&](const auto&) { ++tokens; });
  EXPECT_EQ(tokens, 4);
  EXPECT_THAT([&] { generate_text(source, {}, {std::string(64, 'a')}); }, throws_input_error("context length is 64"));

  nlohmann::json config = read_json_file(source.path / "config.json");
  config["eos_token_id"] = {999, next_token};
  scratch.write("model/config.json", config.dump());
  generate_text(source, {}, {"a leaf"}, [](const auto&) { ADD_FAILURE() << "generation continued after EOS"; });
}

TEST_P(RunAnalysis, EstimatePredictsDiskUsageAndPackedSize) {
  source.path =
      save_random_model(scratch / "wider", {.dtype = "bfloat16", .hidden_size = 192, .intermediate_size = 512});
  Recipe with_rules = make_small_recipe({Method::sparsegpt, parse_sparsity("0.8")});
  with_rules.layer_rules = {parse_layer_rule("mlp.*=skip"), parse_layer_rule("q_proj=3bits")};
  for (const Recipe& recipe :
       {make_small_recipe({Method::refined}), make_small_recipe({Method::refined, {}, QuantScheme{}}), with_rules}) {
    const engine::RunEstimate estimate = engine::estimate_run(source, recipe, {}, project_path, GetParam());
    const double initial_bytes = get_directory_bytes(scratch / "study.runs");
    const RunRecord run = compress(recipe);
    EXPECT_NEAR(
        static_cast<double>(estimate.disk_bytes) / (get_directory_bytes(scratch / "study.runs") - initial_bytes), 1,
        0.1)
        << format_recipe(recipe);

    engine::export_run(source, open_project(), run, ExportFormat::packed, scratch / run.id, {});
    const auto packed = static_cast<double>(fs::file_size(scratch / run.id / "packed.safetensors"));
    EXPECT_NEAR(static_cast<double>(run.export_bytes) / packed, 1, 0.01);
    EXPECT_NEAR(static_cast<double>(estimate.sizes.export_bytes) / packed, 1, 0.01);
    EXPECT_EQ(run.reference_bytes, 2 * run.parameter_count);
    EXPECT_EQ(estimate.reference_bytes, run.reference_bytes);
  }
}

TEST_P(RunAnalysis, OriginalWeightsRequireUnchangedCheckpoint) {
  const RunRecord run = compress(make_small_recipe({Method::rtn}));
  LayerRecord layer = run.layers.at(6);
  const engine::OriginalWeights weights(source, run, {});
  const MappedTensors mapped = weights.get_layer_weights(layer);
  mapped.release_pages();
  EXPECT_TRUE(to_tensor(mapped.tensors.at(stored::kOriginal))
                  .equal(to_tensor(Model(source.path).get_tensor(layer.name + ".weight"))));
  ++layer.row_count;
  EXPECT_THAT([&] { weights.get_layer_weights(layer); }, throws_input_error("has no layer"));
  const ModelSource changed{.path = save_random_model(scratch / "changed")};
  EXPECT_THAT([&] { return engine::OriginalWeights(changed, run, {}); }, throws_input_error("has changed"));
}

using engine::LayerProblem;
using engine::LayerSetting;
using engine::SolvedLayer;

class WhatIf : public TinyLlmTest {
 protected:
  engine::RunReplay make_replay(const RunRecord& run) const {
    return {source, Project::open(project_path), run, GetParam(), {}};
  }

  /// The matmul tiling of a single layer differs from that of its stacked group, so rounding may differ slightly.
  void expect_matches_stored(const SolvedLayer& solved, const RunRecord& run, const LayerRecord& layer) const {
    SCOPED_TRACE(format_recipe(run.recipe) + " " + layer.name);
    EXPECT_EQ(solved.record.sparsity, layer.sparsity);
    EXPECT_EQ(solved.record.bits_per_weight, layer.bits_per_weight);
    EXPECT_NEAR(solved.record.relative_error / layer.relative_error, 1, backend.is_gpu() ? 2e-2 : 1e-4);
    const NamedTensors stored = Project::open(project_path).read_layer_tensors(run.id, layer);
    EXPECT_EQ(solved.tensors.size(), stored.size());
    for (const auto& [name, tensor] : stored) {
      ASSERT_EQ(solved.tensors.at(name).shape, tensor.shape);
      if (!backend.is_gpu()) {
        EXPECT_LT(compute_relative_difference(to_tensor(solved.tensors.at(name)), to_tensor(tensor)), 1e-3) << name;
      }
    }
  }
};
RUN_ON_EACH_DEVICE(WhatIf);

TEST_P(WhatIf, RunSettingReproducesStoredLayer) {
  for (const Recipe& recipe :
       {make_small_recipe({Method::refined}), make_small_recipe({Method::gptq}), make_small_recipe({Method::wanda}),
        make_small_recipe({Method::sparsegpt, parse_sparsity("2:4"), QuantScheme{}})}) {
    const RunRecord run = compress(recipe);
    engine::RunReplay replay = make_replay(run);
    for (const std::size_t layer_index : {27, 9, 8, 19, 3}) {
      const LayerProblem problem = replay.make_layer_problem(run.layers[layer_index].name, {});
      EXPECT_EQ(problem.get_layer(), run.layers[layer_index]);
      expect_matches_stored(problem.solve_layer(problem.get_setting(), {}), run, run.layers[layer_index]);
    }
  }
}

TEST_P(WhatIf, RunSettingReproducesStoredExpertLayer) {
  use_experts();
  const RunRecord run = compress(make_small_recipe({.quantization = QuantScheme{}, .expert_sparsity = 0.25}));
  engine::RunReplay replay = make_replay(run);
  for (const LayerRecord& layer : run.layers | std::views::drop(32) | std::views::take(24) | std::views::stride(3)) {
    if (layer.is_removed) continue;
    const LayerProblem problem = replay.make_layer_problem(layer.name, {});
    expect_matches_stored(problem.solve_layer(problem.get_setting(), {}), run, layer);
  }
  const std::string& removed_name = std::ranges::find_if(run.layers, &LayerRecord::is_removed)->name;
  EXPECT_THAT([&] { replay.make_layer_problem(removed_name, {}); }, throws_input_error("removed the expert"));
}

TEST_P(WhatIf, PreviewMatchesRunOfAppliedRecipe) {
  const RunRecord run = compress(make_small_recipe({Method::sparsegpt, parse_sparsity("0.5"), QuantScheme{}}));
  const std::string& name = run.layers[12].name;
  const LayerProblem problem = make_replay(run).make_layer_problem(name, {});
  Recipe recipe = run.recipe;
  for (const LayerSetting& setting : {LayerSetting{parse_sparsity("0.8")}, {parse_sparsity("1:4"), 3}, {{}, 6}}) {
    recipe = engine::apply_layer_setting(recipe, name, setting);
    EXPECT_EQ(recipe.layer_rules.size(), 1);
    const RunRecord applied = compress(recipe);
    expect_matches_stored(problem.compute_preview(setting, {}), applied, applied.layers[12]);
  }
  EXPECT_EQ(problem.compute_preview({}, {}).record, compress(engine::apply_layer_setting(recipe, name, {})).layers[12]);
}

TEST_P(WhatIf, ErrorIncreasesWithSparsityAndDecreasesWithBits) {
  const RunRecord run = compress(make_small_recipe({Method::refined}));
  const LayerProblem problem = make_replay(run).make_layer_problem(run.layers[13].name, {});
  const auto get_error = [](const engine::CurvePoint& point) { return point.record.relative_error; };
  auto by_bits = std::async(std::launch::async, [&] { return problem.compute_bits_curve({}, {}); });
  std::size_t report_count = 0;
  const auto by_sparsity =
      problem.compute_sparsity_curve({}, {}, [&](const auto& points) { EXPECT_EQ(points.size(), ++report_count); });
  ASSERT_EQ(report_count, 9);
  EXPECT_TRUE(std::ranges::is_sorted(by_sparsity, std::less(), get_error));
  for (const auto& point : by_sparsity) EXPECT_NEAR(point.record.sparsity, point.setting.sparsity->fraction, 1e-3);
  EXPECT_TRUE(std::ranges::is_sorted(by_bits.get(), std::greater(), get_error));

  // The preview uses the run's objective, so the run's error is close to the curve.
  EXPECT_NEAR(std::log(problem.compute_preview(problem.get_setting(), {}).record.error / run.layers[13].error), 0, 0.5);
}

TEST_P(WhatIf, CancelledReplayResumes) {
  const RunRecord run = compress(make_small_recipe({Method::refined}));
  engine::RunReplay replay = make_replay(run);
  std::stop_source stop;
  const Job cancelling_job{stop.get_token(), [&](const Progress& progress) {
                             if (progress.message.ends_with("block 3 of 4")) stop.request_stop();
                           }};
  EXPECT_THROW(replay.make_layer_problem(run.layers[27].name, cancelling_job), Cancelled);

  std::vector<std::string> activities;
  const Job recording_job{.on_progress = [&](const Progress& progress) { activities.push_back(progress.message); }};
  const LayerProblem problem = replay.make_layer_problem(run.layers[27].name, recording_job);
  EXPECT_THAT(activities.front(), testing::EndsWith("block 3 of 4"));
  EXPECT_THROW(problem.compute_preview(problem.get_setting(), cancelling_job), Cancelled);
  expect_matches_stored(problem.solve_layer(problem.get_setting(), {}), run, run.layers[27]);

  activities.clear();
  replay.make_layer_problem(run.layers[15].name, recording_job);
  EXPECT_THAT(activities, testing::Each(testing::StartsWith("collecting")));
}

TEST_P(WhatIf, RejectsInvalidLayerOrSetting) {
  const RunRecord run = compress(make_small_recipe({Method::gptq}));
  engine::RunReplay replay = make_replay(run);
  EXPECT_THAT([&] { replay.make_layer_problem("lm_head", {}); }, throws_input_error("has no finished layer"));
  const LayerProblem problem = replay.make_layer_problem(run.layers[0].name, {});
  EXPECT_THAT([&] { problem.compute_preview({parse_sparsity("2:5")}, {}); }, throws_input_error("does not divide"));
  EXPECT_THAT([&] { problem.compute_preview({{}, 1}, {}); }, throws_input_error("from 2 to 8"));
  EXPECT_THAT([&] { problem.solve_layer({parse_sparsity("0.5")}, {}); }, throws_input_error("gptq does not prune"));
}

TEST_P(WhatIf, CheckpointsRespectBudgetAndKeepLatest) {
  ActivationCheckpoints checkpoints(at::kCPU, std::int64_t{1} << 28);
  for (int block = 0; block < 30; ++block) checkpoints.insert(block, {});
  int kept_count = 0;
  for (int block = 0; block < 30; ++block) kept_count += static_cast<int>(checkpoints.find_nearest(block) == block);
  EXPECT_LE(kept_count, 4);
  EXPECT_EQ(checkpoints.find_nearest(40), 29);
}

TEST_P(WhatIf, InverseDiagonalMatchesDampedHessian) {
  for (const std::int64_t columns : {1, 70, 700}) {
    const at::Tensor hessian = make_random_hessian(columns);
    const at::Tensor damped =
        to_cpu_double(hessian) + 0.01 * to_cpu_double(hessian).diagonal().mean() * at::eye(columns, at::kDouble);
    for (const at::Tensor& order : {at::Tensor(), hessian.diagonal().argsort()}) {
      const at::Tensor diagonal = compute_inverse_diagonal(backend, factorize_hessian(backend, hessian, 0.01, order));
      EXPECT_LT(compute_relative_difference(diagonal, damped.inverse().diagonal()), backend.is_gpu() ? 1e-2 : 1e-4);
    }
  }
}

}  // namespace

}  // namespace espalier::test
