#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <iostream>
#include <optional>
#include <span>
#include <vector>

#include "core/api/layer_preview.h"
#include "core/api/segmenter.h"
#include "core/common/job.h"
#include "core/project/run_analysis.h"
#include "core/project/run_writer.h"
#include "tests/support/fixtures.h"

namespace espalier {
namespace {

constexpr int kRepeatCount = 9;

/// Prints the median wall time and CPU time. On a loaded machine, only the CPU time is meaningful.
template <typename Function>
void measure_time(const std::string& label, const Function& function, int repeat_count = kRepeatCount) {
  std::vector<double> wall_seconds;
  std::vector<double> cpu_seconds;
  for (int repeat = 0; repeat < repeat_count; ++repeat) {
    const std::clock_t start = std::clock();
    const Stopwatch stopwatch;
    function();
    wall_seconds.push_back(stopwatch.get_elapsed_seconds());
    cpu_seconds.push_back(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  std::ranges::sort(wall_seconds);
  std::ranges::sort(cpu_seconds);
  fmt::print("{:<44}{:9.1f} ms{:9.1f} ms of CPU time\n", label, 1e3 * wall_seconds[repeat_count / 2],
             1e3 * cpu_seconds[repeat_count / 2]);
}

/// Runs the reference and quantized models sequentially, as the Segment view does.
void measure_segmentation(const ModelSource& model, const Project& project, const RunRecord& run) {
  const Image image{640, 480, std::vector<std::uint8_t>(std::size_t{640} * 480 * 3, 128)};
  std::array segmenters{engine::Segmenter(model, "cpu", {}), engine::Segmenter(model, project, run, "cpu", {})};
  for (engine::Segmenter& segmenter : segmenters)
    measure_time("encode an image", [&] { segmenter.set_image(image, {}); }, 1);
  measure_time("a prompt, reference and quantized", [&] {
    for (const engine::Segmenter& segmenter : segmenters) segmenter.predict_mask({.box = Box{100, 80, 400, 300}});
  });
}

void measure_project_open(const RunRecord& run, const TensorView& tokens) {
  constexpr int kRunCount = 50;
  const test::ScratchDirectory scratch;
  const Project project = Project::open_or_create(scratch / "study.h5");
  RunWriter writer(project, run, tokens);
  for (int block = 0; block < run.block_count; ++block) {
    std::vector<StoredLayer> layers;
    for (const LayerRecord& layer : run.layers) {
      if (layer.block_index == block) layers.push_back({layer});
    }
    writer.add_block(layers, 0);
  }
  writer.mark_done(0);
  const std::string id = RunWriter(std::move(writer)).get_record().id;
  project.add_evaluation(id, run.evaluations.at(0));
  for (int copy = 1; copy < kRunCount; ++copy) project.duplicate_run(id);
  measure_time(fmt::format("open {} runs of {} layers", kRunCount, run.layers.size()),
               [&] { Project::open(project.get_path()).list_runs(); });
}

void measure_what_if(const ModelSource& model, const Project& project, const RunRecord& run) {
  const std::vector<std::pair<std::string, engine::LayerSetting>> settings{{"50%", {parse_sparsity("0.5")}},
                                                                           {"2:4", {parse_sparsity("2:4")}},
                                                                           {"4 bits", {{}, 4}},
                                                                           {"50%, 4 bits", {parse_sparsity("0.5"), 4}}};
  engine::RunReplay replay(model, project, run, "", {});
  for (const LayerRecord& layer : run.layers) {
    if (layer.block_index != run.block_count - 1) continue;
    std::optional<engine::LayerProblem> problem;
    measure_time(layer.name, [&] { problem = replay.make_layer_problem(layer.name, {}); }, 1);
    for (const auto& setting : settings)
      measure_time("  preview, " + setting.first, [&] { problem->compute_preview(setting.second, {}); });
    measure_time("  the run's method", [&] { problem->solve_layer(problem->get_setting(), {}); }, 1);
  }
}

}  // namespace
}  // namespace espalier

/// Benchmarks the GUI's operations on the newest run of a project. The run must have an evaluation.
int main(int argc, char** argv) try {
  using namespace espalier;
  const std::span arguments(argv, argc);
  if (arguments.size() != 3) {
    std::cerr << "usage: analysis-bench PROJECT.h5 MODEL_DIRECTORY\n";
    return 2;
  }
  const Project project = Project::open(arguments[1]);
  const RunRecord run = project.read_run({});
  if (run.kind != ModelKind::language) {
    measure_segmentation({.path = arguments[2]}, project, run);
    return 0;
  }
  measure_project_open(run, project.read_calibration_tokens(run.id));
  measure_time("compare two runs", [&] { compare_runs(project, run, run); });
  measure_what_if({.path = arguments[2]}, project, run);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
