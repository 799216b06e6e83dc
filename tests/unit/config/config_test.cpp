#include <nlohmann/json.hpp>

#include "core/common/atomic_files.h"
#include "core/common/files.h"
#include "core/common/json.h"
#include "core/config/host_memory.h"
#include "core/config/run_record.h"
#include "tests/support/fixtures.h"

namespace espalier::test {
namespace {

Recipe parse_recipe_json(std::string_view json) {
  return parse_json(json, "test").get<Recipe>();
}

TEST(Sparsity, ParsesFractionsPercentagesAndPatterns) {
  EXPECT_EQ(parse_sparsity("33.3%"), parse_sparsity("0.333"));
  EXPECT_EQ(parse_sparsity("1:4"), (Sparsity{.fraction = 0.25, .pruned_count = 1, .group_size = 4}));
  EXPECT_EQ(to_string(parse_sparsity("0.07")), "7%");
  for (const char* text :
       {"", "0", "1", "50", "nan", "0,5", "-0.5", "100%", "4:4", "0:4", "2:0", "0:0", "2:512", "2:"}) {
    EXPECT_THAT([&] { parse_sparsity(text); }, throws_input_error("sparsity")) << text;
  }
}

TEST(Recipe, RejectsInvalidSettings) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {R"({"method": "gptq", "sparsity": 0.5, "quantization": {}})", "gptq does not prune"},
      {R"({"method": "wanda", "sparsity": 0.5, "quantization": {}})", "wanda does not quantize"},
      {R"({"method": "sparsegpt", "quantization": {}})", "use gptq"},
      {R"({"method": "rtn"})", "rtn needs bits"},
      {R"({"method": "rtn", "quantization": {"bits": 9}})", "from 2 to 8"},
      {R"({"sparsity": 0.5, "damping": -1})", "damping"},
      {R"({"sparsity": 0.5, "mask_block": 0})", "mask block"},
      {R"({"sparsity": 0.5, "calibration": {"length": 1}})", "calibration sequence length"},
      {R"({"sparsity": 0.5, "evaluation": {"count": -1}})", "evaluation samples"},
  };
  for (const auto& test_case : cases)
    EXPECT_THAT([&] { validate_settings(parse_recipe_json(test_case.first)); }, throws_input_error(test_case.second));
}

TEST(Recipe, EveryMethodHasValidDefaults) {
  for (const MethodInfo& method : get_methods()) {
    EXPECT_NO_THROW(validate_settings(apply_default_compression({.method = parse_method(method.name)})));
  }
  EXPECT_EQ(format_recipe(apply_default_compression({.method = Method::gptq})), "GPTQ 4 bits");
}

TEST(Recipe, JsonRoundTrips) {
  const Recipe recipe{.method = Method::sparsegpt,
                      .sparsity = parse_sparsity("2:4"),
                      .quantization = QuantScheme{.bits = 3, .group_size = 64, .symmetric = true},
                      .damping = 0.1,
                      .mask_block_size = 32,
                      .calibration = {.source = "글.txt", .sample_count = 3, .sequence_length = 17, .seed = UINT64_MAX},
                      .evaluation = {.source = "c4", .sample_count = 0}};
  EXPECT_EQ(parse_recipe_json(to_json_text(recipe)), recipe);
  EXPECT_EQ(format_recipe(recipe), "SparseGPT 2:4, 3 bits");
}

TEST(Recipe, JsonRejectsUnknownKeysAndWrongTypes) {
  EXPECT_THAT([] { parse_recipe_json(R"({"calibration": {"sample": 3}})"); },
              throws_input_error("unknown key \"sample\""));
  EXPECT_THAT([] { parse_recipe_json(R"({"quantization": {"bits": 3.5}})"); },
              throws_input_error("recipe.quantization.bits"));
  EXPECT_THAT([] { parse_recipe_json(R"({"mask_block": 4294967297})"); }, throws_input_error("recipe.mask_block"));
}

TEST(RunRecord, WeightsSparsityByLayerSize) {
  const RunRecord run{.layers = {{.row_count = 1, .column_count = 1, .sparsity = 1},
                                 {.row_count = 1, .column_count = 3, .sparsity = 0}}};
  EXPECT_DOUBLE_EQ(run.get_mean_sparsity(), 0.25);
}

TEST(JsonFile, ErrorsReportFileAndLine) {
  const ScratchDirectory directory;
  const auto write_and_parse = [&](const std::string& text) {
    return read_json_file(directory.write("config.json", text));
  };
  EXPECT_EQ(write_and_parse("\xef\xbb\xbf[\"\\\"" + std::string(100, '[') + "\"]").size(), 1);
  EXPECT_THAT([&] { write_and_parse("{\n  \"a\": ,\n}"); },
              throws_input_error("config.json is not valid JSON: parse error at line 2"));
  EXPECT_THAT([&] { write_and_parse(std::string(100'000, '[')); }, throws_input_error("levels deep"));
  EXPECT_THAT([&] { read_json_file(directory / "absent.json"); }, throws_input_error("No such file"));
}

TEST(StagedPath, ReplacesFileOnlyOnCommit) {
  const ScratchDirectory directory;
  const auto file = directory.write("file", "old");
  for (const bool should_commit : {false, true}) {
    {
      StagedPath staged(file);
      FileWriter(staged.get_path()).write("new");
      if (should_commit) staged.commit(OverwritePolicy::replace);
    }
    EXPECT_EQ(MappedFile(file).get_text(), should_commit ? "new" : "old");
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(directory.path()), {}), 1);
  }
}

TEST(StagedOutput, KeepsFileCreatedBeforeCommit) {
  const ScratchDirectory directory;
  {
    const StagedOutput staged(directory / "file");
    FileWriter(staged.get_path()).write("ours");
    directory.write("file", "theirs");
    EXPECT_THAT([&] { staged.commit(); }, throws_input_error("already exists"));
  }
  EXPECT_EQ(MappedFile(directory / "file").get_text(), "theirs");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(directory.path()), {}), 1);
}

TEST(StagedOutput, RemovesOnlyOrphanedOutputs) {
  const ScratchDirectory directory;
  const auto write_and_exit = [&] {
    const StagedOutput killed(directory / "killed");
    FileWriter(killed.get_path()).write("weights");
    _exit(0);
  };
  const StagedOutput live(directory / "live");
  FileWriter(live.get_path()).write("live");
  EXPECT_EXIT(write_and_exit(), testing::ExitedWithCode(0), "");
  EXPECT_EQ(get_directory_bytes(directory.path()), 11);
  write_output_file(directory / "next", "");
  EXPECT_EQ(get_directory_bytes(directory.path()), 4);
}

TEST(Files, RejectsInsufficientDiskSpace) {
  const ScratchDirectory directory;
  EXPECT_THAT([&] { require_disk_space(directory / "new", 900'000'000'000'000); }, throws_input_error("needs 900 TB"));
}

TEST(HostMemory, IsMinimumOfMeminfoAndCgroupLimits) {
  const ScratchDirectory root;
  root.write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:      10 kB\n");
  EXPECT_EQ(get_available_host_memory(root.path()), 10240);

  root.write("proc/self/cgroup", "0::/job/step\n");
  root.write("sys/fs/cgroup/job/step/memory.max", "max\n");
  root.write("sys/fs/cgroup/job/memory.max", "5000\n");
  root.write("sys/fs/cgroup/job/memory.stat", "anon_thp 7\nanon 1000\nfile 3000\n");
  EXPECT_EQ(get_available_host_memory(root.path()), 4000);

  root.write("proc/self/cgroup", "7:cpu:/other\n4:memory:/slurm/job\n");
  root.write("sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes", "3000\n");
  root.write("sys/fs/cgroup/memory/slurm/job/memory.stat", "rss 5\ntotal_rss 500\n");
  EXPECT_EQ(get_available_host_memory(root.path()), 2500);
}

}  // namespace

}  // namespace espalier::test
