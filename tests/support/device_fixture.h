#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>

#include <string>

#include "core/backend/backend.h"

namespace espalier::test {

/// Fixture that runs each test on the CPU and on the GPU, with the same random seed.
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda" && !select_backend("").is_gpu()) GTEST_SKIP() << "this machine has no GPU";
    backend = select_backend(GetParam());
  }

  at::Tensor randn(at::IntArrayRef shape) { return at::randn(shape, generator).to(backend.device); }
  /// Returns a uniform integer in [low, high].
  int random_int(int low, int high) { return at::randint(low, high + 1, {1}, generator).item<int>(); }

  /// Returns the Hessian of inputs with correlated channels of different scales.
  at::Tensor make_random_hessian(std::int64_t columns) {
    const at::Tensor inputs =
        ((randn({3 * columns, columns}) + randn({3 * columns, 1})) * (randn({columns}) / 2).exp()).to(at::kDouble);
    return (inputs.t().mm(inputs) / inputs.size(0)).to(at::kFloat);
  }

  Backend backend;
  at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(7);
};

inline at::Tensor to_cpu_double(const at::Tensor& tensor) {
  return tensor.to(at::kCPU, at::kDouble);
}

inline double compute_relative_difference(const at::Tensor& actual, const at::Tensor& expected) {
  return ((to_cpu_double(actual) - to_cpu_double(expected)).norm() / to_cpu_double(expected).norm()).item<double>();
}

inline std::int64_t count_true(const at::Tensor& condition) {
  return condition.sum().item<std::int64_t>();
}

}  // namespace espalier::test

#define RUN_ON_EACH_DEVICE(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("cpu", "cuda"), [](const auto& device) { return device.param; })
