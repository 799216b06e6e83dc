#include <fstream>
#include <nlohmann/json.hpp>

#include "core/api/analysis.h"
#include "core/api/engine.h"
#include "core/api/internal/run_tokens.h"
#include "core/backend/tensor_transfer.h"
#include "core/common/files.h"
#include "core/pipeline/llm/driver.h"
#include "core/project/run_analysis.h"
#include "core/project/run_artifact.h"
#include "core/project/stored_layer.h"
#include "tests/support/llm_fixture.h"

namespace espalier::test {
namespace {

class LlmCompression : public TinyLlmTest {
 protected:
  /// Stops the run at the first progress message that starts with `step`.
  void compress_until_step(const Recipe& recipe, std::string_view step) const {
    const std::stop_source stop;
    const auto stop_at_step = [&](const Progress& progress) {
      if (progress.message.starts_with(step)) stop.request_stop();
    };
    EXPECT_THROW(compress(recipe, {stop.get_token(), stop_at_step}), Cancelled);
  }

  void expect_same_weights(const RunRecord& a, const RunRecord& b) const {
    const Model model(source.path);
    const Project project = Project::open(project_path);
    ASSERT_EQ(a.layers, b.layers);
    for (const LayerRecord& layer : a.layers) {
      if (layer.is_removed) continue;
      EXPECT_TRUE(StoredWeights(model, project, a)
                      .load_layer(layer.name, at::kCPU)
                      .equal(StoredWeights(model, project, b).load_layer(layer.name, at::kCPU)));
    }
  }
};
RUN_ON_EACH_DEVICE(LlmCompression);

TEST_P(LlmCompression, ObsMethodsOutperformBaselines) {
  const auto compute_kl = [&](Method method) {
    return compress(make_small_recipe({method})).evaluations.at(0).at(metrics::kKl).value;
  };
  EXPECT_LT(compute_kl(Method::sparsegpt), compute_kl(Method::wanda));
  EXPECT_LT(compute_kl(Method::wanda), compute_kl(Method::magnitude));
  EXPECT_LT(compute_kl(Method::gptq), compute_kl(Method::rtn));
}

TEST_P(LlmCompression, RefinedOutperformsObsAndEstimatesFisherOnce) {
  int fisher_pass_count = 0;
  const Job job{.on_progress = [&](const Progress& progress) {
    fisher_pass_count += static_cast<int>(progress.fraction == 0 && progress.message.starts_with("estimating Fisher"));
  }};
  for (Recipe recipe :
       {make_small_recipe({Method::sparsegpt}), make_small_recipe({Method::sparsegpt, parse_sparsity("2:4")}),
        make_small_recipe({Method::gptq}),
        make_small_recipe({Method::sparsegpt, parse_sparsity("0.5"), QuantScheme{}})}) {
    const RunRecord baseline = compress(recipe);
    recipe.method = Method::refined;
    const RunRecord refined = compress(recipe, job);
    EXPECT_LT(refined.evaluations.at(0).at(metrics::kKl).value, 0.9 * baseline.evaluations.at(0).at(metrics::kKl).value)
        << format_recipe(recipe);
    EXPECT_DOUBLE_EQ(refined.get_mean_sparsity(), baseline.get_mean_sparsity());
  }
  EXPECT_EQ(fisher_pass_count, 1);
}

TEST_P(LlmCompression, RecoversFromDeletedOrCorruptCache) {
  const Recipe recipe = make_small_recipe({Method::refined});
  const RunRecord first = compress(recipe);
  std::filesystem::remove_all(scratch / "study.runs/cache");
  expect_same_weights(first, compress(recipe));

  std::filesystem::resize_file(
      std::filesystem::directory_iterator(scratch / "study.runs/cache")->path() / "block-002.h5", 99);
  EXPECT_THAT([&] { compress(recipe); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("resume the run")));
  const Project project = Project::open(project_path);
  expect_same_weights(first, engine::resume_run(source, project, project.read_run({}).id, {}, GetParam(), {}, {}));
}

TEST_P(LlmCompression, AbsorbCompensatesForUnchangedSkippedLayers) {
  for (const Method method : {Method::refined, Method::sparsegpt, Method::wanda}) {
    Recipe recipe = make_small_recipe({method});
    recipe.layer_rules = {parse_layer_rule("k_proj=skip"), parse_layer_rule("layers.1.mlp.*=1:4")};
    recipe.compensate_layer_rules = true;
    const RunRecord run = compress(recipe);
    EXPECT_NEAR(run.get_mean_sparsity(), 0.5, 1e-4);
    EXPECT_EQ(run.layers.at(11).sparsity, 0.25);

    engine::export_run(source, Project::open(project_path), run, ExportFormat::dense, scratch / run.id, {});
    const std::string skipped = "model.layers.2.self_attn.k_proj.weight";
    EXPECT_TRUE(to_tensor(Model(scratch / run.id).get_tensor(skipped))
                    .equal(to_tensor(Model(source.path).get_tensor(skipped))));
  }
}

TEST_P(LlmCompression, PackedExportMeetsFileSizeLimit) {
  for (const auto& [size, quantization] :
       {std::pair{280'000, std::optional<QuantScheme>()}, {190'000, QuantScheme{5}}}) {
    const RunRecord run = compress(make_small_recipe({.quantization = quantization, .file_size_limit = size}));
    EXPECT_THAT(
        engine::export_run(source, Project::open(project_path), run, ExportFormat::packed, scratch / run.id, {}),
        testing::AllOf(testing::Le(size), testing::Gt(size - 16'000)));
  }
}

TEST_P(LlmCompression, AllocationMeetsSizeObeysRulesAndBeatsUniformBits) {
  scratch.write("model/tokenizer_config.json", R"({"eos_token": "a"})");
  const RunRecord uniform =
      compress(make_small_recipe({.quantization = QuantScheme{5}, .runtime = Runtime::llama_cpp}));
  const RunRecord run = compress(make_small_recipe({.file_size_limit = uniform.export_bytes,
                                                    .layer_rules = {parse_layer_rule("layers.1.*.v_proj=q4_1")},
                                                    .runtime = Runtime::llama_cpp}));
  const Project project = Project::open(project_path);
  EXPECT_THAT(engine::export_run(source, project, run, ExportFormat::gguf, scratch / "export", {}),
              testing::AllOf(testing::Le(uniform.export_bytes), testing::Gt(uniform.export_bytes - 3000)));
  EXPECT_EQ(get_format_name(run.plan.get_config("model.layers.1.self_attn.v_proj")), "q4_1");
  EXPECT_LT(run.evaluations.at(0).at(metrics::kKl).value, uniform.evaluations.at(0).at(metrics::kKl).value);

  const std::vector<SizeCurvePoint> curve = load_size_curve(project, run.id);
  EXPECT_GT(curve.size(), 20);
  EXPECT_TRUE(std::ranges::is_sorted(curve, {}, &SizeCurvePoint::bytes));
  EXPECT_TRUE(std::ranges::is_sorted(curve, std::greater(), &SizeCurvePoint::kl));
  EXPECT_THAT(
      [&] {
        compress(make_small_recipe({.file_size_limit = curve.front().bytes - 1000, .runtime = Runtime::llama_cpp}));
      },
      throws_input_error("with the smallest formats"));
}

TEST_P(LlmCompression, SolvedEmbeddingSurvivesResumeAndIsDiscardedWithWeights) {
  const Recipe recipe =
      make_small_recipe({.weight_format = &get_weight_format("nvfp4"), .embedding_format = &get_weight_format("int3")});
  compress_until_step(recipe, "block 2 of 4");
  const Project project = Project::open(project_path);
  const RunRecord resumed = engine::resume_run(source, project, project.read_run({}).id, {}, GetParam(), {}, {});
  EXPECT_EQ(resumed.evaluations.at(0).metrics, compress(recipe).evaluations.at(0).metrics);

  EXPECT_TRUE(project.read_artifact(resumed.id, kEmbeddingLabel).tensors.contains(stored::kCodes));
  project.discard_weights(resumed.id);
  EXPECT_TRUE(project.read_artifact(resumed.id, kEmbeddingLabel).tensors.empty());
}

TEST_P(LlmCompression, NotifiesPerBlockAndStoresReturnedRun) {
  std::vector<int> blocks;
  const RunRecord run = compress(make_small_recipe({Method::sparsegpt}), {}, [&](const RunRecord& current_run) {
    blocks.push_back(current_run.get_finished_block_count());
  });
  EXPECT_THAT(blocks, testing::ElementsAre(0, 0, 1, 2, 3, 4, 4, 4));
  EXPECT_EQ(run.state, RunState::done);
  EXPECT_DOUBLE_EQ(run.get_mean_sparsity(), 0.5);
  EXPECT_NEAR(run.get_mean_bits_per_weight(), 9.86, 0.01)
      << "8 for the values, 1 for the mask, and the short rows' offsets";

  const Project project = Project::open(project_path);
  EXPECT_EQ(project.read_run({}), run);
  for (const LayerRecord& layer : run.layers) {
    const NamedTensors tensors = project.read_layer_tensors(run.id, layer);
    double sum = 0;
    for (const std::uint8_t code : tensors.at(stored::kErrorCodes).as_span<std::uint8_t>()) {
      sum += stored::decode_error(code, tensors.at(stored::kMaxError).as_span<float>()[0]);
    }
    EXPECT_NEAR(sum / layer.error, 1, 0.01) << layer.name;
  }
}

TEST_P(LlmCompression, ExportMatchesRunPerplexity) {
  for (const Recipe& recipe : {make_small_recipe({Method::sparsegpt}), make_small_recipe({Method::gptq}),
                               make_small_recipe({Method::sparsegpt, parse_sparsity("2:4"), QuantScheme{3}})}) {
    const RunRecord run = compress(recipe);
    const ModelSource exported{.path = scratch / run.id};
    engine::export_run(source, Project::open(project_path), run, ExportFormat::dense, exported.path, {});
    EXPECT_NEAR(engine::evaluate_model(exported, *texts.evaluation, {}, GetParam(), {}).at(metrics::kPerplexity).value /
                    run.evaluations.at(0).at(metrics::kPerplexity).value,
                1, 1e-4)
        << format_recipe(recipe);
  }
}

TEST_P(LlmCompression, ResumedRunIsBitIdentical) {
  for (const Recipe& recipe : {make_small_recipe({Method::sparsegpt}), make_small_recipe({Method::gptq}),
                               make_small_recipe({Method::refined})}) {
    compress_until_step(recipe, "block 3 of 4");
    const Project project = Project::open(project_path);
    const RunRecord partial = project.read_run({});
    EXPECT_EQ(partial.state, RunState::partial);
    EXPECT_EQ(partial.get_finished_block_count(), 2);
    EXPECT_THAT([&] { engine::export_run(source, project, partial, ExportFormat::dense, scratch / "out", {}); },
                throws_input_error("resume it"));

    const RunRecord resumed = engine::resume_run(source, project, partial.id, {}, GetParam(), {}, {});
    const RunRecord uninterrupted = compress(recipe);
    expect_same_weights(resumed, uninterrupted);
    EXPECT_EQ(resumed.evaluations.at(0).at(metrics::kPerplexity).value,
              uninterrupted.evaluations.at(0).at(metrics::kPerplexity).value);
  }
}

TEST_P(LlmCompression, ResumedRunWithExpertsIsBitIdentical) {
  use_experts();
  for (const Recipe& recipe :
       {make_small_recipe({Method::gptq}), make_small_recipe({.sparsity = Sparsity{0.5}, .expert_sparsity = 0.25})}) {
    compress_until_step(recipe, "block 3 of 4");
    const Project project = Project::open(project_path);
    const RunRecord resumed = engine::resume_run(source, project, project.read_run({}).id, {}, GetParam(), {}, {});
    const RunRecord uninterrupted = compress(recipe);
    expect_same_weights(resumed, uninterrupted);
    EXPECT_EQ(resumed.plan.list_removed_experts(3).size(), recipe.expert_sparsity ? 2 : 0);
    EXPECT_EQ(resumed.evaluations.at(0).metrics, uninterrupted.evaluations.at(0).metrics);
  }
}

TEST_P(LlmCompression, ExpertSolversBeatRounding) {
  use_experts();
  const auto compute_kl = [&](Method method) {
    return compress(make_small_recipe({method, {}, QuantScheme{3}})).evaluations.at(0).at(metrics::kKl).value;
  };
  const double gptq_kl = compute_kl(Method::gptq);
  EXPECT_LT(gptq_kl, compute_kl(Method::rtn));
  EXPECT_LT(compute_kl(Method::refined), gptq_kl);
}

TEST_P(LlmCompression, HostOffloadDoesNotChangeResults) {
  const RunRecord run = compress(make_small_recipe({Method::refined}));
  const Model model(source.path);
  const Project project = Project::open(project_path);
  // No chunk, about half of the chunks, and every chunk bypass the host buffers.
  for (const std::int64_t budget : {std::int64_t{0}, std::int64_t{300'000}, std::int64_t{1} << 40}) {
    std::vector<LayerRecord> layers;
    const auto collect = [&](const std::vector<StoredLayer>& block) {
      for (const StoredLayer& layer : block) layers.push_back(layer.record);
    };
    const Decoder decoder(model, backend, 64);
    const at::Tensor sequences = to_tensor(project.read_calibration_tokens(run.id));
    compress_blocks(decoder, sequences, collect_statistics(decoder, sequences, {}, project, run, {}), {budget, budget},
                    project, {.model = run.model, .recipe = run.recipe, .plan = run.plan}, collect, {});
    EXPECT_EQ(layers, run.layers) << budget;
  }
}

TEST_P(LlmCompression, ModelModificationFailsRunAndIsNotCached) {
  const std::filesystem::path weights = source.path / "model.safetensors";
  const std::string original(MappedFile(weights).get_text());
  const std::vector<std::function<void()>> changes{
      [&] { std::fstream(weights).seekp(std::ssize(original) - 2000) << std::string(2000, '\0'); },
      [&] { std::filesystem::resize_file(weights, 100); }};
  for (const auto& change : changes) {
    bool has_changed = false;
    const auto change_in_first_block = [&](const Progress& progress) {
      if (progress.message.contains("block 1 of 4") && !std::exchange(has_changed, true)) change();
    };
    EXPECT_THAT([&] { compress(make_small_recipe({Method::refined}), {.on_progress = change_in_first_block}); },
                testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("model.safetensors was modified")));
    EXPECT_EQ(Project::open(project_path).read_run({}).state, RunState::failed);
    std::ofstream(weights, std::ios::binary) << original;
  }
  const RunRecord after_failures = compress(make_small_recipe({Method::refined}));
  project_path = scratch / "fresh.h5";
  EXPECT_EQ(after_failures.layers, compress(make_small_recipe({Method::refined})).layers);
}

TEST_P(LlmCompression, SingleSequenceHasNoStandardError) {
  Recipe recipe = make_small_recipe({Method::rtn});
  recipe.evaluation.sample_count = 1;
  compress(recipe);
  const nlohmann::json evaluation = Project::open(project_path).read_run({}).evaluations.at(0);
  EXPECT_TRUE(evaluation.at("kl_error").is_null());
  EXPECT_TRUE(evaluation.at("log_perplexity_error").is_null());
}

TEST_P(LlmCompression, ResumesFromLastBlockAfterOutOfMemory) {
  int remaining_failures = 1;
  const auto throw_oom_in_third_block = [&](const Progress& progress) {
    if (!progress.message.starts_with("block 3 of 4") || remaining_failures-- <= 0) return;
    C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory");
  };
  const RunRecord recovered =
      compress(make_small_recipe({Method::sparsegpt}), {.on_progress = throw_oom_in_third_block});
  EXPECT_LT(remaining_failures, 0);
  expect_same_weights(recovered, compress(make_small_recipe({Method::sparsegpt})));
}

TEST_P(LlmCompression, GeneratesCalibrationDataOnce) {
  texts.calibration.reset();
  Recipe recipe = make_small_recipe({Method::sparsegpt});
  recipe.calibration.source.clear();
  int generation_count = 0;
  const Job job{.on_progress = [&](const Progress& progress) {
    generation_count +=
        static_cast<int>(progress.fraction == 0 && progress.message.contains("generating calibration text"));
  }};
  const RunRecord first = compress(recipe, job);
  expect_same_weights(first, compress(recipe, job));
  EXPECT_EQ(generation_count, 1);
}

TEST_P(LlmCompression, AppendsEvaluationsToRun) {
  texts.evaluation = texts.calibration;
  const RunRecord run = compress(make_small_recipe({Method::rtn}));
  const Project project = Project::open(project_path);
  const Evaluation additional = engine::evaluate_run(
      source, project, run, {.evaluation = {.sequence_length = 32}},
      make_loader(engine::RunTexts{.evaluation = Corpus{"more", {make_random_text(300, 3)}}}), GetParam(), {});
  EXPECT_EQ(additional.sample_count, 9);
  EXPECT_EQ(run.evaluations.at(0).data_name, "calibration (held-out part)");
  EXPECT_THAT(project.read_run({}).evaluations, testing::ElementsAre(run.evaluations[0], additional));

  save_random_model(source.path, {.dtype = "float16", .block_count = 4});
  EXPECT_THAT([&] { engine::export_run(source, project, run, ExportFormat::dense, scratch / "out", {}); },
              throws_input_error("has changed"));
}

TEST_P(LlmCompression, SpeedMeasurementRequiresTwoOfFourOnGpu) {
  const auto make_speed_call = [&](const char* sparsity) {
    const RunRecord run = compress(make_small_recipe({Method::wanda, parse_sparsity(sparsity)}));
    return [this, run] { return engine::measure_speed(source, Project::open(project_path), run, GetParam(), {}); };
  };
  EXPECT_THAT(make_speed_call("4:8"), throws_input_error("do not accelerate"));
  if (!backend.is_gpu()) {
    EXPECT_THAT(make_speed_call("2:4"), throws_input_error("the device is the CPU"));
    return;
  }
  const SpeedMeasurement speed = make_speed_call("2:4")();
  EXPECT_GT(speed.sparse_seconds, 0);
  EXPECT_THAT(Project::open(project_path).read_run({}).speed_measurements, testing::ElementsAre(speed));

  const at::Tensor inputs = randn({64, 128});
  const at::Tensor weights = randn({96, 128}) * (at::arange(128, backend.get_float_options()) % 2);
  PackedMatrix packed_matrix(backend, weights.t());
  packed_matrix.compress_semi_structured();
  EXPECT_LT(compute_relative_difference(packed_matrix.matmul(inputs), inputs.mm(weights.t())), 6e-3);
}

TEST_P(LlmCompression, SelfTestPasses) {
  const std::vector<KernelCheck> checks = engine::run_self_test(GetParam());
  EXPECT_GT(checks.size(), 10);
  for (const KernelCheck& check : checks) EXPECT_TRUE(check.has_passed()) << check.name << ": " << check.relative_error;
}

TEST_P(LlmCompression, RejectsInvalidInputBeforeWriting) {
  const auto make_compress_call = [&](const auto& change) {
    return [this, change] {
      Recipe recipe = make_small_recipe({Method::sparsegpt});
      change(recipe);
      compress(recipe);
    };
  };
  EXPECT_THAT(make_compress_call([](Recipe& recipe) { recipe.quantization = {4, 64}; }),
              throws_input_error("group size 64 does not divide down_proj's 160 input features; use 16, 32"));
  EXPECT_THAT(make_compress_call([](Recipe& recipe) { recipe.sparsity = parse_sparsity("2:5"); }),
              throws_input_error("does not divide"));
  EXPECT_THAT(make_compress_call([](Recipe& recipe) { recipe.calibration.sequence_length = 65; }),
              throws_input_error("context length of 64"));
  EXPECT_THAT(make_compress_call([](Recipe& recipe) { recipe.calibration.sample_count = 100; }),
              throws_input_error("need 6400"));
  EXPECT_FALSE(std::filesystem::exists(project_path));

  const LinearGroupSpec wide{{{.out_features = 1 << 20}}, 1 << 20};
  const ModelConfig huge{.hidden_size = 1 << 20, .blocks = {BlockSpec{{SublayerSpec{.input = wide, .output = wide}}}}};
  EXPECT_THAT([&] { plan_memory(huge, backend, make_small_recipe({Method::sparsegpt})); },
              throws_input_error("this run needs about"));
}

}  // namespace
}  // namespace espalier::test
