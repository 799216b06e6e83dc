#include <ATen/ATen.h>

#include <algorithm>
#include <random>
#include <ranges>
#include <set>

#include "core/api/internal/recipe_defaults.h"
#include "core/api/internal/run_tokens.h"
#include "core/backend/tensor_transfer.h"
#include "core/common/token_hashes.h"
#include "core/pipeline/llm/fisher.h"
#include "core/pipeline/llm/layer_plan.h"
#include "core/pipeline/llm/token_sequences.h"
#include "tests/support/fixtures.h"
#include "tests/support/tiny_model.h"

namespace espalier::test {
namespace {

class LayerPlanning : public testing::Test {
 protected:
  CompressionPlan make_plan(Recipe recipe, const std::vector<std::string>& rules) const {
    for (const std::string& rule : rules) recipe.layer_rules.push_back(parse_layer_rule(rule));
    return plan_compression(model, resolve_recipe(apply_default_compression(recipe), model, std::nullopt));
  }
  auto make_plan_call(const Recipe& recipe, const std::vector<std::string>& rules) const {
    return [=, this] { make_plan(recipe, rules); };
  }

  ScratchDirectory scratch;
  Model model{save_random_model(scratch / "model", {.block_count = 12})};
};

TEST_F(LayerPlanning, PatternsMatchNameComponentsAndLastRuleWins) {
  const CompressionPlan plan = make_plan({.sparsity = parse_sparsity("0.5"), .quantization = QuantScheme{}},
                                         {"layers.1.*=skip", "down_proj = 0, 8 bits", "*.11.*.q_proj=2:4,16bits"});

  EXPECT_TRUE(plan.get_config("model.layers.1.self_attn.q_proj").is_skipped());
  EXPECT_EQ(plan.get_config("model.layers.10.self_attn.q_proj"),
            (LayerConfig{parse_sparsity("0.5"), QuantScheme{4, 32}}));
  EXPECT_EQ(plan.get_config("model.layers.1.mlp.down_proj"), (LayerConfig{std::nullopt, QuantScheme{8, 32}}));
  EXPECT_EQ(plan.get_config("model.layers.11.self_attn.q_proj"), (LayerConfig{parse_sparsity("2:4"), std::nullopt}));
}

TEST_F(LayerPlanning, RejectsInvalidRules) {
  EXPECT_THAT(make_plan_call({}, {"proj=skip"}), throws_input_error("matches no layer"));
  EXPECT_THAT(make_plan_call({}, {"*=skip"}), throws_input_error("no layer to compress"));
  EXPECT_THAT(make_plan_call({}, {"q_proj=skip,4bits"}), throws_input_error("either skip or"));
  EXPECT_THAT(make_plan_call({}, {"q_proj=9bits"}), throws_input_error("from 2 to 8"));
  EXPECT_THAT(make_plan_call({}, {"down_proj=1:64"}),
              throws_input_error("does not divide down_proj's 160 input features"));
  EXPECT_THAT(make_plan_call({Method::wanda}, {"q_proj=4bits"}), throws_input_error("does not quantize"));
  EXPECT_THAT(make_plan_call({.compensate_layer_rules = true}, {"mlp.*=skip"}),
              throws_input_error("a sparsity >= 100%"));
  EXPECT_THAT(make_plan_call({.sparsity = parse_sparsity("2:4"), .compensate_layer_rules = true}, {}),
              throws_input_error("requires an unstructured"));
  EXPECT_THAT(make_plan_call({.file_size_limit = parse_file_size("1 GB")}, {}), throws_input_error("with no pruning"));
  EXPECT_THAT([] { parse_file_size("150"); }, throws_input_error("150MB"));
}

TEST_F(LayerPlanning, AllocationFollowsSaliencyAndPreservesTotalSparsity) {
  CompressionPlan plan = make_plan({}, {"q_proj=30%"});
  std::vector<at::Tensor> counts;
  for (const PlannedLayer& layer : plan.layers) {
    const at::Tensor weights = at::linspace(0, 1, layer.rows * layer.columns).view({layer.rows, -1});
    counts.push_back(
        compute_saliency_histogram(weights, at::full({layer.rows}, 1.0 + layer.block), at::ones(layer.columns)));
  }
  allocate_sparsity(plan, {.layer_rules = {parse_layer_rule("q_proj=30%")}}, at::stack(counts));

  double excess = 0;
  for (const PlannedLayer& layer : plan.layers) {
    excess += (layer.config.sparsity->fraction - (layer.label == "q_proj" ? 0.3 : 0.5)) *
              static_cast<double>(layer.rows * layer.columns);
  }
  EXPECT_NEAR(excess, 0, 1e-6);
  EXPECT_EQ(plan.layers.front().config.sparsity->fraction, 0.3);
  EXPECT_GT(plan.get_config("model.layers.0.mlp.down_proj").sparsity->fraction, 0.6);
  EXPECT_LT(plan.get_config("model.layers.11.mlp.down_proj").sparsity->fraction, 0.45);
}

TEST_F(LayerPlanning, RecipeFileRoundTripsAndResolvesRelativePaths) {
  Recipe recipe{.file_size_limit = parse_file_size("1.5MiB"),
                .layer_rules = {parse_layer_rule("a*=0,3bits")},
                .compensate_layer_rules = true};
  save_recipe(recipe, scratch / "recipe.json");
  EXPECT_EQ(load_recipe(scratch / "recipe.json"), recipe);
  EXPECT_EQ(recipe.file_size_limit, 1'572'864);

  EXPECT_THAT([&] { save_recipe(recipe, scratch.write("config.json", "{}")); }, throws_input_error("already exists"));

  scratch.write("c4", "a file that merely has a data set's name");
  const std::filesystem::path text = scratch.write("text.txt", "words");
  recipe = load_recipe(
      scratch.write("typed.json", R"({"calibration": {"source": "text.txt"}, "evaluation": {"source": "c4"}})"));
  EXPECT_EQ(recipe.calibration.source, text);
  EXPECT_EQ(recipe.evaluation.source, "c4");
}

/// The tiny model's tokens are bytes, so sequences can be compared as strings.
class TextSequences : public testing::Test {
 protected:
  static std::string to_text(std::span<const TokenId> tokens) { return {tokens.begin(), tokens.end()}; }

  ScratchDirectory scratch;
  Tokenizer tokenizer{save_random_model(scratch / "model")};
};

TEST_F(TextSequences, EvaluationJoinsDocumentsAndDropsRemainder) {
  const Corpus corpus{"notes", {"abcde", "fghi"}};
  const EvaluationText text = make_evaluation_text(tokenizer, corpus, {4}, {}, {});
  EXPECT_EQ(to_text(text.sequences.tokens), "abcde\n\nf");
  EXPECT_EQ(text.total_tokens, 11);
  EXPECT_EQ(make_evaluation_text(tokenizer, corpus, {4, 1}, {}, {}).sequences.get_count(), 1);
  EXPECT_THAT([&] { make_evaluation_text(tokenizer, corpus, {12}, {}, {}); }, throws_input_error("has 11 tokens"));
}

TEST_F(TextSequences, EvaluationExcludesCalibrationData) {
  const TokenSequences calibration{3, {'d', 'e', 'f'}};
  const EvaluationText text = make_evaluation_text(tokenizer, {"notes", {"abcdefghijkl"}}, {4}, {calibration}, {});
  EXPECT_EQ(to_text(text.sequences.tokens), "ijkl");
  EXPECT_EQ(text.name, "notes (less the calibration windows)");
}

TEST_F(TextSequences, CalibrationIsSeededAndExcludesHeldOutSplit) {
  for (const std::size_t document_count : {3, 1500}) {
    Corpus corpus{"notes"};
    for (std::uint32_t seed = 0; seed < document_count; ++seed)
      corpus.documents.push_back(make_random_text(1000, seed));
    const auto sample_calibration = [&](std::uint64_t seed) {
      return make_calibration_text(tokenizer, corpus, 20, 32, seed, {{50, 4}}, {});
    };

    const CalibrationText text = sample_calibration(1);
    EXPECT_EQ(text.sequences.tokens, sample_calibration(1).sequences.tokens);
    EXPECT_NE(text.sequences.tokens, sample_calibration(2).sequences.tokens);
    const std::string held_out = to_text(text.held_out.value().sequences.tokens);
    EXPECT_EQ(held_out, corpus.documents.back().substr(800));
    std::set<std::string> distinct;
    for (int index = 0; index < text.sequences.get_count(); ++index) {
      EXPECT_THAT(held_out, Not(testing::HasSubstr(to_text(text.sequences[index].last(12)))));
      distinct.insert(to_text(text.sequences[index]));
    }
    EXPECT_EQ(distinct.size(), 20);
  }
}

TEST_F(TextSequences, EvaluationExcludesDuplicatesOfCalibrationData) {
  const std::string seen = make_random_text(128, 1);
  const std::string unseen = make_random_text(128, 2);
  const TokenSequences calibration{128, {seen.begin(), seen.end()}};
  const Corpus corpus{"notes", {seen + unseen + seen.substr(70) + make_random_text(70, 3) + seen}};
  EXPECT_EQ(to_text(make_evaluation_text(tokenizer, corpus, {128}, {calibration}, {}).sequences.tokens), unseen);
}

TEST_F(TextSequences, DetectsShuffledOverlapFromTokensAndHashes) {
  Corpus corpus{"records"};
  for (std::uint32_t seed = 0; seed < 64; ++seed) corpus.documents.push_back(make_random_text(62, seed));
  const TokenSequences calibration = make_calibration_text(tokenizer, corpus, 31, 128, 0, {}, {}).sequences;
  std::ranges::shuffle(corpus.documents, std::mt19937(1));
  const TensorView hashes = hash_token_blocks(to_view(to_tensor(calibration)));
  const auto block_hashes = std::ranges::to<std::vector>(hashes.as_span<std::int32_t>());
  for (const CalibrationContent& content : {CalibrationContent{calibration}, CalibrationContent{{}, block_hashes}}) {
    EXPECT_THAT([&] { make_evaluation_text(tokenizer, corpus, {256}, content, {}); },
                throws_input_error("overlaps the calibration data"));
  }
}

TEST_F(TextSequences, BoilerplateDoesNotCountAsOverlap) {
  const auto make_corpus = [](std::uint32_t first_seed) {
    Corpus corpus{"prompts"};
    for (std::uint32_t seed = first_seed; seed < first_seed + 20; ++seed) {
      corpus.documents.push_back("Below is an instruction that describes a task. Answer it: " +
                                 make_random_text(60, seed));
    }
    return corpus;
  };
  const TokenSequences calibration = make_calibration_text(tokenizer, make_corpus(0), 16, 128, 0, {}, {}).sequences;
  EXPECT_EQ(make_evaluation_text(tokenizer, make_corpus(100), {128}, {calibration}, {}).name, "prompts");
}

TEST_F(TextSequences, CalibrationExcludesDuplicatesOfHeldOutSplit) {
  const std::string part = make_random_text(1000, 1);
  const CalibrationText text =
      make_calibration_text(tokenizer, {"notes", {part + part + part}}, 16, 64, 0, {{64, 4}}, {});
  const std::string held_out = to_text(text.held_out.value().sequences.tokens);
  EXPECT_EQ(held_out, part.substr(1000 - 256));
  for (int index = 0; index < text.sequences.get_count(); ++index) {
    EXPECT_THAT(held_out, Not(testing::HasSubstr(to_text(text.sequences[index].first(32)))));
    EXPECT_THAT(held_out, Not(testing::HasSubstr(to_text(text.sequences[index].last(32)))));
  }
}

TEST_F(TextSequences, ShortCalibrationTextReportsRequiredTokenCount) {
  const Corpus corpus{"notes", {make_random_text(64, 0)}};
  EXPECT_EQ(make_calibration_text(tokenizer, corpus, 2, 32, 0, {}, {}).sequences.get_count(), 2);
  EXPECT_THAT([&] { make_calibration_text(tokenizer, corpus, 3, 32, 0, {}, {}); }, throws_input_error("need 96"));
  EXPECT_THAT([&] { make_calibration_text(tokenizer, corpus, 2, 32, 0, {{8}}, {}); },
              throws_input_error("8 more held out"));
}

}  // namespace

}  // namespace espalier::test
