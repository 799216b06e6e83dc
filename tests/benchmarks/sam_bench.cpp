// Measures the quantization time of a random model with SAM-B's dimensions.

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "core/api/segmenter.h"
#include "core/backend/backend.h"
#include "core/common/job.h"
#include "tests/support/data_loaders.h"
#include "tests/support/fixtures.h"
#include "tests/support/tiny_sam.h"

namespace espalier::test {
namespace {

constexpr SamShape kSamB{.hidden_size = 768,
                         .intermediate_size = 3072,
                         .num_heads = 12,
                         .patch_size = 16,
                         .patches_per_side = 64,
                         .window_size = 14,
                         .block_count = 12,
                         .global_attention_period = 3,
                         .decoder_hidden_size = 256,
                         .decoder_intermediate_size = 2048,
                         .decoder_num_heads = 8,
                         .decoder_block_count = 2};

struct Options {
  std::string device = "cuda";
  int image_count = 32;
  int steps = 20;
  std::vector<std::string> methods{"refined", "ptq4sam-s"};
};

/// Returns the peak memory reserved by Torch's allocator since the previous call.
double get_peak_gigabytes(at::Device device) {
  if (device.is_cpu()) return 0;
  const std::int64_t peak = at::accelerator::getDeviceStats(device.index()).reserved_bytes[0].peak;
  at::accelerator::resetPeakStats(device.index());
  return static_cast<double>(peak) / 1e9;
}

void run_benchmark(const Options& options) {
  constexpr int kEvaluationImageCount = 4;
  const ScratchDirectory scratch;
  const ModelSource source{.name = "random", .path = save_random_sam(scratch / "model", kSamB)};
  const RunImages images{
      save_random_images(scratch / "calibration", 0, options.image_count, 640, 480),
      save_random_images(scratch / "evaluation", options.image_count, kEvaluationImageCount, 640, 480)};
  const Backend backend = select_backend(options.device);
  fmt::print("{}; SAM-B's shape at W4A4, on {} images\n{:<12}{:>14}{:>14}{:>18}{:>10}\n", describe_backend(backend),
             options.image_count, "", "first run, s", "later run, s", "eval per image, s", "GPU, GB");

  for (const std::string& name : options.methods) {
    Recipe recipe{.method = parse_method(name),
                  .quantization = QuantScheme{4},
                  .calibration = {.source = "random", .sample_count = options.image_count}};
    if (get_method_info(recipe.method).is_gradient_based) recipe.sam.step_count = options.steps;
    const auto compress = [&] {
      return engine::compress_model(source, recipe, make_loader(images), scratch / (name + ".h5"), options.device, {},
                                    {});
    };
    const Stopwatch stopwatch;
    const double first_run_seconds = compress().compress_seconds;
    const double seconds_per_image = (stopwatch.get_elapsed_seconds() - first_run_seconds) / kEvaluationImageCount;
    recipe.evaluation.sample_count = 0;
    const double later_run_seconds = compress().compress_seconds;
    fmt::print("{:<12}{:>14.1f}{:>14.1f}{:>18.2f}{:>10.1f}\n", name, first_run_seconds, later_run_seconds,
               seconds_per_image, get_peak_gigabytes(backend.device));
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace espalier::test

int main(int argc, char** argv) try {
  espalier::test::Options options;
  CLI::App app("Benchmarks a model with SAM-B's dimensions. A project's first run includes calibration.");
  app.add_option("--device", options.device);
  app.add_option("--photos", options.image_count)->check(CLI::Range(1, 1024));
  app.add_option("--steps", options.steps, "Optimizer steps per sublayer, for learned rounding");
  app.add_option("methods", options.methods);
  CLI11_PARSE(app, argc, argv);
  espalier::test::run_benchmark(options);
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
