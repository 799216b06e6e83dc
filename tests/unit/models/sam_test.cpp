#include <ATen/ATen.h>

#include "core/evaluation/integer_agq.h"
#include "core/export/sam_formats.h"
#include "core/models/sam/graph.h"
#include "core/models/sam/predictor.h"
#include "core/pipeline/sam/attention_solver.h"
#include "core/pipeline/sam/range_search.h"
#include "core/pipeline/sam/run_storage.h"
#include "tests/support/sam_fixture.h"

namespace espalier::test {
namespace {

class SamKernel : public TinySamTest {
 protected:
  at::Tensor compute_logits(const sam::StateDict& tensors) const {
    const at::NoTF32Guard full_precision;
    sam::TensorOps network(backend.with_compute_dtype(at::kFloat), tensors);
    sam::Graph graph(model.get_config(), network);
    const Image image = make_random_image(99);
    const sam::ResizeGeometry transform(model.get_config(), image);
    const sam::PointTensors points = sam::to_point_tensors({.box = Box{5, 5, 50, 40}}, transform, backend.device);
    return graph
        .decode_masks(graph.encode_image(sam::preprocess_image(image, transform, backend.device)), points.coordinates,
                      points.labels)
        .logits;
  }

  sam::Model model{source.path};
};
RUN_ON_EACH_DEVICE(SamKernel);

TEST_P(SamKernel, FusedAttentionMatchesUnfused) {
  const at::NoTF32Guard full_precision;
  const sam::AttentionInputs heads{randn({2, 49, 3, 10}), randn({2, 49 + 26, 3, 10}), randn({2, 49, 3, 10}),
                                   randn({2, 3, 49 + 26}), 7};
  for (const sam::SoftmaxQuantParams quantizer :
       std::vector<sam::SoftmaxQuantParams>{{}, {4, 2, 0.7F}, {6, 0, 0.01F}, {4, 4, 1, true}, {5, 0, 1 / 31.F, true}}) {
    const at::Tensor expected =
        sam::compute_context(sam::compute_softmax(sam::compute_logits(heads), quantizer), heads);
    // A logit at a quantization boundary may round in either direction.
    EXPECT_LT(compute_relative_difference(
                  sam::compute_attention(backend.with_compute_dtype(at::kFloat), heads, quantizer), expected),
              3e-3)
        << quantizer.bits << ' ' << quantizer.tau;
  }
}

TEST_P(SamKernel, AgqFitsBitWidthAndMatchesIntegerImplementation) {
  for (const int bits : {4, 6, 8}) {
    for (const int tau : {1, 2, 4}) {
      const sam::SoftmaxQuantParams quantizer{bits, tau, 0.8F};
      const at::Tensor weights = to_cpu_double(sam::compute_softmax(randn({1, 1, 1, 4000}) * 6, quantizer)).flatten();
      EXPECT_LE(std::get<0>(at::_unique(weights)).numel(), 1 << bits);

      const at::Tensor weight_codes =
          (-tau * (weights / quantizer.scale).log2()).round().clamp(0, (1 << bits) - 1).to(at::kByte);
      const at::Tensor value_codes = at::randint(1 << bits, {4000}, generator, at::kByte);
      const int zero_point = random_int(0, (1 << bits) - 1);
      const sam::IntegerAgq integer(quantizer, bits, zero_point);
      const std::int64_t sum = integer.dot({weight_codes.const_data_ptr<std::uint8_t>(), 4000},
                                           {value_codes.const_data_ptr<std::uint8_t>(), 4000});
      EXPECT_NEAR(static_cast<double>(sum) * integer.get_output_scale(),
                  weights.dot(to_cpu_double(value_codes) - zero_point).item<double>(), 1e-3);
    }
  }
}

TEST_P(SamKernel, QuantizersRespectLevelCountAndPreserveZero) {
  const at::Tensor values = (randn({200, 64}) + 1).pow(3);
  values.select(1, 0).zero_();
  std::map<Method, double> errors;
  for (const Method method : {Method::minmax, Method::percentile, Method::omse}) {
    const at::Tensor rounded = sam::fit_static_quantizer(sam::compute_activation_statistics(values), 4, method)(values);
    EXPECT_LE(std::get<0>(at::_unique(rounded)).numel(), 16);
    EXPECT_EQ(count_true(rounded.select(1, 0) != 0), 0);
    errors[method] = (rounded - values).abs().pow(2.4).sum().item<double>();
  }
  EXPECT_LT(errors[Method::omse], std::min(errors[Method::minmax], errors[Method::percentile]));

  const at::Tensor per_token = sam::fit_per_token_quantizer(values, 4)(values);
  for (std::int64_t row = 0; row < values.size(0); row += 20)
    EXPECT_LE(std::get<0>(at::_unique(per_token[row])).numel(), 16);
  EXPECT_EQ(count_true(sam::fit_per_token_quantizer(values, 4)(at::zeros_like(values)) != 0), 0);
}

TEST_P(SamKernel, BalancingEqualizesQueryAndKeyRanges) {
  const sam::Sublayer sublayer{
      .layers = {{.columns = 16}}, .attention_kind = AttentionKind::token_to_image, .num_heads = 1};
  const at::Tensor channel_scales = at::logspace(0, 2, 16).to(backend.device);
  const at::Tensor rotation = std::get<0>(at::linalg_qr(randn({16, 16}).cpu())).to(backend.device);
  const at::Tensor queries = (randn({4000, 16}) * channel_scales).mm(rotation);
  const at::Tensor keys = (randn({4000, 16}) / channel_scales).mm(rotation);
  const sam::AttentionTransform fold = sam::make_balancing_transform(
      sublayer,
      {{sam::compute_activation_statistics(queries), sam::compute_activation_statistics(keys),
        sam::compute_activation_statistics(keys)}},
      {}, true);
  EXPECT_GT(queries.abs().max().item<double>(), 100);
  EXPECT_LT(fold.get_operand_transform(sam::kQueries).apply(queries.unsqueeze(1)).abs().max().item<double>(), 6);
  EXPECT_LT(fold.get_operand_transform(sam::kKeys).apply(keys.unsqueeze(1)).abs().max().item<double>(), 6);
}

TEST_P(SamKernel, FoldsAndTransformsPreserveFloatOutput) {
  const at::Tensor expected = compute_logits(model.load_tensors());
  for (const Method method : {Method::refined, Method::ptq4sam_s}) {
    // With unquantized weights and the activation quantizers removed, only the transforms remain.
    Recipe recipe = make_recipe(method, 8);
    recipe.layer_rules = {parse_layer_rule("*=16bits")};
    recipe.sam.peak_distance = 1;
    recipe.evaluation.sample_count = 0;
    const RunRecord run = compress(recipe);
    sam::StateDict tensors = sam::load_run_tensors(model, open_project(), run);
    std::erase_if(tensors, [](const auto& entry) { return entry.first.ends_with("_quantizer"); });
    EXPECT_TRUE(tensors.contains(std::string(kBimodalAttention) + ".out_proj.key_map"));
    EXPECT_LT(compute_relative_difference(compute_logits(tensors), expected), 2e-3);
    EXPECT_LT(compute_relative_difference(compute_logits(sam::make_weights_only_tensors(model.get_config(), tensors)),
                                          expected),
              2e-3);
  }
}

}  // namespace
}  // namespace espalier::test
