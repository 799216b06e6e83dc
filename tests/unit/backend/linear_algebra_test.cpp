#include "core/backend/bitmask.h"
#include "core/backend/matmul.h"
#include "core/models/llm/attention.h"
#include "core/models/llm/layers.h"
#include "core/solvers/hessian.h"
#include "tests/support/device_fixture.h"
#include "tests/support/fixtures.h"

namespace espalier::test {
namespace {

class LinearAlgebraKernel : public DeviceTest {
 protected:
  std::vector<Backend> get_backend_variants() const { return {backend, backend.with_compute_dtype(at::kFloat)}; }
  /// Values are exactly representable in every compute dtype, so only the accumulation rounds.
  at::Tensor randn_bfloat16(at::IntArrayRef shape) { return randn(shape).to(at::kBFloat16).to(at::kFloat); }
};
RUN_ON_EACH_DEVICE(LinearAlgebraKernel);

TEST_P(LinearAlgebraKernel, MatmulMatchesFp64ForAnyShapeAndLayout) {
  for (int iteration = 0; iteration < 24; ++iteration) {
    const int rows = iteration == 0 ? 1 : random_int(1, 300);
    const int inner_size = iteration == 1 ? 1 : random_int(1, 1300);
    const int columns = iteration == 2 ? 1 : random_int(1, 200);
    const at::Tensor left =
        iteration % 2 == 0 ? randn_bfloat16({rows, inner_size}) : randn_bfloat16({inner_size, rows}).t();
    const at::Tensor right = iteration % 3 == 0 ? randn_bfloat16({inner_size, columns + 3}).slice(1, 3)
                                                : randn_bfloat16({columns, inner_size}).t();
    const at::Tensor expected = to_cpu_double(left).mm(to_cpu_double(right));
    for (const Backend& variant : get_backend_variants()) {
      const PackedMatrix packed_matrix(variant, right);
      EXPECT_LT(compute_relative_difference(packed_matrix.matmul(left), expected), 1e-4)
          << rows << " " << inner_size << " " << columns;
      const at::Tensor padded_output = at::ones({rows, columns + 5}, backend.get_float_options());
      packed_matrix.accumulate_matmul(left, padded_output.slice(1, 5));
      EXPECT_LT(compute_relative_difference(padded_output.slice(1, 5), expected + 1), 1e-4);
      EXPECT_TRUE(padded_output.slice(1, 0, 5).eq(1).all().item<bool>());
    }
  }
}

TEST_P(LinearAlgebraKernel, TriangularMatmulMatchesFp64) {
  for (const int size : {1, 63, 64, 130, 577, 1100}) {
    const at::Tensor lower = randn_bfloat16({size, size}).tril();
    const at::Tensor right = randn_bfloat16({size, random_int(1, 200)});
    for (const Backend& variant : get_backend_variants()) {
      const at::Tensor product = PackedMatrix(variant, right).matmul_lower_triangular(lower);
      EXPECT_LT(compute_relative_difference(product, to_cpu_double(lower).mm(to_cpu_double(right))), 1e-4) << size;
    }
  }
}

TEST_P(LinearAlgebraKernel, HessianIsMeanOuterProduct) {
  for (const int width : {1, 7, 64, 200, backend.is_gpu() ? 4360 : 330}) {
    const at::Tensor inputs = randn_bfloat16({1201, width});
    for (const Backend& variant : get_backend_variants()) {
      HessianAccumulator sum(variant, width);
      for (const at::Tensor& chunk : inputs.split(1100)) sum.add_batch(chunk);
      const at::Tensor hessian = std::move(sum).finalize();
      EXPECT_LT(compute_relative_difference(hessian, to_cpu_double(inputs).t().mm(to_cpu_double(inputs)) / 1201), 1e-4)
          << width;
      EXPECT_TRUE(hessian.equal(hessian.t()));
    }
  }
}

TEST_P(LinearAlgebraKernel, TransposesAnyShape) {
  for (int iteration = 0; iteration < 10; ++iteration) {
    const at::Tensor matrix = randn({random_int(1, 150), random_int(3, 150)}).slice(1, 2);
    EXPECT_TRUE(transpose_copy(matrix).equal(matrix.t()));
    EXPECT_TRUE(transpose_copy(matrix).is_contiguous());
  }
}

TEST_P(LinearAlgebraKernel, BitmaskGatherScatterRoundTrips) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    for (const int columns : {1, 8, 67, 128}) {
      const at::Tensor matrix = randn({9, columns}).to(type);
      const at::Tensor keep = randn({9, columns}) > 0;
      const at::Tensor bitmask = pack_bits(keep.to(at::kFloat));
      EXPECT_TRUE((bitmask.select(1, 0) & 1).to(at::kBool).equal(keep.select(1, 0))) << "the low bit comes first";
      const at::Tensor values = gather_masked(matrix, bitmask);
      EXPECT_TRUE(values.equal(matrix.masked_select(keep)));
      EXPECT_TRUE(scatter_masked(values, bitmask, columns).equal(matrix * keep));
    }
  }
}

TEST_P(LinearAlgebraKernel, AttentionMatchesNaiveImplementation) {
  constexpr int kNumHeads = 4;
  for (const auto& [token_count, width, sliding_window] :
       {std::tuple{1, 8, 9}, {37, 16, 99}, {131, 80, 200}, {150, 32, 20}, {9, 5, 9}}) {
    const at::Tensor projected = randn_bfloat16({2, token_count, std::int64_t{kNumHeads + 4} * width});
    const auto parts =
        to_cpu_double(projected).unflatten(2, {-1, width}).transpose(1, 2).split_with_sizes({kNumHeads, 2, 2}, 1);
    const at::Tensor attention_mask =
        at::ones({token_count, token_count}, at::kBool).tril().triu(1 - sliding_window).logical_not();
    const at::Tensor scores =
        (parts[0].matmul(parts[1].repeat_interleave(2, 1).mT()) * 0.3).masked_fill(attention_mask, -1e9);
    const at::Tensor expected = scores.softmax(3).matmul(parts[2].repeat_interleave(2, 1)).transpose(1, 2).flatten(2);
    for (const Backend& variant : get_backend_variants()) {
      const Attention attend{variant, {kNumHeads, 2, parts[0].size(3), 0.3, sliding_window}};
      const double tolerance = variant.compute_dtype == at::kFloat && !variant.is_gpu() ? 1e-5 : 6e-3;
      BlockState state{{at::Tensor(), projected}};
      EXPECT_LT(compute_relative_difference(attend(state), expected), tolerance) << token_count << " tokens";
    }
  }
}

TEST_P(LinearAlgebraKernel, HalfPrecisionElementwiseOpsMatchFp32) {
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    for (const std::int64_t width : {16, 20, 2400}) {
      const at::Tensor input = randn_bfloat16({2, 3, 6 * width});
      const at::Tensor angles = randn({3, width / 2});
      const Norm norm{NormType::rms_norm, 0.5, randn({6 * width})};
      const auto rotate_input = [&](at::ScalarType dtype) {
        return apply_rope(input.to(dtype).unflatten(2, {6, width}).slice(2, 1, 5), angles.cos(), angles.sin(), dtype);
      };
      const auto apply_swiglu = [&](at::ScalarType dtype) {
        return apply_activation(input.to(dtype), Activation::silu, true, dtype);
      };
      EXPECT_LT(compute_relative_difference(norm(input, type), norm(input, at::kFloat)), 4e-3);
      EXPECT_LT(compute_relative_difference(apply_swiglu(type), apply_swiglu(at::kFloat)), 6e-3);
      EXPECT_LT(compute_relative_difference(rotate_input(type), rotate_input(at::kFloat)), 6e-3);
    }
  }
}

TEST(Backend, RejectsUnavailableDevice) {
  EXPECT_THAT([] { select_backend("tpu"); }, throws_input_error("use cpu, cuda or cuda:N"));
  EXPECT_THAT([] { select_backend("cuda:-1"); }, throws_input_error("unknown device"));
  EXPECT_THAT([] { select_backend("cuda:99"); }, throws_input_error("cannot use cuda:99"));
}

TEST(Backend, CpuMatmulIsCancellable) {
  const std::stop_source source;
  source.request_stop();
  const PackedMatrix packed_matrix(select_backend("cpu", source.get_token()), at::ones({8, 8}));
  EXPECT_THROW(packed_matrix.matmul(at::ones({8, 8})), Cancelled);
}

}  // namespace
}  // namespace espalier::test
