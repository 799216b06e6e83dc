// The compression plan, the metric table and the option table.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <set>

#include "core/config/compression_plan.h"
#include "core/config/evaluation.h"
#include "core/config/recipe_options.h"
#include "tests/support/fixtures.h"

namespace espalier::test {
namespace {

CompressionPlan make_test_plan(Recipe recipe, const std::vector<const char*>& rules) {
  for (const char* rule : rules) recipe.layer_rules.push_back(parse_layer_rule(rule));
  std::vector<PlannedLayer> layers;
  for (const int block : {0, 1}) {
    for (const char* label : {"gate", "up", "down"})
      layers.push_back({fmt::format("layers.{}.{}", block, label), label, block, 8, 192});
  }
  return make_plan(recipe, layers);
}

TEST(Planning, AppliesRulesInOrder) {
  const Recipe recipe{Method::sparsegpt, parse_sparsity("0.5"), QuantScheme{}};
  const CompressionPlan plan =
      make_test_plan(recipe, {"layers.0.*=skip", "up=2:4", "down=0,8bits", "layers.1.up=16bits"});
  EXPECT_EQ(plan.get_config("layers.1.gate"), (LayerConfig{recipe.sparsity, QuantScheme{4, 64}, {}, 128}));
  EXPECT_EQ(plan.get_config("layers.0.gate"), LayerConfig{});
  EXPECT_EQ(plan.get_config("layers.1.up"), LayerConfig{parse_sparsity("2:4")});
  EXPECT_EQ(plan.get_config("layers.1.down"), (LayerConfig{.quant_scheme = QuantScheme{8, 64}}));
  EXPECT_TRUE(plan.embedding.is_skipped() && plan.lm_head.is_skipped());
}

TEST(Planning, SelectsGgufFormatsForLlamaCpp) {
  const CompressionPlan plan =
      make_test_plan(apply_default_compression({.runtime = Runtime::llama_cpp}), {"down=5bits"});
  EXPECT_EQ(plan.get_config("layers.0.up").quant_scheme->get_format().name, "q4_0");
  EXPECT_EQ(plan.get_config("layers.0.down").quant_scheme->get_format().name, "q5_0");
  EXPECT_EQ(plan.embedding.quant_scheme->get_format().name, "q8_0");
  EXPECT_EQ(plan.lm_head, plan.embedding);
}

TEST(Planning, RowsRoundTrip) {
  const Recipe sam_recipe{.quantization = QuantScheme{6, QuantScheme::kPerRow}, .sam = {.activation_bits = 6}};
  for (const CompressionPlan& plan :
       {make_test_plan({Method::sparsegpt, parse_sparsity("0.3")}, {"up=2:4,3bits", "gate=skip"}),
        make_test_plan(apply_default_compression({.runtime = Runtime::llama_cpp}), {}),
        make_test_plan(sam_recipe, {"up=a16"})}) {
    EXPECT_EQ(parse_plan_rows(to_plan_rows(plan)), plan);
  }
}

TEST(Planning, RejectsCorruptRows) {
  const auto parse_with = [](const char* key, const nlohmann::json& value) {
    return [=] {
      nlohmann::json rows = to_plan_rows(make_test_plan({.quantization = QuantScheme{}}, {}));
      rows[0][key] = value;
      parse_plan_rows(rows);
    };
  };
  EXPECT_THAT(parse_with("weight_format", "int1"), throws_input_error("no weight format"));
  EXPECT_THAT(parse_with("group_size", 100), throws_input_error("does not divide"));
  EXPECT_THAT(parse_with("sparsity", 1.5), throws_input_error("below 1"));
}

TEST(Planning, RejectsPruningInFormatWithoutZero) {
  const PlannedLayer layer{.label = "up",
                           .columns = 256,
                           .config = {parse_sparsity("0.5"), make_format_scheme(get_weight_format("q4_k"), {})}};
  EXPECT_THAT(
      [&] { validate_layer_config(layer, {&layer, 1}); },
      throws_input_error("cannot represent zero, so up cannot be pruned. Use one of: q4_0, q5_0, q8_0, q3_k, q6_k"));
}

TEST(Planning, LaterBitsOrFormatReplacesEarlierOne) {
  const CompressionPlan plan = make_test_plan(apply_default_compression({.weight_format = &get_weight_format("nvfp4")}),
                                              {"up=8bits", "down=3bits", "layers.1.*=fp8"});
  EXPECT_EQ(get_format_name(plan.get_config("layers.0.gate")), "nvfp4");
  EXPECT_EQ(get_format_name(plan.get_config("layers.0.up")), "int8");
  EXPECT_EQ(get_format_name(plan.get_config("layers.1.down")), "fp8");
  EXPECT_EQ(parse_plan_rows(to_plan_rows(plan)), plan);
}

TEST(OptionTable, RejectsConflictingFormats) {
  const auto validate_options = [](const std::map<std::string_view, std::string>& options) {
    return [=] {
      Recipe recipe;
      for (const auto& [flag, text] : options) set_recipe_option(recipe, flag, text);
      validate_settings(apply_default_compression(recipe), ModelKind::language);
    };
  };
  EXPECT_THAT(validate_options({{"--bits", "auto"}}), throws_input_error("need a file size"));
  EXPECT_THAT(validate_options({{"--bits", "3"}, {"--weight-format", "q4_k"}}), throws_input_error("q4_k has 4 bits"));
  EXPECT_THAT(validate_options({{"--group-size", "64"}, {"--weight-format", "nvfp4"}}),
              throws_input_error("own group size"));
  EXPECT_THAT(validate_options({{"--target", "vllm"}, {"--weight-format", "q4_k"}}),
              throws_input_error("int4, int8, nvfp4, mxfp4, fp8"));
  EXPECT_THAT(validate_options({{"--target", "llama.cpp"}, {"--layers", "up=fp8"}}),
              throws_input_error("no weight format fp8"));
  EXPECT_THAT(validate_options({{"--activation-format", "nvfp4"}}), throws_input_error("int8 or fp8"));
  EXPECT_THAT(validate_options({{"--method", "imported"}}), throws_input_error("imported"));
}

TEST(OptionTable, AutomaticBitsRoundTrip) {
  const Recipe recipe = apply_default_compression({.file_size_limit = 1000, .runtime = Runtime::vllm});
  EXPECT_EQ(nlohmann::json(recipe)["quantization"]["bits"], "auto");
  EXPECT_EQ(nlohmann::json(recipe).get<Recipe>(), recipe);
  EXPECT_TRUE(std::ranges::contains_subrange(to_arguments(recipe), std::vector<std::string>{"--bits", "auto"}));
}

TEST(MetricTable, EveryPartOfEveryMetricRoundTripsUnderItsOwnKey) {
  for (const EvaluationKind kind : {EvaluationKind::text, EvaluationKind::images}) {
    Evaluation evaluation{.kind = kind, .data_name = "data", .sample_count = 3};
    double number = 0;
    const auto make_part = [&](std::string_view key) { return key.empty() ? std::nullopt : std::optional(++number); };
    for (const MetricInfo* metric : get_metrics(kind)) {
      evaluation.metrics[metric] = {++number, make_part(metric->error_key), make_part(metric->reference_key),
                                    make_part(metric->tail_key)};
    }
    EXPECT_EQ(nlohmann::json(evaluation).get<Evaluation>(), evaluation);
  }
}

TEST(MetricTable, MissingKeyMeansNotMeasured) {
  nlohmann::json row = Evaluation{.metrics = {{&metrics::kPerplexity, {20}}, {&metrics::kKl, {1}}}};
  EXPECT_TRUE(row.at("top1_agreement").is_null());
  row.erase("kl");
  EXPECT_THAT(row.get<Evaluation>().metrics, testing::ElementsAre(testing::Key(&metrics::kPerplexity)));
}

TEST(OptionTable, EveryFlagChangesRecipeAndRoundTrips) {
  const std::map<std::string_view, std::string> texts{
      {"--method", "wanda"},       {"--sparsity", "2:4"},          {"--size", "5000B"},
      {"--target", "vllm"},        {"--layers", "up=skip"},        {"--expert-sparsity", "0.25"},
      {"--weight-format", "q4_k"}, {"--embedding-format", "q6_k"}, {"--activation-format", "fp8"}};
  std::set<std::string> distinct_recipes{nlohmann::json(Recipe{}).dump()};
  for (const CommandLineOption& option : list_recipe_options()) {
    const std::string text = texts.contains(option.flag) ? texts.at(option.flag) : "7";
    Recipe recipe;
    set_recipe_option(recipe, option.flag, text);
    EXPECT_TRUE(distinct_recipes.insert(nlohmann::json(recipe).dump()).second) << option.flag;
    EXPECT_TRUE(nlohmann::json(recipe).get<Recipe>() == recipe) << option.flag;

    std::vector expected{std::string(option.flag)};
    if (option.arity != OptionArity::flag) expected.push_back(text);
    EXPECT_TRUE(std::ranges::contains_subrange(to_arguments(recipe), expected)) << option.flag;
  }
}

TEST(OptionTable, ErrorsNameOptionAndValue) {
  const auto set_option = [](const char* flag, const char* text) {
    return [=] {
      Recipe recipe;
      set_recipe_option(recipe, flag, text);
      validate_option_ranges(recipe);
    };
  };
  EXPECT_THAT(set_option("--samples", "many"), throws_input_error("--samples must be an integer, not \"many\""));
  EXPECT_THAT(set_option("--seed", "-1"), throws_input_error("--seed must be a non-negative integer"));
  EXPECT_THAT(set_option("--damping", "nan"), throws_input_error("damping must be from 0 to 100, not nan"));
  EXPECT_THAT(set_option("--bits", "9"), throws_input_error("bits must be from 2 to 8, not 9"));
}

}  // namespace
}  // namespace espalier::test
