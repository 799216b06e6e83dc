#include <algorithm>
#include <cstdlib>

#include "app/tasks/command_line.h"
#include "app/tasks/sweep.h"
#include "app/tasks/tasks.h"
#include "core/common/files.h"
#include "core/project/run_analysis.h"
#include "core/project/stored_layer.h"
#include "tests/support/fixtures.h"
#include "tests/support/tiny_model.h"

namespace espalier::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kShellMetacharacters = "it's a \"시험\" $HOME `pwd` \\ ; *\n!#~";

/// Runs the command in a real shell. A stub records the model and project arguments, and passes the other options to
/// the real program, which saves the resulting recipe.
void expect_round_trip(const std::string& model, const std::string& project, const Recipe& recipe) {
  const ScratchDirectory scratch;
  const fs::path program = fs::read_symlink("/proc/self/exe").replace_filename("espalier-cli");
  const fs::path stub_script = scratch.write("espalier-cli", fmt::format(R"(#!/bin/sh
printf '%s|%s|%s|%s' "$1" "$2" "$3" "$4" > words
shift 4
exec {} recipe --out recipe.json "$@" > /dev/null
)",
                                                                         tasks::quote_for_shell(program)));
  fs::permissions(stub_script, fs::perms::owner_all);
  const std::string command = tasks::make_compress_command(model, project, recipe);
  const std::string script = fmt::format("cd {} && PATH=. {}", tasks::quote_for_shell(scratch.path()), command);
  ASSERT_EQ(std::system(script.c_str()), 0) << command;  // NOLINT(bugprone-command-processor): the shell is under test.
  EXPECT_EQ(MappedFile(scratch / "words").get_text(), fmt::format("compress|{}|--project|{}", model, project));
  EXPECT_TRUE(load_recipe(scratch / "recipe.json") == recipe) << command;
}

TEST(CommandLine, OmitsDefaultsAndUnnecessaryQuotes) {
  EXPECT_EQ(tasks::make_compress_command("HuggingFaceTB/SmolLM2-135M", "study.h5",
                                         {Method::sparsegpt, parse_sparsity("2:4"), QuantScheme{}}, "cuda:1"),
            "espalier-cli compress HuggingFaceTB/SmolLM2-135M --project study.h5 --method sparsegpt --sparsity 2:4 "
            "--bits 4 --device cuda:1");
  EXPECT_THAT(tasks::make_compress_command("--help", "study.h5", {}), testing::HasSubstr(" ./--help "));
}

TEST(CommandLine, LlmRecipeRoundTripsThroughShell) {
  expect_round_trip(kShellMetacharacters, kShellMetacharacters,
                    {.method = Method::sparsegpt,
                     .sparsity = Sparsity{.fraction = 1.0 / 3},
                     .quantization = QuantScheme{3, QuantScheme::kPerRow, true},
                     .layer_rules = {parse_layer_rule("layers.[01].*=skip"), parse_layer_rule("down_proj=0,16bits")},
                     .compensate_layer_rules = true,
                     .damping = 1.0 / 7,
                     .mask_block_size = 64,
                     .calibration = {kShellMetacharacters, 7, 33, 18'446'744'073'709'551'615U},
                     .evaluation = {"--json.txt", 0, 99},
                     .runtime = Runtime::transformers});
  expect_round_trip("gpt2", "a b.h5", {.quantization = QuantScheme{5, 32}, .file_size_limit = 123'456'789});
  expect_round_trip("gpt2", "study.h5", {});
}

TEST(CommandLine, SamRecipeRoundTripsThroughShell) {
  expect_round_trip("facebook/sam-vit-base", "study.h5",
                    {.method = Method::ptq4sam_l,
                     .quantization = QuantScheme{6},
                     .layer_rules = {parse_layer_rule("mask_decoder.*=8bits,a8")},
                     .sam = {4, true, false, false, 0.02, 16, 50, kShellMetacharacters, "found.json"}});
}

using tasks::Sweep;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<std::string> get_run_labels(const Sweep& sweep) {
  std::vector<std::string> labels;
  for (const tasks::PlannedRun& run : tasks::plan_sweep(sweep))
    labels.push_back(run.model + " " + format_recipe(run.recipe));
  return labels;
}

auto make_plan_call(const Sweep& sweep) {
  return [sweep] { tasks::plan_sweep(sweep); };
}

TEST(SweepPlan, CombinesOnlySettingsThatEachMethodSupports) {
  EXPECT_THAT(get_run_labels({.models = {"a"},
                              .methods = {Method::sparsegpt, Method::wanda, Method::gptq},
                              .sparsities = {{}, parse_sparsity("2:4")},
                              .bits = {4, 16}}),
              ElementsAre("a SparseGPT 2:4, 4 bits", "a SparseGPT 2:4", "a Wanda 2:4", "a GPTQ 4 bits"));
  EXPECT_THAT(get_run_labels({.models = {"a", "b", "a"}, .methods = {Method::wanda, Method::rtn}}),
              ElementsAre("a Wanda 50%", "a RTN 4 bits", "b Wanda 50%", "b RTN 4 bits"));
  EXPECT_THAT(get_run_labels({.models = {"sam"}, .methods = {Method::minmax}, .bits = {4, 6}, .activation_bits = {8}}),
              ElementsAre("sam MinMax W4A8", "sam MinMax W6A8"));
}

TEST(SweepPlan, BaseRecipeProvidesUnlistedSettings) {
  const Recipe base{.quantization = QuantScheme{8, 32, true},
                    .file_size_limit = 1000,
                    .compensate_layer_rules = true,
                    .damping = 0.1};
  const auto plan =
      tasks::plan_sweep({.base_recipe = base, .models = {"a"}, .sparsities = {parse_sparsity("2:4")}, .bits = {3}});
  ASSERT_EQ(plan.size(), 1);
  EXPECT_TRUE((plan[0].recipe ==
               Recipe{.sparsity = parse_sparsity("2:4"), .quantization = QuantScheme{3, 32, true}, .damping = 0.1}));
}

TEST(SweepPlan, RejectsUnusedOrInvalidSettings) {
  const Sparsity half = parse_sparsity("0.5");
  EXPECT_THAT(make_plan_call({}), throws_input_error("needs a model"));
  EXPECT_THAT(make_plan_call({.models = {"a"}, .methods = {Method::wanda, Method::gptq}, .sparsities = {half}}),
              throws_input_error("gptq has no runs in this sweep"));
  EXPECT_THAT(make_plan_call({.models = {"a"}, .methods = {Method::wanda}, .sparsities = {half}, .bits = {4}}),
              throws_input_error("methods uses bits"));
  EXPECT_THAT(make_plan_call({.models = {"a"}, .bits = {4, 9}}), throws_input_error("bits must be from 2 to 8"));
  EXPECT_THAT(make_plan_call({.models = {"a"}, .sparsities = std::vector(100, half), .bits = std::vector(100, 4)}),
              throws_input_error("more than 1000"));
}

class SweepExecution : public testing::Test {
 protected:
  ScratchDirectory scratch;
  fs::path project_path = scratch / "study.h5";
  Sweep sweep{
      .base_recipe = {.calibration = {.sample_count = 4, .sequence_length = 32}, .evaluation = {.sample_count = 40}},
      .models = {save_random_model(scratch / "model")},
      .methods = {Method::refined, Method::wanda},
      .sparsities = {parse_sparsity("0.3"), parse_sparsity("2:4")}};
};

TEST_F(SweepExecution, RunsShareWorkAndMatchStandaloneRuns) {
  std::vector<std::string> started_activities;
  const Job job{.on_progress = [&](const Progress& progress) {
    if (progress.fraction == 0 && !std::ranges::contains(started_activities, progress.message))
      started_activities.push_back(progress.message);
  }};
  std::vector<RunRecord> finished_runs;
  const std::vector<RunRecord> runs = tasks::run_sweep(
      sweep, project_path, "cpu", job, {.on_complete = [&](const RunRecord& run) { finished_runs.push_back(run); }});
  const Project project = Project::open(project_path);
  ASSERT_EQ(runs.size(), 4);
  EXPECT_EQ(runs, finished_runs);
  EXPECT_EQ(runs, project.list_runs());
  for (const char* shared : {"tokenizing", "checking the weights", "generating calibration text", "forward, block 1"}) {
    EXPECT_THAT(started_activities, testing::Contains(HasSubstr(shared)).Times(1));
  }
  EXPECT_THAT(started_activities, testing::Contains(HasSubstr("run 4 of 4: block 1")));

  for (const RunRecord& run : runs) {
    const RunRecord standalone = tasks::compress_model(sweep.models[0], run.recipe, scratch / "lone.h5", "cpu", {});
    EXPECT_EQ(run.layers, standalone.layers);
    EXPECT_EQ(run.evaluations.at(0).metrics, standalone.evaluations.at(0).metrics);
    EXPECT_TRUE(
        load_evaluation_detail(project, run.id, run.evaluations[0]).value() ==
        load_evaluation_detail(Project::open(scratch / "lone.h5"), standalone.id, standalone.evaluations[0]).value());
  }
}

TEST_F(SweepExecution, ValidatesAllModelsBeforeFirstRun) {
  sweep.models.push_back(save_random_model(scratch / "odd", {.intermediate_size = 162}));
  EXPECT_THAT([&] { tasks::run_sweep(sweep, project_path, "cpu", {}); },
              throws_input_error("odd: N:M group size 4 does not divide"));
  EXPECT_FALSE(fs::exists(project_path));
}

TEST_F(SweepExecution, ContinuesAfterFailedRun) {
  const Job job{.on_progress = [](const Progress& progress) {
    if (progress.message.starts_with("run 2 of 4: block 2")) throw std::runtime_error("out of memory");
  }};
  sweep.keeps_weights = false;
  const std::vector<RunRecord> runs = tasks::run_sweep(sweep, project_path, "cpu", job);
  const Project project = Project::open(project_path);
  EXPECT_EQ(runs, project.list_runs());
  EXPECT_EQ(runs.at(1).failure_reason, "out of memory");
  EXPECT_TRUE(runs[1].has_weights);
  for (const std::size_t run_index : {0, 2, 3}) {
    const RunRecord& run = runs.at(run_index);
    EXPECT_EQ(run.state, RunState::done);
    EXPECT_EQ(run.evaluations.size(), 1);
    const NamedTensors tensors = project.read_layer_tensors(run.id, run.layers.back());
    EXPECT_TRUE(tensors.contains(stored::kMask));
    EXPECT_FALSE(tensors.contains(stored::kValues));
    EXPECT_THAT([&] { tasks::replay_run(project_path, run.id, "cpu", {}); }, throws_input_error("without its weights"));
  }
}

TEST_F(SweepExecution, CancellationKeepsFinishedRuns) {
  const std::stop_source stop;
  const tasks::SweepObserver cancelling_observer{
      .on_complete = [&](const RunRecord&) { std::stop_source(stop).request_stop(); }};
  EXPECT_THROW(tasks::run_sweep(sweep, project_path, "cpu", {stop.get_token()}, cancelling_observer), Cancelled);
  EXPECT_THAT(Project::open(project_path).list_runs(), ElementsAre(testing::Field(&RunRecord::state, RunState::done)));
}

TEST(OriginalWeights, MissingModelIsRejectedWithoutDownload) {
  for (const ModelIdentity& model : {ModelIdentity{"/no/such/model"}, {"nobody/no-such-model", std::string(40, 'a')}}) {
    EXPECT_THAT([&] { tasks::load_reference_weights({.model = model}, {}); },
                throws_input_error("is not on this machine"));
  }
}

}  // namespace

}  // namespace espalier::test
