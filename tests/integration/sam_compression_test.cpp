#include "core/api/analysis.h"
#include "core/project/sam_statistics.h"
#include "core/project/stored_layer.h"
#include "tests/support/sam_fixture.h"

namespace espalier::test {
namespace {

using testing::Contains;

class SamCompression : public TinySamTest {
 protected:
  void expect_same_tensors(const RunRecord& first, const RunRecord& second) const {
    ASSERT_EQ(first.layers, second.layers);
    for (const LayerRecord& layer : first.layers) {
      const NamedTensors second_tensors = open_project().read_layer_tensors(second.id, layer);
      for (const auto& [name, tensor] : open_project().read_layer_tensors(first.id, layer)) {
        EXPECT_TRUE(std::ranges::equal(tensor.bytes, second_tensors.at(name).bytes)) << layer.name << '.' << name;
      }
    }
  }

  AttentionRecord get_bimodal_attention(const Recipe& recipe) const {
    const RunRecord run = compress(recipe);
    return load_quantizer_statistics(open_project(), run.id).attentions.back();
  }
};
RUN_ON_EACH_DEVICE(SamCompression);

TEST_P(SamCompression, EstimateAccountsForImageCountAndCache) {
  const auto estimate = [&](const Recipe& recipe) {
    return engine::estimate_run(source, recipe, make_loader(images), scratch / "study.h5", GetParam());
  };
  const Recipe recipe = make_recipe(Method::refined, 6);
  Recipe explicit_recipe = recipe;
  explicit_recipe.calibration.sample_count = 6;
  explicit_recipe.evaluation.sample_count = 2;
  const engine::RunEstimate first = estimate(recipe);
  EXPECT_EQ(first.seconds, estimate(explicit_recipe).seconds);
  explicit_recipe.calibration.sample_count = 8;
  EXPECT_THAT([&] { estimate(explicit_recipe); }, throws_input_error("has 8 images"));

  compress(recipe);
  const engine::RunEstimate later = estimate(recipe);
  EXPECT_LT(later.seconds, first.seconds);
  EXPECT_NEAR(
      static_cast<double>(first.disk_bytes - later.disk_bytes) / get_directory_bytes(scratch / "study.runs/cache"), 1,
      0.2);
}

TEST_P(SamCompression, EveryMethodQuantizesAllLayersAccuratelyAt8Bits) {
  for (const MethodInfo& method : get_methods(ModelKind::sam)) {
    const RunRecord run = compress(make_recipe(method.method, 8));
    EXPECT_GT(run.evaluations.at(0).at(metrics::kBoxIou).value, 0.85) << method.name;
    EXPECT_EQ(run, open_project().read_run(run.id));
    ASSERT_EQ(run.layers.size(), 28);
    for (const LayerRecord& layer : run.layers)
      EXPECT_TRUE(open_project().read_layer_tensors(run.id, layer).contains(stored::kCodes)) << layer.name;
    // Each layer's weights and input, and four tensors in each of six attentions.
    EXPECT_EQ(load_quantizer_statistics(open_project(), run.id).quantizers.size(), 2 * 28 + 4 * 6);
  }
}

TEST_P(SamCompression, RefinedOutperformsPtq4samAt4Bits) {
  const double refined = compute_run_iou(make_recipe(Method::refined, 4));
  EXPECT_GT(refined, compute_run_iou(make_recipe(Method::ptq4sam_s, 4)));
  EXPECT_LT(refined, compute_run_iou(make_recipe(Method::refined, 8)));
}

TEST_P(SamCompression, LearnedRoundingReducesLayerError) {
  const auto compute_total_error = [&](Method method, std::optional<int> steps) {
    Recipe recipe = make_recipe(method, 4);
    recipe.sam.step_count = steps;
    recipe.evaluation.sample_count = 0;
    double sum = 0;
    for (const LayerRecord& layer : compress(recipe).layers) sum += layer.relative_error;
    return sum;
  };
  EXPECT_LT(compute_total_error(Method::adaround, 100), 0.9 * compute_total_error(Method::omse, {}));
}

TEST_P(SamCompression, BigAndAgqCanBeDisabledIndependently) {
  Recipe recipe = make_recipe(Method::ptq4sam_s, 6);
  recipe.evaluation.sample_count = 0;
  const AttentionRecord both = get_bimodal_attention(recipe);
  EXPECT_THAT(open_project().read_run({}).bimodal_attentions, Contains(kBimodalAttention));
  EXPECT_TRUE(both.is_transformed);
  EXPECT_EQ(find_peaks(both.keys_after.density, recipe.sam.peak_height, 64).size(), 1);
  EXPECT_LT(both.keys_after.quant_params->scale, 0.7 * both.keys_before.quant_params->scale);
  EXPECT_EQ(both.tau, std::ranges::min_element(both.tau_candidates, {}, &TauCandidate::error)->tau);

  recipe.sam.use_big = false;
  const AttentionRecord without_big = get_bimodal_attention(recipe);
  EXPECT_FALSE(without_big.is_transformed);
  EXPECT_EQ(without_big.tau, both.tau);

  recipe.sam = {.use_agq = false};
  const AttentionRecord without_agq = get_bimodal_attention(recipe);
  EXPECT_EQ(without_agq.keys_after, both.keys_after);
  EXPECT_EQ(without_agq.tau, 0);

  recipe.sam = {.peak_height = 0.5};
  EXPECT_FALSE(get_bimodal_attention(recipe).is_transformed);
}

TEST_P(SamCompression, RulesSetWeightAndActivationBits) {
  Recipe recipe = make_recipe(Method::refined, 4);
  recipe.layer_rules = {parse_layer_rule("mask_decoder.*=7bits,a5"), parse_layer_rule("neck.*=skip")};
  const RunRecord run = compress(recipe);
  for (const QuantizerRecord& quantizer : load_quantizer_statistics(open_project(), run.id).quantizers) {
    const bool in_decoder = quantizer.module.starts_with("mask_decoder");
    EXPECT_EQ(quantizer.bits, !in_decoder ? 4 : quantizer.tensor == "weights" ? 7 : 5) << quantizer.module;
    EXPECT_FALSE(quantizer.module.contains("neck"));
  }
}

TEST_P(SamCompression, ResumedRunIsBitIdentical) {
  for (const Method method : {Method::refined, Method::qdrop}) {
    const Recipe recipe = make_recipe(method, 4);
    const RunRecord uninterrupted = compress(recipe);
    std::stop_source stop;
    const Job job{stop.get_token(), [&](const Progress& progress) {
                    if (progress.message.starts_with("block 3")) stop.request_stop();
                  }};
    EXPECT_THROW(compress(recipe, job), Cancelled);
    const RunRecord partial = open_project().read_run({});
    EXPECT_EQ(partial.get_finished_block_count(), 2);

    const RunRecord resumed =
        engine::resume_run(source, open_project(), partial.id, make_loader(images), GetParam(), {}, {});
    expect_same_tensors(uninterrupted, resumed);
    EXPECT_EQ(load_quantizer_statistics(open_project(), resumed.id),
              load_quantizer_statistics(open_project(), uninterrupted.id));
    EXPECT_EQ(resumed.evaluations.at(0).metrics, uninterrupted.evaluations.at(0).metrics);
  }
}

TEST_P(SamCompression, EvaluationExcludesCalibrationImages) {
  const RunRecord run = compress(make_recipe(Method::minmax, 8));
  EXPECT_EQ(run.recipe.calibration.sample_count, 6);
  EXPECT_EQ(run.evaluations.at(0).sample_count, 2);

  const ImageSet copies_and_one_more = save_random_images(scratch / "copies", 10, 9);
  const Evaluation later = engine::evaluate_run(source, open_project(), run, {},
                                                make_loader(RunImages{copies_and_one_more}), GetParam(), {});
  EXPECT_EQ(later.sample_count, 3);
  EXPECT_LE(later.at(metrics::kBoxIou).tail.value(), later.at(metrics::kBoxIou).value);
  EXPECT_TRUE(std::ranges::is_sorted(load_gallery(open_project(), run.id, later), {}, &ImageScore::iou_to_reference));
}

TEST_P(SamCompression, SegmenterReproducesEvaluatedMasks) {
  const RunRecord run = compress(make_recipe(Method::refined, 4));
  const ImageScore worst = load_gallery(open_project(), run.id, run.evaluations.at(0)).front();
  engine::Segmenter quantized(source, open_project(), run, GetParam(), {});
  engine::Segmenter reference(source, GetParam(), {});
  for (engine::Segmenter* segmenter : {&quantized, &reference})
    segmenter->set_image(images.calibration.load(worst.path), {});
  EXPECT_EQ(encode_rle(quantized.predict_mask({worst.worst_box})), worst.quantized_rle);
  EXPECT_EQ(encode_rle(reference.predict_mask({worst.worst_box})), worst.reference_rle);
}

TEST_P(SamCompression, RejectsInvalidInputBeforeCreatingProject) {
  const auto expect_rejected = [&](const auto& change, const std::string& expected_message) {
    Recipe recipe = make_recipe(Method::refined, 6);
    change(recipe);
    EXPECT_THAT([&] { compress(recipe); }, throws_input_error(expected_message));
  };
  expect_rejected([](Recipe& recipe) { recipe.method = Method::gptq; }, "not a method for Segment Anything");
  expect_rejected([](Recipe& recipe) { recipe.sparsity = Sparsity{0.5}; }, "not pruned");
  expect_rejected([](Recipe& recipe) { recipe.quantization->bits = 3; }, "from 4 to 8");
  expect_rejected([](Recipe& recipe) { recipe.calibration.source.clear(); }, "requires calibration images");
  expect_rejected([](Recipe& recipe) { recipe.calibration.sample_count = 8; }, "plus one held out for evaluation");
  expect_rejected([](Recipe& recipe) { recipe.layer_rules = {parse_layer_rule("down_proj=8bits")}; },
                  "matches no layer");
  images.annotations.images["other.jpg"] = {};
  expect_rejected([](Recipe&) {}, "match no image");
  for (const auto& file : images.calibration.files)
    images.annotations.images[file.filename()] = {.width = 60, .height = 80};
  expect_rejected([](Recipe&) {}, "its annotations are for 60 x 80");
  EXPECT_FALSE(std::filesystem::exists(scratch / "study.h5"));
}

}  // namespace
}  // namespace espalier::test
