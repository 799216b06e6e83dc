#include <algorithm>
#include <numeric>
#include <random>

#include "app/tasks/tasks.h"
#include "core/common/files.h"
#include "core/config/run_record.h"
#include "core/project/project_copier.h"
#include "tests/fault_injection/disk_faults.h"
#include "tests/support/fixtures.h"
#include "tests/support/tiny_model.h"

namespace espalier::test {
namespace {

namespace fs = std::filesystem;

/// Injects the fault into each operation at seeded random steps, starting from a project with one finished run.
class FaultInjection : public testing::TestWithParam<Fault> {
 protected:
  FaultInjection() {
    recipe.calibration = {
        .source = scratch.write("text.txt", make_random_text(3000, 1)), .sample_count = 4, .sequence_length = 32};
    recipe.evaluation.sample_count = 2;
    first_run = tasks::compress_model(model, recipe, scratch / "start/study.h5", "cpu", {});
    weights = export_weights(scratch / "start/study.h5", first_run.id);
    recipe.calibration.seed = 1;
  }

  std::string export_weights(const fs::path& project, const std::string& run_id) const {
    fs::remove_all(scratch / "check");
    tasks::export_run(project, run_id, ExportFormat::packed, scratch / "check", {});
    return std::string(MappedFile(scratch / "check/packed.safetensors").get_text());
  }

  void reset_project() const {
    fs::remove_all(scratch / "work");
    fs::copy(scratch / "start", scratch / "work", fs::copy_options::recursive);
  }

  /// `verify` receives whether `operation` reported success.
  void inject_faults(std::size_t count, const std::function<void()>& operation,
                     const std::function<void(bool)>& verify) {
    reset_project();
    std::vector<int> steps(run_with_fault(operation).step_count);
    ASSERT_GE(steps.size(), count);
    std::ranges::iota(steps, 0);
    std::ranges::shuffle(steps, std::mt19937(7));
    steps.resize(GetParam() == Fault::kill ? count : count / 2);
    for (const int step : steps) {
      SCOPED_TRACE(fmt::format("step {}", step));
      reset_project();
      const FaultOutcome outcome = run_with_fault(operation, GetParam(), step);
      ASSERT_EQ(outcome.was_killed, GetParam() == Fault::kill);
      verify(!outcome.was_killed && !outcome.has_thrown);
    }
  }

  void expect_first_run_intact(const fs::path& project) const {
    EXPECT_EQ(Project::open(project).read_run(first_run.id).evaluations, first_run.evaluations);
    EXPECT_TRUE(export_weights(project, first_run.id) == weights);
  }

  ScratchDirectory scratch;
  fs::path model = save_random_model(scratch / "model", {.block_count = 3});
  fs::path project_path = scratch / "work/study.h5";
  Recipe recipe{.sparsity = Sparsity{.fraction = 0.5}, .quantization = QuantScheme{}};
  RunRecord first_run;
  std::string weights;
};

TEST_P(FaultInjection, ResumedRunIsBitIdentical) {
  const auto compress = [&] { return tasks::compress_model(model, recipe, project_path, "cpu", {}); };
  reset_project();
  const RunRecord uninterrupted = compress();
  const std::string expected_weights = export_weights(project_path, uninterrupted.id);

  inject_faults(120, compress, [&](bool has_succeeded) {
    expect_first_run_intact(project_path);
    RunRecord run = Project::open(project_path).read_run({});
    if (has_succeeded) {
      EXPECT_FALSE(run.id == first_run.id || is_resumable(run));
    }
    if (run.id == first_run.id) run = compress();
    if (is_resumable(run)) run = tasks::resume_run(project_path, {}, "cpu", {});
    EXPECT_TRUE(export_weights(project_path, run.id) == expected_weights);
    EXPECT_EQ(run.evaluations.at(0).at(metrics::kPerplexity).value,
              uninterrupted.evaluations.at(0).at(metrics::kPerplexity).value);
  });
}

TEST_P(FaultInjection, SaveIsAtomic) {
  const fs::path copy_path = scratch / "work/copy.h5";
  const auto save = [&] {
    const Project project = Project::open(project_path);
    project.update_metadata(first_run.id, [](RunRecord& run) { run.name = run.notes = "new"; });
    ProjectCopier::save_as(project, copy_path, {});
  };
  inject_faults(40, save, [&](bool has_succeeded) {
    expect_first_run_intact(project_path);
    const RunRecord run = Project::open(project_path).read_run({});
    EXPECT_EQ(run.name, run.notes);
    if (has_succeeded || fs::exists(copy_path) || fs::exists(scratch / "work/copy.runs"))
      expect_first_run_intact(copy_path);
  });
}

TEST_P(FaultInjection, RunDeletionIsAtomic) {
  const std::string second_run_id = Project::open(scratch / "start/study.h5").duplicate_run(first_run.id).id;
  inject_faults(
      16, [&] { Project::open(project_path).remove_run(second_run_id); },
      [&](bool has_succeeded) {
        expect_first_run_intact(project_path);
        if (Project::open(project_path).list_runs().size() == 1) {
          EXPECT_TRUE(has_succeeded || GetParam() == Fault::kill);
          return;
        }
        EXPECT_FALSE(has_succeeded);
        EXPECT_TRUE(export_weights(project_path, second_run_id) == weights);
      });
}

TEST_P(FaultInjection, ExportIsAtomic) {
  const fs::path output_directory = scratch / "work/out";
  inject_faults(
      24, [&] { tasks::export_run(project_path, {}, ExportFormat::packed, output_directory, {}); },
      [&](bool has_succeeded) {
        expect_first_run_intact(project_path);
        if (!has_succeeded && !fs::exists(output_directory)) return;
        EXPECT_TRUE(MappedFile(output_directory / "packed.safetensors").get_text() == weights);
        EXPECT_EQ(tasks::open_model(output_directory, {}).block_count, 3);
      });
}

INSTANTIATE_TEST_SUITE_P(, FaultInjection, testing::Values(Fault::kill, Fault::full_disk, Fault::read_only),
                         [](const auto& fault) {
                           return fault.param == Fault::kill        ? "killed"
                                  : fault.param == Fault::full_disk ? "full_disk"
                                                                    : "read_only";
                         });

}  // namespace
}  // namespace espalier::test
