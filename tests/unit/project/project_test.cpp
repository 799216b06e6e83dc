#include <sys/resource.h>

#include <cmath>
#include <csignal>
#include <random>
#include <thread>

#include "core/project/hdf5_node.h"
#include "core/project/project.h"
#include "core/project/project_copier.h"
#include "core/project/project_files.h"
#include "core/project/run_artifact.h"
#include "core/project/run_writer.h"
#include "core/project/sam_statistics.h"
#include "core/project/statistics_cache.h"
#include "tests/support/fixtures.h"
#include "tests/support/synthetic_statistics.h"
#include "tests/support/tensor_builders.h"

namespace espalier::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

std::vector<StoredLayer> make_block(int index, std::size_t value_count = 1000) {
  const LayerRecord record{.name = fmt::format("layers.{}.up_proj", index),
                           .projection = "up_proj",
                           .block_index = index,
                           .row_count = 2,
                           .column_count = 8,
                           .sparsity = 0.5,
                           .error = 1.0 / 3};
  return {{record,
           {{"values", make_float_tensor(std::vector<float>(value_count, 1.5))},
            {"half", make_tensor<std::uint16_t>(DataType::f16, {1, 2}, {0x3c00, 0x7bff})},
            {"brain", make_tensor<std::uint16_t>(DataType::bf16, {2}, {0x3f80, 0xc040})}}}};
}

class ProjectTest : public testing::Test {
 protected:
  RunWriter start_run() const {
    const RunRecord record{.model = {"모델", "main", "abc"}, .recipe = apply_default_compression({}), .block_count = 2};
    return {project, record, make_tensor<std::int32_t>(DataType::i32, {1, 3}, {5, 6, 7})};
  }

  RunRecord write_finished_run() const {
    RunWriter writer = start_run();
    writer.add_block(make_block(0), 1);
    writer.add_block(make_block(1), 2);
    writer.mark_done(2.5);
    return writer.get_record();
  }

  const ScratchDirectory directory;
  const Project project = Project::open_or_create(directory / "study.h5");
};

TEST_F(ProjectTest, RunRoundTrips) {
  const RunRecord run = write_finished_run();
  EXPECT_THAT(Project::open(directory / "study.h5").list_runs(), ElementsAre(run));
  EXPECT_THAT(get_elements<std::int32_t>(project.read_calibration_tokens(run.id)), ElementsAre(5, 6, 7));
  const NamedTensors loaded = project.read_layer_tensors(run.id, run.layers[1]);
  const std::vector<StoredLayer> written = make_block(1);
  for (const auto& [name, tensor] : written.front().tensors) {
    EXPECT_EQ(loaded.at(name).type, tensor.type);
    EXPECT_EQ(loaded.at(name).shape, tensor.shape);
    EXPECT_TRUE(std::ranges::equal(loaded.at(name).bytes, tensor.bytes));
  }
  EXPECT_THAT(project.read_layer_tensors(run.id, run.layers[0], {"half", "codes"}), ElementsAre(Key("half")));
}

TEST_F(ProjectTest, MappedLayerSurvivesPageReleaseAndUnlink) {
  RunWriter writer = start_run();
  writer.add_block(make_block(0, 3'000'000), 1);
  const RunRecord& run = writer.get_record();
  const MappedTensors mapped = map_layer_tensors(project, run.id, run.layers[0]);
  EXPECT_EQ(mapped.tensors.size(), 3);

  const fs::path file = directory / "study.runs" / run.id / "block-000.h5";
  const std::string bytes(MappedFile(file).get_text());
  fs::remove(file);
  mapped.release_pages();
  EXPECT_EQ(std::ranges::count(mapped.tensors.at("values").as_span<float>(), 1.5), 3'000'000);
  directory.write(file, std::string(bytes).replace(10'000'000, 1, "x"));
  EXPECT_THAT([&] { map_layer_tensors(project, run.id, run.layers[0]); }, throws_input_error("checksum"));
}

TEST_F(ProjectTest, DuplicateRunIsNewestAndIndependent) {
  const RunRecord original = write_finished_run();
  const RunRecord copy = project.duplicate_run(original.id);
  EXPECT_THAT(project.list_runs(), ElementsAre(original, copy));
  EXPECT_EQ(copy.name, "Refined 50% (copy)");
  EXPECT_EQ(copy.layers, original.layers);

  project.discard_weights(original.id);
  EXPECT_FALSE(project.read_run(original.id).has_weights);
  EXPECT_EQ(project.read_run(original.id).layers, original.layers);
  EXPECT_THAT(project.read_layer_tensors(original.id, original.layers[1]), ElementsAre(Key("brain"), Key("half")));

  project.remove_run(original.id);
  EXPECT_THAT(project.list_runs(), ElementsAre(copy));
  EXPECT_EQ(project.read_layer_tensors(copy.id, copy.layers[1]).at("values").shape[0], 1000);
  EXPECT_THAT(hdf5::Node::open_file(project.get_path()).open_child("runs").list_children(), ElementsAre(copy.id));
  EXPECT_EQ(std::distance(fs::directory_iterator(directory / "study.runs"), {}), 2)
      << "expected the copy's directory and the lock file";
  EXPECT_THAT([&] { project.remove_run(original.id); }, throws_input_error("has no run"));
}

TEST_F(ProjectTest, RejectsChangesToActiveRun) {
  std::optional<RunWriter> writer = start_run();
  const std::string id = writer->get_record().id;
  EXPECT_THAT([&] { project.remove_run(id); }, throws_input_error("still being written"));
  EXPECT_THAT([&] { project.duplicate_run(id); }, throws_input_error("still being written"));
  EXPECT_THAT([&] { project.discard_weights(id); }, throws_input_error("still being written"));
  writer.reset();
  EXPECT_THAT([&] { project.discard_weights(id); }, throws_input_error("is not done"));

  directory.write(fs::path("study.runs") / id / "run.h5", "corrupt");
  project.remove_run(id);
  EXPECT_TRUE(project.list_runs().empty());
}

TEST_F(ProjectTest, KilledRunKeepsBlocksAndResumes) {
  const auto write_until_killed = [&] {
    RunWriter writer = start_run();
    writer.add_block(make_block(0), 7);
    std::raise(SIGKILL);
  };
  EXPECT_EXIT(write_until_killed(), testing::KilledBySignal(SIGKILL), "");
  const RunRecord killed = project.read_run({});
  EXPECT_EQ(killed.state, RunState::partial);
  EXPECT_EQ(killed.get_finished_block_count(), 1);
  EXPECT_EQ(killed.compress_seconds, 7);
  {
    RunWriter writer(project, killed.id);
    EXPECT_THAT([&] { return RunWriter(project, killed.id); }, throws_input_error("still being written"));
    writer.mark_failed("out of memory");
    EXPECT_EQ(project.read_run({}), writer.get_record());
  }
  {
    RunWriter writer(project, killed.id);
    writer.add_block(make_block(1), 8);
    writer.mark_done(9);
  }
  EXPECT_EQ(project.read_run({}).get_finished_block_count(), 2);
  EXPECT_EQ(project.read_run({}).failure_reason, "");
  EXPECT_THAT([&] { return RunWriter(project, killed.id); }, throws_input_error("already done"));
}

TEST_F(ProjectTest, FailedWriteLosesOnlyCurrentBlock) {
  const auto write_past_limit = [&](rlim_t bytes) {
    RunWriter writer = start_run();
    writer.add_block(make_block(0), 1);
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{bytes, bytes};
    setrlimit(RLIMIT_FSIZE, &limit);
    try {
      writer.add_block(make_block(1, 100'000), 2);
    } catch (const std::runtime_error& error) {
      writer.mark_failed(error.what());
      std::exit(writer.get_record().failure_reason.ends_with("File too large") ? 1 : 2);
    }
  };
  for (const rlim_t bytes : {100, 100'000, 402'500}) {
    EXPECT_EXIT(write_past_limit(bytes), testing::ExitedWithCode(1), "") << bytes;
    EXPECT_EQ(project.read_run({}).get_finished_block_count(), 1);
  }
}

TEST_F(ProjectTest, ConcurrentWritersGetDistinctRuns) {
  {
    std::vector<std::jthread> writers(4);
    for (std::jthread& writer : writers) writer = std::jthread([&] { write_finished_run(); });
  }
  const RunRecord newest = write_finished_run();
  EXPECT_EQ(project.read_run({}), newest);
  EXPECT_EQ(std::ranges::count(project.list_runs(), RunState::done, &RunRecord::state), 5);
}

TEST_F(ProjectTest, EvaluationReplacesOnlySameProtocol) {
  const std::string id = write_finished_run().id;
  Evaluation first{.data_name = "글",
                   .data_hash = "1",
                   .sequence_length = 8,
                   .is_sample_text = true,
                   .metrics = {{&metrics::kPerplexity, {30}}}};
  const Evaluation second{.data_hash = "2",
                          .metrics = {{&metrics::kPerplexity, {.value = HUGE_VAL, .reference = 20}},
                                      {&metrics::kKl, {.value = 0.5, .standard_error = 0.25, .tail = 4}}}};
  project.add_evaluation(id, first);
  project.add_evaluation(id, second);
  first.metrics[&metrics::kPerplexity] = {31};
  project.add_evaluation(id, first);
  EXPECT_THAT(project.read_run(id).evaluations, ElementsAre(first, second));
}

TEST_F(ProjectTest, CorruptionIsReportedPerRun) {
  const std::array runs{write_finished_run(), write_finished_run(), write_finished_run()};
  const fs::path block_file = directory / "study.runs" / runs[0].id / "block-001.h5";
  std::string bytes(MappedFile(block_file).get_text());
  bytes.at(bytes.find(to_raw_bytes<float>({1.5, 1.5}))) ^= 1;
  directory.write(block_file, bytes);
  fs::resize_file(directory / "study.runs" / runs[1].id / "run.h5", 500);

  EXPECT_THAT([&] { project.read_layer_tensors(runs[0].id, runs[0].layers[1]); },
              throws_input_error("block-001.h5 is corrupt"));
  EXPECT_EQ(project.list_runs()[1].state, RunState::failed);
  EXPECT_THAT(project.list_runs()[1].failure_reason, HasSubstr("run.h5 is corrupt"));
  EXPECT_EQ(project.list_runs()[2], runs[2]);
}

TEST_F(ProjectTest, RejectsPathTraversalInRunId) {
  const std::string id = write_finished_run().id;
  for (const std::string& invalid_id :
       {"../study.runs/" + id, (directory / "study.runs" / id).string(), std::string()}) {
    EXPECT_THAT([&] { project.read_run(invalid_id); }, throws_input_error("has no run"));
  }
}

TEST_F(ProjectTest, DoesNotFollowExternalSymlinks) {
  const RunRecord run = write_finished_run();
  const fs::path secret = directory.write("outside/secret.h5", "secret");
  const fs::path runs = directory / "study.runs";
  fs::create_directory_symlink(secret.parent_path(), runs / "20000101-000000");
  fs::create_directory_symlink(secret.parent_path(), runs / ".unfinished-1");
  fs::create_directory_symlink(secret.parent_path(), runs / "cache");
  fs::create_symlink(secret, runs / run.id / "sam.h5");

  EXPECT_THAT(project.list_runs(), ElementsAre(run));
  EXPECT_THAT([&] { StatisticsCache(project, "key").has_block(0); }, throws_input_error("link"));
  EXPECT_THAT([&] { project.read_artifact(run.id, "sam"); }, throws_input_error("link"));
  ProjectCopier::save_as(project, directory / "copy.h5", {});
  EXPECT_FALSE(fs::exists(directory / "copy.runs" / run.id / "sam.h5"));
  write_finished_run();
  project.remove_run(run.id);
  EXPECT_EQ(std::distance(fs::directory_iterator(secret.parent_path()), {}), 1);
  EXPECT_EQ(fs::file_size(secret), 6);

  fs::create_directory_symlink(secret.parent_path(), directory / "other.runs");
  EXPECT_THAT([&] { Project::open_or_create(directory / "other.h5"); }, throws_input_error("is a symlink"));
}

TEST_F(ProjectTest, OpensAfterMoveAndRename) {
  const RunRecord run = write_finished_run();
  fs::create_directory(directory / "new");
  fs::rename(directory / "study.h5", directory / "new/내 연구.v2.h5");
  EXPECT_THAT([&] { Project::open(directory / "new/내 연구.v2.h5").list_runs(); },
              throws_input_error("Move or rename that directory"));
  fs::rename(directory / "study.runs", directory / "new/내 연구.v2.runs");
  EXPECT_THAT(Project::open(directory / "new/내 연구.v2.h5").list_runs(), ElementsAre(run));
}

TEST_F(ProjectTest, CopyIsIndependentAndNeverOverwrites) {
  const RunRecord run = write_finished_run();
  const RunRecord corrupt = write_finished_run();
  directory.write("study.runs/" + corrupt.id + "/run.h5", "corrupt");
  EXPECT_THAT(ProjectCopier::save_as(project, directory / "copy.h5", {}).skipped_run_ids, ElementsAre(corrupt.id));
  project.discard_weights(run.id);
  const Project copy = Project::open(directory / "copy.h5");
  EXPECT_THAT(copy.list_runs(), ElementsAre(run));
  EXPECT_TRUE(copy.read_layer_tensors(run.id, run.layers[0]).contains("values"));
  EXPECT_THAT([&] { ProjectCopier::save_as(project, directory / "copy.h5", {}); },
              throws_input_error("already exists"));
}

TEST_F(ProjectTest, CopiesShareNoInode) {
  project.duplicate_run(write_finished_run().id);
  ProjectCopier::save_as(project, directory / "copy.h5", {});
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(directory.path())) {
    EXPECT_TRUE(entry.is_directory() || entry.hard_link_count() == 1) << entry;
  }
}

TEST_F(ProjectTest, CopySkipsRunWithCorruptBlock) {
  const RunRecord corrupt = write_finished_run();
  write_finished_run();
  const fs::path file = fs::path("study.runs") / corrupt.id / "block-001.h5";
  std::string bytes(MappedFile(directory / file).get_text());
  bytes[bytes.find(std::string("\0\0\xC0\x3F\0\0\xC0\x3F", 8))] ^= 1;
  directory.write(file, bytes);
  EXPECT_THAT(ProjectCopier::save_as(project, directory / "copy.h5", {}).skipped_run_ids, ElementsAre(corrupt.id));
  EXPECT_THAT(ProjectCopier::write_archive(project, directory / "copy.zip", {}, {}).skipped_run_ids,
              ElementsAre(corrupt.id));
  EXPECT_THAT([&] { project.duplicate_run(corrupt.id); }, throws_input_error("block-001.h5 is corrupt"));
}

TEST_F(ProjectTest, ArchiveKeepsConcurrentlyCreatedFile) {
  write_finished_run();
  const Job job{.on_progress = [&](const Progress&) { directory.write("study.zip", "theirs"); }};
  EXPECT_THAT([&] { ProjectCopier::write_archive(project, directory / "study.zip", {}, job); },
              throws_input_error("already exists"));
  EXPECT_EQ(MappedFile(directory / "study.zip").get_text(), "theirs");
}

TEST_F(ProjectTest, DetectsBitFlipsInRunFile) {
  const RunRecord run = write_finished_run();
  const fs::path file = fs::path("study.runs") / run.id / "run.h5";
  const std::string original(MappedFile(directory / file).get_text());
  std::mt19937 rng(0);
  for (std::size_t offset = 0; offset < original.size(); ++offset) {
    std::string bytes = original;
    bytes[offset] = static_cast<char>(bytes[offset] ^ (1 << rng() % 8));
    directory.write(file, bytes);
    const RunRecord stored = project.list_runs().at(0);
    ASSERT_TRUE(stored == run || stored.failure_reason.contains("run.h5")) << offset << ": " << stored.failure_reason;
  }
}

TEST_F(ProjectTest, DoesNotEvictCacheInUse) {
  const StatisticsCache used(project, "used");
  used.write_block(0, make_block(0)[0].tensors);
  StatisticsCache(project, "idle").write_block(0, make_block(0)[0].tensors);
  for (const char* key : {"a", "b", "c", "d"}) StatisticsCache(project, key).write_block(0, make_block(0)[0].tensors);
  EXPECT_TRUE(used.has_block(0));
  EXPECT_FALSE(fs::exists(directory / "study.runs/cache/idle"));
}

TEST_F(ProjectTest, RebuildsMissingProjectFile) {
  const RunRecord run = write_finished_run();
  fs::remove(project.get_path());
  EXPECT_THAT(Project::open(project.get_path()).list_runs(), ElementsAre(run));
  Project::open_or_create(project.get_path());
  EXPECT_THAT(hdf5::Node::open_file(project.get_path()).open_child("runs").list_children(), ElementsAre(run.id));
}

TEST_F(ProjectTest, RejectsOtherFilesWithoutModifyingThem) {
  directory.write("text.h5", "notes");
  hdf5::Node::write_file(directory / "foreign.h5", [](const hdf5::Node& file) { file.add_group("weights"); });
  hdf5::Node::write_file(directory / "newer.h5", [](const hdf5::Node& file) {
    file.set_text("format", "espalier project");
    file.set_integer("format_version", project_files::kFormatVersion + 1);
  });
  for (const std::string name : {"text", "foreign", "newer"}) {
    const fs::path path = directory / (name + ".h5");
    const std::string before(MappedFile(path).get_text());
    EXPECT_THAT([&] { Project::open_or_create(path); },
                throws_input_error(name == "newer" ? "newer Espalier" : "not an Espalier project"));
    EXPECT_EQ(MappedFile(path).get_text(), before);
    EXPECT_FALSE(fs::exists(directory / (name + ".runs")));
  }
  EXPECT_THAT([&] { Project::open(directory / "absent.h5"); }, throws_input_error("there is no project"));
}

class QuantizerStatisticsTest : public testing::Test {
 protected:
  ScratchDirectory temp_directory;
  Project project = Project::open_or_create(temp_directory / "study.h5");
  std::string run_id =
      RunWriter(project, {.kind = ModelKind::sam}, {.type = DataType::i32, .shape = {0, 1}}).get_record().id;
};

TEST_F(QuantizerStatisticsTest, RoundTripsThroughProject) {
  EXPECT_EQ(load_quantizer_statistics(project, run_id), QuantizerStatistics{});
  QuantizerStatistics statistics = make_synthetic_statistics();
  statistics.attentions[0].tau_candidates.clear();
  store_quantizer_statistics(project, run_id, statistics);
  EXPECT_EQ(load_quantizer_statistics(project, run_id), statistics);
}

TEST_F(QuantizerStatisticsTest, StoresGalleryPerEvaluation) {
  const std::vector<ImageScore> scores{{"/사진/a b.jpg", 2, 2, 3, 0.9, {0, 0.5, 2, 2}, 0.75, "13", "04"},
                                       {.path = "/no prompts.png", .width = 5, .height = 1},
                                       {"/c.jpg", 1, 3, 1, 1, {0, 0, 1, 3}, 1, "3", "3"}};
  store_gallery(project, run_id, {.data_hash = "aa"}, scores);
  store_gallery(project, run_id, {.data_hash = "../bb"}, {scores[2]});
  EXPECT_EQ(load_gallery(project, run_id, {.data_hash = "aa"}), scores);
  EXPECT_EQ(load_gallery(project, run_id, {.data_hash = "../bb"}), std::vector{scores[2]});
  EXPECT_THAT(load_gallery(project, run_id, {.data_hash = "cc"}), testing::IsEmpty());
}

}  // namespace

}  // namespace espalier::test
