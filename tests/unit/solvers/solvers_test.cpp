#include <random>
#include <ranges>
#include "core/evaluation/self_test.h"

#include "core/backend/tensor_transfer.h"
#include "core/io/native_layer.h"
#include "core/kernels/obs_kernel.h"
#include "core/pipeline/llm/layer_codec.h"
#include "core/solvers/knapsack.h"
#include "core/solvers/methods.h"
#include "core/solvers/obs.h"
#include "core/solvers/pruning_masks.h"
#include "core/solvers/refined.h"
#include "tests/support/device_fixture.h"

namespace espalier::test {
namespace {

class ObsKernel : public DeviceTest {
 protected:
  /// One decision that differs in fp32 changes the rest of its row, so up to two rows may mismatch.
  void expect_matches_naive_obs(std::int64_t rows, std::int64_t columns, ObsConfig plan,
                                const std::optional<QuantScheme>& quantization = {}, bool act_order = false) {
    const at::NoTF32Guard full_precision;
    const at::Tensor weights = randn({rows, columns});
    const at::Tensor hessian = make_random_hessian(columns);
    const at::Tensor order = act_order ? hessian.diagonal().argsort(0, true) : at::Tensor();
    plan.layer_row_counts = {rows};
    if (quantization) plan.quant_params = fit_quant_params(weights, *quantization, plan.model_dtype);

    const ObsResult actual = run_obs_update(backend, weights, at::ones_like(weights),
                                            factorize_hessian(backend, hessian, 0.01, order), plan);
    const at::Tensor damped =
        to_cpu_double(hessian) + 0.01 * to_cpu_double(hessian).diagonal().mean() * at::eye(columns, at::kDouble);
    const ObsResult expected =
        run_naive_obs(to_cpu_double(weights), damped, act_order ? order.cpu() : at::arange(columns), plan);

    const auto rows_close = [](const at::Tensor& a, const at::Tensor& b) {
      return ((to_cpu_double(a) - b).abs() < 2e-3).all(1);
    };
    const at::Tensor matching = rows_close(actual.weights, expected.weights) &
                                rows_close(actual.keep_mask, expected.keep_mask) &
                                rows_close(actual.errors, expected.errors);
    EXPECT_GE(count_true(matching), rows - 2);
  }
};
RUN_ON_EACH_DEVICE(ObsKernel);

TEST_P(ObsKernel, UnstructuredPruningMatchesNaiveObs) {
  for (const int mask_block : {1, 20, 128, 200, 4096}) {
    SCOPED_TRACE(mask_block);
    expect_matches_naive_obs(37, 300, {.sparsity = parse_sparsity("0.6"), .mask_block_size = mask_block});
  }
}

TEST_P(ObsKernel, SemiStructuredPruningMatchesNaiveObs) {
  for (const char* pattern : {"2:4", "4:8", "1:3", "7:12", "1:2", "100:144"}) {
    SCOPED_TRACE(pattern);
    expect_matches_naive_obs(70, 288, {.sparsity = parse_sparsity(pattern)});
  }
}

TEST_P(ObsKernel, QuantizationMatchesNaiveObs) {
  expect_matches_naive_obs(37, 288, {}, QuantScheme{4, 32, false}, /*act_order=*/true);
  expect_matches_naive_obs(37, 141, {}, QuantScheme{2, QuantScheme::kPerRow, true}, /*act_order=*/true);
  expect_matches_naive_obs(37, 160, {.model_dtype = at::kBFloat16}, QuantScheme{6, 32, false}, /*act_order=*/true);
  expect_matches_naive_obs(37, 160, {.model_dtype = at::kHalf}, QuantScheme{5, 16, true});
}

TEST_P(ObsKernel, JointPruningAndQuantizationMatchesNaiveObs) {
  expect_matches_naive_obs(37, 288, {.sparsity = parse_sparsity("0.5")}, QuantScheme{4, 96, false});
  expect_matches_naive_obs(37, 288, {.sparsity = parse_sparsity("2:4")}, QuantScheme{3, 32, true});
}

TEST_P(ObsKernel, CholeskyFactorInvertsDampedHessian) {
  for (const int size : {1, 50, 300}) {
    const at::Tensor hessian = make_random_hessian(size);
    const at::Tensor damped =
        to_cpu_double(hessian) + 0.1 * to_cpu_double(hessian).diagonal().mean() * at::eye(size, at::kDouble);
    EXPECT_LT(compute_relative_difference(compute_inverse(backend, factorize_hessian(backend, hessian, 0.1)),
                                          at::linalg_inv(damped)),
              6e-3);
  }
}

TEST_P(ObsKernel, PrunesLowestScoresAndBreaksTiesByIndex) {
  for (int iteration = 0; iteration < 20; ++iteration) {
    const int line_count = random_int(1, 200);
    const int length = iteration == 0 ? 5000 : random_int(1, 300);
    const at::Tensor noise = randn({line_count, length + 2});
    const at::Tensor scores = (iteration % 2 == 0 ? noise : (noise * (iteration % 3)).round()).slice(1, 2);
    const at::Tensor weights = randn({line_count}).round().exp2();
    const at::Tensor keep = (randn({line_count, length + 2}) > -1.5).to(at::kFloat).slice(1, 2);
    const int count = iteration == 1 ? line_count * length : random_int(1, line_count * length);

    const at::Tensor ranking = at::where(keep > 0, scores.abs() * weights.unsqueeze(1), -1).flatten().argsort(true, 0);
    const at::Tensor expected = keep.flatten().index_fill(0, ranking.slice(0, 0, count), 0);
    prune_lowest(backend, scores, weights, count, keep);
    EXPECT_TRUE(keep.flatten().equal(expected)) << line_count << " x " << length << ", " << count;
  }
}

TEST(ObsLaneKernel, CudaSourceMatchesNaiveObsOnCpu) {
  constexpr int kRows = 5;
  constexpr int kWidth = 36;
  const at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(3);
  const at::Tensor original = at::randn({kRows, kWidth}, generator);
  const at::Tensor inputs = at::randn({100, kWidth}, generator, at::kDouble);
  const at::Tensor hessian = inputs.t().mm(inputs);
  const ObsConfig plan{.sparsity = parse_sparsity("2:4"),
                       .quant_params = fit_quant_params(original, {4, 12, false}, at::kFloat)};

  const at::Tensor factor = at::linalg_cholesky(at::linalg_inv(hessian), /*upper=*/true).to(at::kFloat);
  const at::Tensor padded = at::constant_pad_nd(factor, {0, kernels::kObsTileWidth}).contiguous();
  const at::Tensor weights = original.t().contiguous();
  const at::Tensor keep = at::ones_like(weights);
  const at::Tensor errors = at::empty_like(weights);
  const at::Tensor codes = at::empty_like(weights);
  const at::Tensor scales = plan.quant_params->scales.t().contiguous();
  const at::Tensor zeros = plan.quant_params->zero_points.t().contiguous();
  const at::Tensor groups = at::arange(kWidth).floor_divide(12);
  const kernels::ObsBlock block{.row_count = kRows,
                                .column_count = kWidth,
                                .weights = weights.data_ptr<float>(),
                                .keep_mask = keep.data_ptr<float>(),
                                .errors = errors.data_ptr<float>(),
                                .inverse_factor = padded.data_ptr<float>(),
                                .inverse_factor_stride = kWidth + kernels::kObsTileWidth,
                                .pruned_count = 2,
                                .group_size = 4,
                                .codes = codes.data_ptr<float>(),
                                .scales = scales.data_ptr<float>(),
                                .zero_points = zeros.data_ptr<float>(),
                                .group_indices = groups.data_ptr<std::int64_t>(),
                                .max_code = 15};
  for (int thread = 0; thread < kRows; ++thread)
    kernels::obs_update_lane<float>(block, thread, {block.errors + thread, kRows});

  const ObsResult expected = run_naive_obs(to_cpu_double(original), hessian, at::arange(kWidth), plan);
  EXPECT_LT(compute_relative_difference(weights.t(), expected.weights), 1e-5);
  EXPECT_LT(compute_relative_difference(errors.t(), expected.errors), 1e-5);
  EXPECT_TRUE(plan.quant_params->dequantize(codes.t()).equal(weights.t()));
}

constexpr std::array kPruningMethods{Method::refined, Method::sparsegpt, Method::wanda, Method::magnitude};
constexpr std::array kModelDtypes{at::kFloat, at::kHalf, at::kBFloat16};

Recipe make_pruning_recipe(Method method, std::string_view sparsity) {
  return {.method = method, .sparsity = parse_sparsity(sparsity)};
}
Recipe make_quantization_recipe(Method method, int bits, int group_size = 16) {
  return {.method = method, .quantization = QuantScheme{bits, group_size}};
}

class SolverKernel : public DeviceTest {
 protected:
  /// Two layers with very different weight magnitudes, and a zero error-input covariance.
  SolverProblem make_random_problem(std::int64_t columns, at::ScalarType type = at::kFloat) {
    SolverProblem problem{.hessian = make_random_hessian(columns), .token_count = std::int64_t{1} << 40};
    std::vector<at::Tensor> weights;
    for (const double size : {1.0, 0.05}) {
      const int rows = random_int(1, 40);
      const at::Tensor covariance = make_random_hessian(rows);
      problem.layers.push_back(
          {rows,
           {},
           {covariance.diagonal(),
            {compute_inverse_fisher_block(backend, covariance, static_cast<double>(problem.token_count))}}});
      weights.push_back(randn({rows, columns}) * size);
    }
    problem.weights = at::cat(weights).to(type);
    problem.error_input_covariance = at::zeros_like(problem.weights, at::kFloat);
    return problem;
  }

  /// Applies the recipe's configuration to every layer, and concatenates the solutions.
  LayerSolution solve_all(SolverProblem problem, const Recipe& recipe) const {
    for (SolverLayer& layer : problem.layers) layer.config = {recipe.sparsity, recipe.quantization};
    const std::vector<LayerSolution> parts = solve_layers(backend, problem, recipe);
    const auto concatenate = [&](const auto& member) {
      std::vector<at::Tensor> tensors;
      tensors.reserve(parts.size());
      for (const LayerSolution& part : parts) tensors.push_back(std::invoke(member, part));
      return at::cat(tensors);
    };
    LayerSolution combined{.weights = concatenate(&LayerSolution::weights),
                           .keep_mask = concatenate(&LayerSolution::keep_mask),
                           .error_map = concatenate(&LayerSolution::error_map),
                           .damping = parts[0].damping};
    if (recipe.quantization && !recipe.quantization->get_format().has_levels()) {
      combined.quant_params = {concatenate([](const LayerSolution& part) { return part.quant_params->scales; }),
                               concatenate([](const LayerSolution& part) { return part.quant_params->zero_points; }),
                               parts[0].quant_params->bits};
      combined.codes = concatenate(&LayerSolution::codes);
    }
    return combined;
  }

  static double compute_output_error(const SolverProblem& problem, const LayerSolution& solution, double damping = 0) {
    const at::Tensor weight_delta = to_cpu_double(problem.weights) - to_cpu_double(solution.weights);
    const at::Tensor hessian = to_cpu_double(problem.hessian);
    return ((weight_delta.mm(hessian) + weight_delta * damping * hessian.diagonal().mean()) * weight_delta)
        .sum()
        .item<double>();
  }
  double compute_output_error(const SolverProblem& problem, const Recipe& recipe) const {
    return compute_output_error(problem, solve_all(problem, recipe));
  }
};
RUN_ON_EACH_DEVICE(SolverKernel);

TEST_P(SolverKernel, SparsityIsExactPerLayerWithTies) {
  for (int iteration = 0; iteration < 18; ++iteration) {
    SolverProblem problem = make_random_problem(random_int(1, 300));
    if (iteration >= 10) {
      problem.weights.sign_();
      problem.hessian = at::eye(problem.weights.size(1), backend.get_float_options());
    }
    Recipe recipe = make_pruning_recipe(kPruningMethods[iteration % 4], fmt::format("{}%", random_int(1, 99)));
    recipe.mask_block_size = random_int(1, 200);
    for (const at::Tensor& layer :
         solve_all(problem, recipe)
             .weights.split_with_sizes({problem.layers[0].row_count, problem.layers[1].row_count})) {
      EXPECT_EQ(count_true(layer == 0), std::llround(recipe.sparsity->fraction * static_cast<double>(layer.numel())));
    }
  }
}

TEST_P(SolverKernel, EveryGroupHasExactlyNZeros) {
  for (int iteration = 0; iteration < 18; ++iteration) {
    const int group = random_int(2, 24);
    const int pruned = random_int(1, group - 1);
    const SolverProblem problem =
        make_random_problem(std::int64_t{group} * random_int(1, 20), kModelDtypes[iteration / 6]);
    const LayerSolution solution =
        solve_all(problem, make_pruning_recipe(kPruningMethods[iteration % 4], fmt::format("{}:{}", pruned, group)));
    EXPECT_TRUE(((solution.weights.view({-1, group}) == 0).sum(1) == pruned).all().item<bool>())
        << pruned << ":" << group;
  }
}

TEST_P(SolverKernel, QuantizedWeightsAreRepresentableInEveryFormat) {
  for (int iteration = 0; iteration < 21; ++iteration) {
    const at::ScalarType type = kModelDtypes[iteration / 7];
    const SolverProblem problem = make_random_problem(std::int64_t{16} * random_int(1, 12), type);
    Recipe recipe = iteration % 3 == 0 ? make_pruning_recipe(Method::sparsegpt, "0.5")
                                       : Recipe{iteration % 3 == 1 ? Method::gptq : Method::rtn};
    if (iteration % 2 == 0) recipe.method = Method::refined;
    recipe.quantization = {2 + iteration % 7, random_int(0, 1) * 16, random_int(0, 1) == 1};
    const LayerSolution solution = solve_all(problem, recipe);

    const WeightQuantParams& params = solution.quant_params.value();
    const std::int64_t size = problem.weights.size(1) / params.scales.size(1);
    const at::Tensor values =
        (solution.codes - params.zero_points.repeat_interleave(size, 1)) * params.scales.repeat_interleave(size, 1);
    EXPECT_TRUE(solution.weights.equal(values.to(type)));
    EXPECT_TRUE(solution.codes.equal(solution.codes.round().clamp(0, (1 << recipe.quantization->bits) - 1)));
    EXPECT_TRUE(params.scales.equal(params.scales.to(at::kHalf).to(type).to(at::kFloat)));
    EXPECT_EQ(count_true((solution.keep_mask == 0) & (solution.weights != 0)), 0);
    if (recipe.quantization->symmetric) {
      EXPECT_EQ(count_true(params.zero_points != 1 << (params.bits - 1)), 0);
    }
  }
}

TEST_P(SolverKernel, EveryMethodSolvesOnTheStoredLevelsOfEveryFormat) {
  SolverProblem problem = make_random_problem(512);
  // A row of zeros, and groups that are constant or tiny, must not give a scale of zero.
  problem.weights[0].zero_();
  problem.weights[1].slice(0, 0, 64).fill_(0.5);
  problem.weights[1].slice(0, 64, 96).mul_(1e-20);
  for (const WeightFormat& format : get_weight_formats()) {
    if (!format.has_levels()) continue;
    std::map<Method, double> errors;
    for (const Method method : {Method::rtn, Method::gptq, Method::refined}) {
      for (SolverLayer& layer : problem.layers) layer.config.quant_scheme = make_format_scheme(format, {});
      const std::vector<LayerSolution> solutions = solve_layers(backend, problem, {method});
      for (const LayerSolution& solution : solutions) {
        std::map<std::string, at::Tensor> encoded;
        encode_codes(solution, encoded);
        NamedTensors stored_tensors;
        for (const auto& [name, tensor] : encoded) stored_tensors[name] = to_view(tensor);
        const QuantizedMatrix matrix(format, stored_tensors, solution.weights.size(0), 512, "layer");
        const NamedTensors unpacked = native::unpack_matrix(format, native::pack_matrix(format, matrix), 512);
        EXPECT_TRUE(decode_codes(unpacked, format, at::kFloat, backend.device).weights.equal(solution.weights))
            << format.name;
      }
      if (format.scale_fit == ScaleFit::e4m3) {
        EXPECT_TRUE(solutions[0].quant_params->super_scales[0].equal(solutions[1].quant_params->super_scales[0]));
      }
      errors[method] =
          compute_output_error(problem, {.weights = at::cat({solutions[0].weights, solutions[1].weights})});
    }
    EXPECT_LT(errors[Method::gptq], 0.8 * errors[Method::rtn]) << format.name;
    EXPECT_LT(errors[Method::refined], 0.8 * errors[Method::rtn]) << format.name;
  }
}

TEST_P(SolverKernel, FormatsWithZeroKeepThePruningMask) {
  const SolverProblem problem = make_random_problem(256);
  for (const char* name : {"q3_k", "q6_k", "nvfp4", "mxfp4", "fp8"}) {
    for (const Method method : {Method::sparsegpt, Method::refined}) {
      const LayerSolution solution =
          solve_all(problem, {method, parse_sparsity("2:4"), make_format_scheme(get_weight_format(name), {})});
      EXPECT_EQ(count_true(solution.keep_mask == 0), solution.weights.numel() / 2) << name;
      EXPECT_EQ(count_true((solution.keep_mask == 0) & (solution.weights != 0)), 0) << name;
    }
  }
}

TEST(Knapsack, MatchesExhaustiveSearch) {
  std::mt19937 random(1);
  std::vector<std::vector<KnapsackOption>> items(6, std::vector<KnapsackOption>(4));
  for (KnapsackOption& option : items | std::views::join)
    option = {static_cast<std::int64_t>(random() % 300), static_cast<double>(random() % 1000)};
  const auto sum_options = [&](const auto& get_choice) {
    KnapsackOption total;
    for (std::size_t item = 0; item < items.size(); ++item)
      total = {total.bytes + items[item][get_choice(item)].bytes, total.loss + items[item][get_choice(item)].loss};
    return total;
  };
  const KnapsackFrontier frontier(items);
  const std::span<const KnapsackOption> totals = frontier.get_totals();
  for (std::size_t index = 0; index < totals.size(); ++index) {
    const KnapsackOption total =
        sum_options([choices = frontier.get_choices(index)](std::size_t item) { return choices[item]; });
    EXPECT_EQ(std::pair(total.bytes, total.loss), std::pair(totals[index].bytes, totals[index].loss));
  }
  for (int combination = 0; combination < 1 << 12; ++combination) {
    const KnapsackOption total = sum_options([=](std::size_t item) { return combination >> (2 * item) & 3; });
    const auto end = std::ranges::upper_bound(totals, total.bytes, {}, &KnapsackOption::bytes);
    ASSERT_NE(end, totals.begin());
    ASSERT_LE(std::prev(end)->loss, total.loss);
  }
}

TEST_P(SolverKernel, ErrorHeatmapSumsToDampedOutputError) {
  Recipe joint = make_pruning_recipe(Method::sparsegpt, "2:4");
  joint.quantization = {4, 16};
  for (const Recipe& recipe : {make_pruning_recipe(Method::sparsegpt, "0.5"), make_pruning_recipe(Method::wanda, "0.3"),
                               joint, make_pruning_recipe(Method::magnitude, "4:8"),
                               make_quantization_recipe(Method::gptq, 8), make_quantization_recipe(Method::rtn, 3)}) {
    const SolverProblem problem = make_random_problem(272, at::kBFloat16);
    const LayerSolution solution = solve_all(problem, recipe);
    EXPECT_NEAR(solution.error_map.sum().item<double>() / compute_output_error(problem, solution, recipe.damping), 1,
                2e-3)
        << format_recipe(recipe);
  }
}

TEST_P(SolverKernel, BaselinesMatchDefinitions) {
  const at::Tensor weights = at::tensor({1.F, -2.F, 3.F, 4.F, 10.F, 20.F, -30.F, 40.F}).view({2, 4}).to(backend.device);
  const SolverProblem problem{weights, {{2}}, at::tensor({100.F, 1.F, 1.F, 1.F}).diag().to(backend.device)};
  const auto solve_weights = [&](const Recipe& recipe) { return solve_all(problem, recipe).weights.cpu().flatten(); };
  EXPECT_TRUE(solve_weights(make_pruning_recipe(Method::magnitude, "0.5"))
                  .equal(at::tensor({0.F, 0.F, 0.F, 0.F, 10.F, 20.F, -30.F, 40.F})));
  EXPECT_TRUE(solve_weights(make_pruning_recipe(Method::wanda, "0.5"))
                  .equal(at::tensor({1.F, 0.F, 0.F, 4.F, 10.F, 0.F, 0.F, 40.F})));
  // 1.5 weights per row: two are pruned in the first row, and one in the second.
  EXPECT_TRUE(solve_weights(make_pruning_recipe(Method::wanda, "0.375"))
                  .equal(at::tensor({1.F, 0.F, 0.F, 4.F, 10.F, 0.F, -30.F, 40.F})));
  EXPECT_TRUE(solve_weights(make_quantization_recipe(Method::rtn, 2, 4))
                  .slice(0, 0, 4)
                  .equal(at::tensor({0.F, -2.F, 4.F, 4.F})));
}

TEST_P(SolverKernel, SingularHessianRaisesDampingAndOutperformsBaselines) {
  SolverProblem problem = make_random_problem(160);
  const at::Tensor inputs = to_cpu_double(randn({10, 160}));
  inputs.select(1, 3).zero_();
  inputs.select(1, 4).copy_(inputs.select(1, 5));
  problem.hessian = inputs.t().mm(inputs).to(backend.get_float_options());

  for (auto [recipe, baseline] :
       {std::pair{make_pruning_recipe(Method::sparsegpt, "0.5"), make_pruning_recipe(Method::magnitude, "0.5")},
        {make_quantization_recipe(Method::gptq, 4), make_quantization_recipe(Method::rtn, 4)}}) {
    recipe.damping = 0;
    const LayerSolution solution = solve_all(problem, recipe);
    EXPECT_GT(solution.damping, 0);
    EXPECT_LT(compute_output_error(problem, solution), compute_output_error(problem, baseline));
  }
  EXPECT_LT(compute_output_error(problem, make_pruning_recipe(Method::refined, "0.5")),
            compute_output_error(problem, make_pruning_recipe(Method::magnitude, "0.5")));
  EXPECT_LT(compute_output_error(problem, make_quantization_recipe(Method::refined, 4)),
            compute_output_error(problem, make_quantization_recipe(Method::rtn, 4)));
  const at::Tensor pruned = solve_all(problem, make_pruning_recipe(Method::sparsegpt, "0.5")).weights;
  EXPECT_EQ(2 * pruned.count_nonzero().item<std::int64_t>(), pruned.numel()) << "a dead channel counts as pruned";
  EXPECT_TRUE(solve_all(problem, make_quantization_recipe(Method::gptq, 4))
                  .weights.select(1, 3)
                  .equal(solve_all(problem, make_quantization_recipe(Method::rtn, 4)).weights.select(1, 3)))
      << "a dead channel is quantized by RTN, not zeroed";
}

TEST_P(SolverKernel, RefinedCompensatesActivationErrorAndReportsDampedError) {
  SolverProblem problem = make_random_problem(96);
  const LayerSolution baseline_solution = solve_all(problem, make_pruning_recipe(Method::refined, "0.5"));
  const at::Tensor weight_delta = to_cpu_double(problem.weights - baseline_solution.weights);
  const at::Tensor damped = to_cpu_double(problem.hessian + 0.01 * problem.hessian.diagonal().diag());
  EXPECT_NEAR(
      baseline_solution.error_map.sum().item<double>() / (weight_delta.mm(damped) * weight_delta).sum().item<double>(),
      1, 2e-3);

  // At 8 bits the solution approximates the target weights W + C (H + lambda diag H)^-1, C = error-input covariance.
  problem.error_input_covariance = (problem.weights * randn(problem.weights.sizes())).mm(problem.hessian);
  const at::Tensor target_weights =
      to_cpu_double(problem.weights) +
      to_cpu_double(problem.error_input_covariance).mm(at::linalg_inv(damped + damped.diagonal().diag()));
  EXPECT_LT(compute_relative_difference(solve_all(problem, make_quantization_recipe(Method::refined, 8)).weights,
                                        target_weights),
            0.02);
  EXPECT_GT(compute_relative_difference(problem.weights, target_weights), 0.2);
}

TEST_P(SolverKernel, RefinedCompensatesAcrossCorrelatedRows) {
  const at::Tensor gradients = randn({400, 8}).mm(randn({8, 48})) + randn({400, 48}) / 2;
  const at::Tensor covariance = gradients.t().mm(gradients);
  SolverProblem problem = make_random_problem(128);
  problem.weights = randn({48, 128});
  problem.error_input_covariance = at::zeros_like(problem.weights);
  for (const Recipe& recipe : {make_pruning_recipe(Method::refined, "0.5"), make_pruning_recipe(Method::refined, "2:4"),
                               make_quantization_recipe(Method::refined, 3)}) {
    const auto compute_loss = [&](const std::vector<at::Tensor>& inverse_fisher_blocks) {
      problem.layers = {{48, {}, {covariance.diagonal(), inverse_fisher_blocks}}};
      const at::Tensor weight_delta = to_cpu_double(problem.weights - solve_all(problem, recipe).weights);
      return (to_cpu_double(covariance).mm(weight_delta).mm(to_cpu_double(problem.hessian)) * weight_delta)
          .sum()
          .item<double>();
    };
    EXPECT_LT(compute_loss({compute_inverse_fisher_block(backend, covariance, problem.token_count)}),
              0.7 * compute_loss({}))
        << format_recipe(recipe);
  }
}

TEST_P(SolverKernel, PreservesExistingZeros) {
  SolverProblem problem = make_random_problem(96, at::kHalf);
  problem.weights.mul_(randn(problem.weights.sizes()) > -0.6)[0].zero_();
  for (const at::Tensor& hessian : {problem.hessian, at::zeros_like(problem.hessian)}) {
    problem.hessian = hessian;
    for (const Recipe& recipe :
         {make_quantization_recipe(Method::gptq, 3), make_quantization_recipe(Method::rtn, 3),
          make_quantization_recipe(Method::refined, 3), make_pruning_recipe(Method::refined, "0.6"),
          make_pruning_recipe(Method::sparsegpt, "0.6"), make_pruning_recipe(Method::sparsegpt, "2:4")}) {
      const LayerSolution solution = solve_all(problem, recipe);
      EXPECT_EQ(count_true((problem.weights == 0) & (solution.weights != 0)), 0) << format_recipe(recipe);
      EXPECT_TRUE(solution.weights.isfinite().all().item<bool>());
    }
  }
}

}  // namespace

}  // namespace espalier::test
