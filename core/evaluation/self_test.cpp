#include "core/evaluation/self_test.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <functional>

#include "core/backend/kernel_launch.h"
#include "core/backend/matmul.h"
#include "core/config/compression_plan.h"
#include "core/evaluation/integer_agq.h"
#include "core/models/llm/attention.h"
#include "core/models/llm/layers.h"
#include "core/models/sam/attention.h"
#include "core/quantization/scale_search.h"
#include "core/solvers/obs.h"
#include "core/solvers/pruning_masks.h"

namespace espalier {
namespace {

constexpr std::int64_t kRows = 200;
constexpr std::int64_t kColumns = 384;
/// Relative error attributable to bfloat16 rounding.
constexpr double kRoundingTolerance = 0.01;

/// Random matrices shared by a kernel and its reference implementation.
struct TestInputs {
  Backend backend;
  at::Tensor weights;
  at::Tensor inputs;
  at::Tensor hessian;

  TestInputs to_backend(const Backend& other) const {
    return {other, weights.to(other.device), inputs.to(other.device), hessian.to(other.device)};
  }
};

TestInputs make_test_inputs() {
  const at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(0);
  const at::Tensor inputs = at::randn({1024, kColumns}, generator) + at::randn({1024, 1}, generator);
  return {{}, at::randn({kRows, kColumns}, generator), inputs, inputs.t().mm(inputs)};
}

at::Tensor compute_mask(const TestInputs& test_inputs, const Sparsity& sparsity) {
  at::Tensor keep = at::ones_like(test_inputs.weights);
  prune_lowest(test_inputs.backend, test_inputs.weights, sparsity, keep);
  return keep;
}

at::Tensor compute_mask_by_sorting(const at::Tensor& weights, const Sparsity& sparsity) {
  const at::Tensor groups = weights.abs().view({-1, sparsity.is_structured() ? sparsity.group_size : weights.numel()});
  const at::Tensor ranks = groups.argsort(/*stable=*/true, 1).argsort(/*stable=*/true, 1);
  return (ranks >= std::llround(sparsity.fraction * static_cast<double>(groups.size(1)))).view(weights.sizes());
}

/// One mask or rounding decision flipped by floating-point error changes the rest of its row, so the OBS update is
/// compared by its reconstruction error and not by its weights.
at::Tensor compute_obs_error(const TestInputs& test_inputs, const Sparsity& sparsity, std::optional<QuantScheme> scheme,
                             bool is_reference) {
  constexpr double kDamping = 0.01;
  ObsConfig plan{.sparsity = sparsity, .layer_row_counts = {kRows}};
  if (scheme) plan.quant_params = fit_quant_params(test_inputs.weights, *scheme, at::kFloat);
  at::Tensor solved;
  if (is_reference) {
    const at::Tensor damped_hessian = test_inputs.hessian.to(at::kDouble);
    damped_hessian.diagonal().add_(kDamping * damped_hessian.diagonal().mean());
    solved = run_naive_obs(test_inputs.weights.to(at::kDouble), damped_hessian, at::arange(kColumns), plan)
                 .weights.to(at::kFloat);
  } else {
    const CholeskyFactor factor = factorize_hessian(test_inputs.backend, test_inputs.hessian, kDamping);
    solved = run_obs_update(test_inputs.backend, test_inputs.weights, at::ones_like(test_inputs.weights), factor, plan)
                 .weights;
  }
  const at::Tensor delta = test_inputs.weights - solved;
  return (delta.mm(test_inputs.hessian) * delta).sum();
}

/// The nearest level of `format` to each of `values`, by comparing with all of them.
at::Tensor round_by_comparison(const at::Tensor& values, const WeightFormat& format) {
  const at::Tensor levels = at::tensor(list_sorted_levels(format));
  return levels.take((values.unsqueeze(-1) - levels).abs_().argmin(-1));
}

/// With a diagonal Hessian, the OBS update rounds to nearest, as a full `SoftProjection` does.
at::Tensor round_with_kernels(const TestInputs& test_inputs, const WeightFormat& format) {
  const at::Tensor values = (3 * test_inputs.weights).contiguous();
  const at::Tensor ones = at::ones_like(values);
  const at::Tensor zeros = at::zeros_like(values);
  const at::Tensor projected = at::empty_like(values);
  launch_kernel(test_inputs.backend,
                kernels::SoftProjection{make_level_set(format), 1, values.numel(), values.const_data_ptr<float>(),
                                        ones.const_data_ptr<float>(), zeros.const_data_ptr<float>(),
                                        projected.data_ptr<float>()});
  const CholeskyFactor factor{at::eye(kColumns, values.options())};
  const ObsConfig config{.quant_params = WeightQuantParams{ones, zeros, format.code_bits, &format}};
  return at::stack({projected, run_obs_update(test_inputs.backend, values, ones, factor, config).weights});
}

/// The squared error of NVFP4 in each group, with searched scales or with the best of all E4M3 scales.
at::Tensor compute_nvfp4_errors(const TestInputs& test_inputs, bool is_reference) {
  const at::Tensor weights = test_inputs.weights.slice(0, 0, 19);
  const WeightFormat& format = get_weight_format("nvfp4");
  const WeightQuantParams params = search_quant_params(
      test_inputs.backend, weights, {make_format_scheme(format, {}), at::kFloat, at::ones_like(weights[0])});
  const auto sum_groups = [&](const at::Tensor& rounded) {
    return (rounded - weights).square_().unflatten(-1, {-1, format.group_size}).sum(-1);
  };
  if (!is_reference) return sum_groups(params.dequantize(params.quantize(weights))).sum();
  const at::Tensor scales = at::tensor(at::ArrayRef(&kE4m3Values[64], 63)).view({-1, 1, 1}) * params.super_scales;
  return sum_groups(round_by_comparison(weights / scales, format) * scales).amin(0).sum();
}

constexpr std::int64_t kNumHeads = 4;
constexpr std::int64_t kNumKeyValueHeads = 2;
constexpr double kAttentionScale = 0.05;

/// Naive causal grouped-query attention with RoPE. `projected` is [sequences, tokens, channels].
at::Tensor attend_in_double(const at::Tensor& projected, const at::Tensor& angles) {
  const auto parts = projected.unflatten(2, {kNumHeads + 2 * kNumKeyValueHeads, -1})
                         .transpose(1, 2)
                         .split_with_sizes({kNumHeads, kNumKeyValueHeads, kNumKeyValueHeads}, 1);
  const auto rotate_pairs = [&](const at::Tensor& heads) {
    const auto halves = heads.chunk(2, 3);
    const at::Tensor rotated = at::complex(halves[0], halves[1]) * at::polar(at::ones_like(angles), angles);
    return at::cat({at::real(rotated), at::imag(rotated)}, 3);
  };
  const auto repeat_kv = [](const at::Tensor& heads) {
    return heads.repeat_interleave(kNumHeads / kNumKeyValueHeads, 1);
  };
  const at::Tensor logits =
      rotate_pairs(parts[0]).matmul(repeat_kv(rotate_pairs(parts[1])).transpose(2, 3)) * kAttentionScale;
  const at::Tensor weights = logits.exp().tril();
  return (weights / weights.sum(3, true)).matmul(repeat_kv(parts[2])).transpose(1, 2).flatten(2);
}

}  // namespace

std::vector<KernelCheck> check_kernels(const Backend& backend) {
  using Kernel = std::function<at::Tensor(const TestInputs&)>;
  const TestInputs reference = make_test_inputs();
  const TestInputs device_inputs = reference.to_backend(backend);
  std::vector<KernelCheck> checks;
  const auto check_kernel = [&](const char* name, const Kernel& kernel, at::Tensor expected,
                                double tolerance = kRoundingTolerance) {
    expected = expected.to(at::kDouble);
    const at::Tensor difference = (kernel(device_inputs).to(at::kCPU, at::kDouble) - expected).norm() / expected.norm();
    checks.push_back({name, difference.item<double>(), tolerance});
  };
  const at::Tensor inputs_fp64 = reference.inputs.to(at::kDouble);
  const auto to_compute_dtype = [](const TestInputs& test_inputs) {
    return test_inputs.inputs.to(test_inputs.backend.compute_dtype).view({4, 256, -1});
  };

  check_kernel(
      "matmul",
      [](const TestInputs& test_inputs) {
        return PackedMatrix(test_inputs.backend, test_inputs.weights.t()).matmul(test_inputs.inputs);
      },
      reference.inputs.to(at::kDouble).mm(reference.weights.t().to(at::kDouble)));
  check_kernel(
      "Gram matrix",
      [](const TestInputs& test_inputs) {
        const at::Tensor sum = at::zeros_like(test_inputs.hessian);
        accumulate_upper_gram(test_inputs.backend, test_inputs.inputs, sum);
        return symmetrize_upper(sum);
      },
      inputs_fp64.t().mm(inputs_fp64));
  check_kernel(
      "Cholesky and inverse",
      [](const TestInputs& test_inputs) {
        return compute_inverse(test_inputs.backend, factorize_hessian(test_inputs.backend, test_inputs.hessian, 0));
      },
      at::linalg_inv(reference.hessian.to(at::kDouble)));
  check_kernel(
      "norm",
      [](const TestInputs& test_inputs) {
        return Norm{NormType::rms_norm, 1e-5, test_inputs.weights[0]}(test_inputs.inputs,
                                                                      test_inputs.backend.compute_dtype);
      },
      inputs_fp64 / (inputs_fp64.square().mean(1, true) + 1e-5).sqrt() * reference.weights[0]);
  const auto halves = inputs_fp64.view({4, 256, -1}).chunk(2, 2);
  check_kernel(
      "SwiGLU",
      [&](const TestInputs& test_inputs) {
        return apply_activation(to_compute_dtype(test_inputs), Activation::silu, true,
                                test_inputs.backend.compute_dtype);
      },
      halves[0] / (1 + (-halves[0]).exp()) * halves[1]);
  const auto get_angles = [](const at::Tensor& inputs) { return inputs.slice(0, 0, 256).slice(1, 0, 24); };
  check_kernel(
      "attention with RoPE",
      [&](const TestInputs& test_inputs) {
        const at::Tensor angles = get_angles(test_inputs.inputs);
        BlockState state{{at::Tensor(), to_compute_dtype(test_inputs)}};
        return Attention{test_inputs.backend,
                         {kNumHeads, kNumKeyValueHeads, 2 * angles.size(1), kAttentionScale},
                         {angles.cos(), angles.sin()}}(state);
      },
      attend_in_double(inputs_fp64.view({4, 256, -1}), get_angles(inputs_fp64)));
  const auto make_heads = [](const TestInputs& test_inputs) {
    const at::Tensor rows = test_inputs.inputs.flatten().slice(0, 0, std::int64_t{3} * 94 * 32).view({3, 1, 94, 2, 16});
    return sam::AttentionInputs{
        .queries = rows[0].slice(1, 0, 64), .keys = rows[1], .values = rows[2].slice(1, 0, 64), .window_size = 8};
  };
  constexpr sam::SoftmaxQuantParams kAgq{.bits = 8, .tau = 16, .is_relative = true};
  check_kernel(
      "attention with AGQ",
      [&](const TestInputs& test_inputs) {
        return sam::compute_attention(test_inputs.backend, make_heads(test_inputs), kAgq);
      },
      sam::compute_context(sam::compute_softmax(sam::compute_logits(make_heads(reference)), kAgq),
                           make_heads(reference)),
      4 * kRoundingTolerance);
  checks.push_back({"AGQ in integers", sam::compute_integer_agq_error(), 1e-5});
  const auto check_mask = [&](const char* name, const Sparsity& sparsity) {
    check_kernel(
        name, [&](const TestInputs& test_inputs) { return compute_mask(test_inputs, sparsity); },
        compute_mask_by_sorting(reference.weights, sparsity), 0);
  };
  check_mask("unstructured mask", {.fraction = 0.5});
  check_mask("N:M mask", parse_sparsity("2:4"));
  const auto check_obs = [&](const char* name, const Sparsity& sparsity, std::optional<QuantScheme> scheme) {
    check_kernel(
        name, [&](const TestInputs& test_inputs) { return compute_obs_error(test_inputs, sparsity, scheme, false); },
        compute_obs_error(reference, sparsity, scheme, true));
  };
  check_obs("OBS, unstructured", {.fraction = 0.5}, {});
  check_obs("OBS, 2:4 and 4 bits", parse_sparsity("2:4"), QuantScheme{4, 64});
  check_obs("OBS, 3:6", parse_sparsity("3:6"), {});
  for (const char* name : {"q3_k", "iq4_nl", "nvfp4", "fp8"}) {
    const WeightFormat& format = get_weight_format(name);
    check_kernel(
        fmt::format("rounding to {}", name).c_str(),
        [&](const TestInputs& test_inputs) { return round_with_kernels(test_inputs, format); },
        round_by_comparison(3 * reference.weights, format).expand({2, -1, -1}), 1e-4);
  }
  check_kernel(
      "scale search", [](const TestInputs& test_inputs) { return compute_nvfp4_errors(test_inputs, false); },
      compute_nvfp4_errors(reference, true), 2 * kRoundingTolerance);
  return checks;
}

}  // namespace espalier
