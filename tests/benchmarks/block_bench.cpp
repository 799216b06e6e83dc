// Measures the compression time per block of a random model with the dimensions of a large model.

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>

#include "core/api/analysis.h"
#include "core/api/engine.h"
#include "core/backend/allocator.h"
#include "core/backend/tensor_transfer.h"
#include "core/common/job.h"
#include "core/pipeline/llm/driver.h"
#include "tests/support/data_loaders.h"
#include "tests/support/fixtures.h"
#include "tests/support/tiny_model.h"

namespace espalier::test {
namespace {

ModelShape make_model_shape(std::string_view name) {
  ModelShape shape{.dtype = "float16",
                   .hidden_size = 4096,
                   .intermediate_size = 11008,
                   .num_key_value_heads = 32,
                   .context_length = 2048};
  if (name == "70b")
    std::tie(shape.hidden_size, shape.intermediate_size, shape.num_key_value_heads) = std::tuple(8192, 28672, 8);
  if (name == "175b")
    std::tie(shape.hidden_size, shape.intermediate_size, shape.num_key_value_heads) = std::tuple(12288, 49152, 96);
  if (name == "moe") std::tie(shape.hidden_size, shape.intermediate_size) = std::tuple(2048, 512);
  if (name == "large-moe") shape.intermediate_size = 1024;
  if (name.ends_with("moe"))
    std::tie(shape.expert_count, shape.selected_expert_count, shape.num_key_value_heads) = std::tuple(512, 10, 4);
  shape.num_heads = shape.hidden_size / 128;
  shape.is_opt = name == "175b";
  return shape;
}

struct Options {
  std::string device = "cuda";
  std::string shape = "7b";
  std::optional<double> gigabytes;
  int block_count = 8;
  int sequence_count = 128;
  int sequence_length = 2048;
  std::vector<std::string> cases{"50%",         "2:4",         "gptq",         "joint",
                                 "refined-50%", "refined-2:4", "refined-gptq", "refined-joint"};
};

/// `name` is "50%", "2:4", "gptq" or "joint" for SparseGPT and GPTQ; the prefix "refined-" selects the refined method.
Recipe make_recipe(std::string_view name, const Options& options) {
  constexpr std::string_view kRefined = "refined-";
  Recipe recipe{.method = name == "gptq" ? Method::gptq : Method::sparsegpt};
  if (name.starts_with(kRefined)) {
    recipe.method = Method::refined;
    name.remove_prefix(kRefined.size());
  }
  if (name != "gptq") recipe.sparsity = parse_sparsity(name == "joint" ? "50%" : name);
  if (name == "gptq" || name == "joint") recipe.quantization = QuantScheme{};
  recipe.calibration = {
      .source = "random", .sample_count = options.sequence_count, .sequence_length = options.sequence_length};
  recipe.evaluation.sample_count = 0;
  return recipe;
}

/// The median excludes the first block (warm-up) and the last block (no next block to prefetch).
double compute_median_interval(std::vector<double> times) {
  std::adjacent_difference(times.begin(), times.end(), times.begin());
  std::sort(times.begin() + 1, times.end());
  return times[1 + (times.size() - 1) / 2];
}

void run_benchmark(const Options& options) {
  const ScratchDirectory scratch;
  ModelShape shape = make_model_shape(options.shape);
  shape.block_count = options.block_count;
  const ModelSource source{.name = "random", .path = save_random_model(scratch / "model", shape)};
  const engine::RunTexts texts{
      Corpus{"random", {make_random_text(std::size_t{2} * options.sequence_count * options.sequence_length, 0)}}};
  const Backend backend = select_backend(options.device);
  // Simulates a smaller GPU. The CUDA context uses `kContextBytes` of its memory.
  constexpr double kContextBytes = 0.6e9;
  const double excess_bytes = options.gigabytes ? static_cast<double>(get_free_memory(backend.device)) -
                                                      *options.gigabytes * 1e9 + kContextBytes
                                                : 0;
  const at::Tensor reserved_memory =
      at::empty({std::max<std::int64_t>(0, std::llround(excess_bytes))}, backend.get_float_options().dtype(at::kByte));
  const std::filesystem::path project_path = scratch / "bench.h5";
  fmt::print("{}; {} x {} tokens; seconds per block, over {} blocks\n{:<26}{:>12}{:>12}{:>12}\n",
             describe_backend(backend), options.sequence_count, options.sequence_length, options.block_count, "",
             "unsaved", "saved", "whole run");

  for (const std::string& name : options.cases) {
    const Stopwatch stopwatch;
    std::vector<double> saved_times;
    const auto record_block_time = [&](const RunRecord& current_run) {
      if (current_run.get_finished_block_count() > std::ssize(saved_times))
        saved_times.push_back(stopwatch.get_elapsed_seconds());
    };
    RunRecord run = engine::compress_model(source, make_recipe(name, options), make_loader(texts), project_path,
                                           options.device, {}, record_block_time);

    const AllocatorGuard allocator_guard(backend);
    const Model model(source.path);
    const Project project = Project::open(project_path);
    std::vector<double> unsaved_times;
    run.layers.clear();
    const Decoder decoder(model, backend, options.sequence_length);
    const at::Tensor sequences = to_tensor(project.read_calibration_tokens(run.id));
    const MemoryPlan memory_plan = plan_memory(model.get_config(), backend, run.recipe);
    compress_blocks(decoder, sequences, collect_statistics(decoder, sequences, memory_plan, project, run, {}),
                    memory_plan, project, run,
                    [&](const auto&) { unsaved_times.push_back(stopwatch.get_elapsed_seconds()); }, {});

    fmt::print("{:<26}{:>12.3f}{:>12.3f}{:>12.3f}\n", format_recipe(run.recipe), compute_median_interval(unsaved_times),
               compute_median_interval(saved_times), run.compress_seconds / options.block_count);
    if (backend.is_gpu() && name == "2:4") {
      fmt::print("  runs {}\n",
                 format_speed(engine::measure_speed(source, project, project.read_run(run.id), options.device, {})));
    }
    std::fflush(stdout);
    std::filesystem::remove_all(scratch / "bench.runs" / run.id);
  }
}

}  // namespace
}  // namespace espalier::test

int main(int argc, char** argv) try {
  espalier::test::Options options;
  CLI::App app(
      "Measures the time per block at a large model's dimensions. \"unsaved\" and \"saved\" are medians, with loading. "
      "\"whole run\" is a mean that includes warm-up and, for the first refined case, Fisher estimation.");
  app.add_option("--device", options.device);
  app.add_option("--shape", options.shape,
                 "Llama-2-7B's, Llama-70B's, OPT-175B's, or 512 experts of 2048 x 512 or 4096 x 1024")
      ->check(CLI::IsMember({"7b", "70b", "175b", "moe", "large-moe"}));
  app.add_option("--gigabytes", options.gigabytes, "Limit the available GPU memory, in GB");
  app.add_option("--blocks", options.block_count)->check(CLI::Range(2, 32));
  app.add_option("--samples", options.sequence_count);
  app.add_option("--length", options.sequence_length);
  app.add_option("cases", options.cases, "A sparsity, gptq or joint, optionally with the prefix refined-");
  CLI11_PARSE(app, argc, argv);
  espalier::test::run_benchmark(options);
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
