#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "core/api/engine.h"
#include "core/backend/tensor_transfer.h"
#include "core/config/runtime.h"
#include "core/export/model_card.h"
#include "core/export/runtime_export.h"
#include "core/formats/packing.h"
#include "core/io/compressed_layer.h"
#include "core/pipeline/llm/layer_codec.h"
#include "tests/support/data_loaders.h"
#include "tests/support/fixtures.h"
#include "tests/support/tiny_model.h"

namespace espalier::test {
namespace {

using testing::HasSubstr;
using testing::Not;

bool is_bit_identical(const TensorView& a, const TensorView& b) {
  return get_layout(a) == get_layout(b) && std::ranges::equal(a.bytes, b.bytes);
}

TEST(BitPackingKernel, RoundTripsAnyCountAndBitWidth) {
  at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(1);
  for (int bits = 2; bits <= 8; ++bits) {
    for (std::int64_t count = 0; count < 70; ++count) {
      const TensorView codes = to_view(at::randint(1 << bits, {count}, generator, at::kByte));
      const TensorView packed_codes = pack_bitstream(codes, bits);
      for (std::int64_t bit = 0; bit < 8 * std::ssize(packed_codes.bytes); ++bit) {
        const int expected = bit < count * bits ? codes.as_span<std::uint8_t>()[bit / bits] >> bit % bits & 1 : 0;
        ASSERT_EQ(packed_codes.as_span<std::uint8_t>()[bit / 8] >> bit % 8 & 1, expected) << bits << " bits, " << count;
      }
      ASSERT_TRUE(is_bit_identical(unpack_bitstream(packed_codes, bits, {count}), codes));
    }
  }
}

TEST(QuantParamsKernel, SignedScalesMapGroupExtremeToLowestCode) {
  const at::Tensor weights =
      at::tensor({0.5F, -0.25F, 2.F, -1.F, -4.F, 1.F, 3.5F, 0.F, 0.F, 0.F, 0.F, 0.F}).view({1, 12});
  const WeightQuantParams params = fit_quant_params(
      weights, {.bits = 4, .group_size = 4, .symmetric = true, .format = &get_weight_format("q4_0")}, at::kBFloat16);
  EXPECT_TRUE(params.scales.slice(1, 0, 2).equal(at::tensor({-0.25F, 0.5F}).view({1, 2})));
  EXPECT_TRUE(params.dequantize(params.quantize(weights)).equal(weights));
}

TEST(QuantParamsKernel, Int8EmbeddingErrorIsWithinHalfScale) {
  const at::Tensor weights = at::randn({5, 64}, at::make_generator<at::CPUGeneratorImpl>(1));
  weights[2].zero_();
  const TensorView view = to_view(weights);
  const at::Tensor rounded = to_tensor(decode_weight(
      round_to_format(get_weight_format("q8_0"), "head", get_layout(view), [&] { return to_view(weights); })));
  const auto max_per_group = [](const at::Tensor& matrix) { return matrix.view({-1, 32}).abs().amax(1); };
  EXPECT_TRUE(max_per_group(rounded - weights).le(max_per_group(weights) * 0.501 / 127).all().item<bool>());
}

TEST(RuntimeDefaults, AreAppliedToRecipe) {
  EXPECT_EQ(apply_default_compression({.runtime = Runtime::llama_cpp}).quantization, (QuantScheme{4, 32, true}));
  EXPECT_FALSE(apply_default_compression({.runtime = Runtime::vllm}).sparsity);
  const Recipe sam = apply_default_compression({.runtime = Runtime::onnx}, ModelKind::sam);
  EXPECT_EQ(format_recipe(sam), "Refined W8A8, static");
  EXPECT_FALSE(sam.sam.use_agq);
  EXPECT_EQ(apply_runtime_defaults(sam), sam);
}

TEST(RuntimeDefaults, UnsupportedRecipeIsRejected) {
  const std::vector<std::tuple<Recipe, ModelKind, std::string>> invalid_cases{
      {{.quantization = QuantScheme{3}, .runtime = Runtime::vllm}, ModelKind::language, "4 or 8 bits, not 3"},
      {{.layer_rules = {parse_layer_rule("up_proj=7bits")}, .runtime = Runtime::llama_cpp},
       ModelKind::language,
       "not 7"},
      {{.quantization = QuantScheme{4, 16}, .runtime = Runtime::llama_cpp}, ModelKind::language, "multiple"},
      {{.runtime = Runtime::onnx}, ModelKind::language, "not a target runtime for language models"},
      {{.runtime = Runtime::vllm}, ModelKind::sam, "not a target runtime for Segment Anything"},
      {{.method = Method::ptq4sam_s, .runtime = Runtime::onnx}, ModelKind::sam, "AGQ"},
      {{.runtime = Runtime::onnx, .sam = {.activation_bits = 6}}, ModelKind::sam, "activations of 8 bits"}};
  for (const auto& [recipe, kind, expected_message] : invalid_cases) {
    EXPECT_THAT([&] { validate_settings(apply_default_compression(recipe, kind), kind); },
                throws_input_error(expected_message));
  }
}

TEST(ModelCard, OmitsLocalPathsAndNotes) {
  const RunRecord run{.model = {.name = "/home/me/my *model*"},
                      .recipe = {.calibration = {.source = "/home/me/texts/"}},
                      .name = "private",
                      .notes = "private",
                      .evaluations = {{.data_name = "a|<b>.txt", .metrics = {{&metrics::kPerplexity, {12.5}}}}}};
  const std::string card = make_model_card(run, ExportFormat::packed);
  EXPECT_THAT(card, testing::AllOf(Not(HasSubstr("/home")), Not(HasSubstr("private")), Not(HasSubstr("my ")),
                                   Not(HasSubstr(".txt")), Not(HasSubstr("texts")), HasSubstr("12.500")));
  EXPECT_EQ(replace_format_section(card, ExportFormat::dense), make_model_card(run, ExportFormat::dense));
}

class Export : public testing::Test {
 protected:
  RunRecord compress(const ModelShape& shape, Recipe recipe) {
    source.path = save_random_model(scratch / shape.dtype, shape);
    recipe.calibration = {.source = "calibration", .sample_count = 4, .sequence_length = 32};
    recipe.evaluation.sample_count = 0;
    return engine::compress_model(source, recipe,
                                  make_loader(engine::RunTexts{Corpus{"calibration", {make_random_text(1000, 1)}}}),
                                  project_path, "cpu", {}, {});
  }

  Model export_model(const RunRecord& run, ExportFormat format) const {
    const std::filesystem::path output_directory = scratch / (run.id + std::string(get_format_info(format).name));
    engine::export_run(source, Project::open(project_path), run, format, output_directory, {});
    return Model(output_directory);
  }

  ScratchDirectory scratch;
  ModelSource source{.name = "tiny"};
  std::filesystem::path project_path = scratch / "study.h5";
};

TEST_F(Export, DenseAndPackedMatchEvaluatedWeights) {
  for (const std::string dtype : {"float32", "float16", "bfloat16"}) {
    const RunRecord run = compress(
        {.dtype = dtype}, {.method = Method::sparsegpt,
                           .sparsity = parse_sparsity("0.6"),
                           .quantization = QuantScheme{5},
                           .layer_rules = {parse_layer_rule("q_proj=16bits"), parse_layer_rule("up_proj=0%,3bits")}});
    const Model original(source.path);
    const Model dense = export_model(run, ExportFormat::dense);
    const Model packed = export_model(run, ExportFormat::packed);
    EXPECT_EQ(packed.verify_weights({}), dense.verify_weights({}));
    for (const LayerRecord& layer : run.layers) {
      const at::Tensor evaluated =
          StoredWeights(original, Project::open(project_path), run).load_layer(layer.name, at::kCPU);
      EXPECT_TRUE(is_bit_identical(dense.get_tensor(layer.name + ".weight"), to_view(evaluated)))
          << dtype << layer.name;
    }
  }
}

TEST_F(Export, RejectsCorruptPackedLayer) {
  const RunRecord run =
      compress({}, {.method = Method::sparsegpt, .sparsity = parse_sparsity("0.6"), .quantization = QuantScheme{}});
  const Model model(source.path);
  const CompressedLayer layer = get_compressed_layers(model, Project::open(project_path), run).begin()->second;
  const NamedTensors valid_tensors = plan_packed_layer(layer).produce();
  const auto make_unpack_call = [&](const std::string& suffix, const TensorView& corrupt_tensor) {
    return [&, suffix, corrupt_tensor] {
      NamedTensors tensors = valid_tensors;
      tensors.at(layer.module + suffix) = corrupt_tensor;
      decode_weight(find_packed_layers(tensors, [](const TensorView& part) { return part; }).at(layer.module));
    };
  };
  for (const char* suffix : {".shape", ".bits", ".row_offsets", ".compressed", ".scales", ".zeros", ".dtype"}) {
    EXPECT_THAT(make_unpack_call(suffix, make_i64_tensor({-3, 1 << 30})), throws_input_error("corrupt")) << suffix;
  }
  at::Tensor mask = to_tensor(valid_tensors.at(layer.module + ".bitmask")).clone();
  mask[0].fill_(255);
  EXPECT_THAT(make_unpack_call(".bitmask", to_view(mask)), throws_input_error("does not match"));
}

}  // namespace
}  // namespace espalier::test
