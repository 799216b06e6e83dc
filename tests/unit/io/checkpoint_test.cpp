#include <zip.h>

#include <nlohmann/json.hpp>
#include <random>

#include "core/common/json.h"
#include "core/io/checkpoint.h"
#include "core/io/directory_export.h"
#include "tests/support/fixtures.h"
#include "tests/support/tensor_builders.h"

namespace espalier::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::Key;

class CheckpointTest : public testing::Test {
 protected:
  auto make_open_call(const fs::path& name = "model") const {
    return [path = directory / name] { return Checkpoint(path).get_raw_tensors().size(); };
  }

  void write_raw_safetensors(const std::string& header, const std::string& data) const {
    directory.write("model/model.safetensors", to_raw_bytes<std::uint64_t>({header.size()}) + header + data);
  }

  void write_index(const std::string& shard) const {
    directory.write("model/model.safetensors.index.json", R"({"weight_map": {"a": ")" + shard + "\"}}");
  }

  const ScratchDirectory directory;
  const std::string weights = serialize_safetensors({{"a", make_float_tensor({1, 2})}});
};

TEST_F(CheckpointTest, AlignsTensorsAfterUnpaddedHeader) {
  write_raw_safetensors(R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}} )", to_raw_bytes<float>({1, 2}));
  const Checkpoint checkpoint(directory / "model");
  const TensorView tensor = checkpoint.load_tensor("a");
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.bytes.data()) % alignof(float), 0);
  EXPECT_THAT(get_elements(tensor), ElementsAre(1, 2));
}

TEST_F(CheckpointTest, RejectsTruncationAtAnyOffset) {
  for (std::size_t size = 0; size < weights.size(); ++size) {
    directory.write("model/model.safetensors", weights.substr(0, size));
    EXPECT_THAT(make_open_call(), throws_input_error("is truncated")) << size;
  }
}

TEST_F(CheckpointTest, RejectsShapeAndDataSizeMismatch) {
  for (const std::string shape : {"[3]", "[-2]", "[2,4611686018427387905]", "2"}) {
    write_raw_safetensors(R"({"a":{"dtype":"F32","data_offsets":[0,8],"shape":)" + shape + "}}",
                          to_raw_bytes<float>({1, 2}));
    EXPECT_THAT(make_open_call(), throws_input_error("is corrupt")) << shape;
  }
}

TEST_F(CheckpointTest, DiagnosesDirectoryWithoutWeights) {
  const std::vector<std::array<std::string, 3>> cases{
      {"lfs/model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"gguf/model-q4.gguf", "GGUF", "GGUF file"},
      {"adapter/adapter_model.safetensors", weights, "only an adapter"},
      {"page/pytorch_model.bin", "<!doctype html><html>", "neither a safetensors file"},
      {"shard/model-00001-of-00002.safetensors", weights, "model.safetensors.index.json is missing"},
      {"empty/config.json", "{}", "contains no weights"},
  };
  for (const auto& [name, contents, expected_error] : cases) {
    EXPECT_THAT(make_open_call(directory.write(name, contents).parent_path()), throws_input_error(expected_error));
  }
  write_index("part.safetensors");
  EXPECT_THAT(make_open_call(), throws_input_error("part.safetensors is missing"));
}

TEST_F(CheckpointTest, RejectsShardsOutsideDirectory) {
  const fs::path outside = directory.write("outside.safetensors", weights);
  fs::create_directory(directory / "model");
  fs::create_symlink(outside, directory / "model/link.safetensors");
  for (const std::string& shard : std::vector<std::string>{"../outside.safetensors", outside, "link.safetensors"}) {
    write_index(shard);
    EXPECT_THAT(make_open_call(), throws_input_error("outside the model's directory")) << shard;
  }
}

class DenseExportTest : public testing::Test {
 protected:
  DenseExportTest() {
    directory.write("hub/blobs/weights",
                    serialize_safetensors({{"a", make_tensor<std::uint8_t>(DataType::u8, {4}, {7, 8, 9, 0})},
                                           {"embedding", make_float_tensor({1, 2})},
                                           {"layer", make_float_tensor({3, 4})},
                                           {"lm_head.weight", make_float_tensor({1, 2})}}));
    directory.write("hub/blobs/template", "{{ messages }}");
    directory.write(model_directory / "config.json", R"({"tie_word_embeddings": false})");
    fs::create_symlink("../../blobs/weights", model_directory / "model.safetensors");
    fs::create_symlink("../../blobs/template", model_directory / "chat_template.jinja");
  }

  std::uintmax_t export_model(const fs::path& destination, const Job& job = {},
                              std::uintmax_t shard_bytes = DirectoryOverrides().max_shard_bytes) const {
    const Checkpoint source(model_directory);
    const PlannedTensors replacement =
        plan_tensor("layer", {DataType::f32, {2}}, [] { return make_float_tensor({0, 5}); });
    const ExportPlan plan =
        plan_directory_export(source, {.replacements = {{"layer", replacement}}, .max_shard_bytes = shard_bytes});
    write_export(plan, source.get_directory(), destination, job);
    return plan.get_byte_count();
  }

  const ScratchDirectory directory;
  const fs::path model_directory = directory / "hub/snapshots/main";
  const fs::path output_directory = directory / "out";
};

TEST_F(DenseExportTest, WritesCompleteShardedDirectory) {
  fs::create_directory(output_directory);
  const std::uintmax_t reported_size = export_model(output_directory / "", {}, 12);
  std::uintmax_t size = 0;
  for (const auto& entry : fs::directory_iterator(output_directory)) {
    EXPECT_FALSE(entry.is_symlink());
    size += entry.file_size();
  }
  EXPECT_EQ(reported_size, size);
  EXPECT_EQ(MappedFile(output_directory / "chat_template.jinja").get_text(), "{{ messages }}");
  const Checkpoint exported(output_directory / "model-00002-of-00003.safetensors");
  EXPECT_THAT(exported.get_raw_tensors(), ElementsAre(Key("a"), Key("embedding"), Key("layer"), Key("lm_head.weight")));
  EXPECT_THAT(get_elements(exported.get_raw_tensors().at("embedding")), ElementsAre(1, 2));
  EXPECT_THAT(get_elements(exported.get_raw_tensors().at("layer")), ElementsAre(0, 5));
}

TEST_F(DenseExportTest, OmitsTiedLmHead) {
  directory.write(model_directory / "config.json", "{}");
  export_model(output_directory);
  EXPECT_FALSE(Checkpoint(output_directory).get_raw_tensors().contains("lm_head.weight"));
  EXPECT_EQ(read_json_file(output_directory / "config.json").at("tie_word_embeddings"), true);
}

TEST_F(DenseExportTest, NeverOverwrites) {
  const fs::path existing_file = directory.write("out/kept", "mine");
  EXPECT_THAT([&] { export_model(output_directory); }, throws_input_error("already exists"));
  EXPECT_THAT([&] { export_model(existing_file); }, throws_input_error("already exists"));
  EXPECT_THAT([&] { export_model(model_directory); }, throws_input_error("source model's directory"));
  EXPECT_THAT([&] { export_model(model_directory / "new"); }, throws_input_error("source model's directory"));
  EXPECT_EQ(MappedFile(existing_file).get_text(), "mine");
}

TEST_F(DenseExportTest, CleansUpWhenCancelled) {
  std::stop_source stop;
  const Job job{stop.get_token(), [&](const Progress& progress) {
                  if (progress.fraction > 0) stop.request_stop();
                }};
  EXPECT_THROW(export_model(output_directory, job), Cancelled);
  EXPECT_EQ(std::distance(fs::directory_iterator(directory.path()), {}), 1);
}

}  // namespace
}  // namespace espalier::test

// tests/reference covers files written by PyTorch itself.
namespace espalier::test {
namespace {

std::string pickle_string(const std::string& value) {
  return "X" + to_raw_bytes<std::uint32_t>({static_cast<std::uint32_t>(value.size())}) + value;
}

std::string pickle_integer(std::int32_t number) {
  return "J" + to_raw_bytes<std::int32_t>({number});
}

std::string make_pickle(const std::string& value) {
  return "\x80\x02" + value + ".";
}

/// Returns the pickle opcodes of one state dict item: a 2 x 2 view of storage "0".
std::string pickle_tensor_item(const std::string& name, int offset, int row_stride, int column_stride) {
  const std::string storage = "(" + pickle_string("storage") + "ctorch\nFloatStorage\n" + pickle_string("0") +
                              pickle_string("cpu") + pickle_integer(5);
  return pickle_string(name) + "ctorch._utils\n_rebuild_tensor_v2\n(" + storage + "tQ" + pickle_integer(offset) + "(" +
         pickle_integer(2) + pickle_integer(2) + "t(" + pickle_integer(row_stride) + pickle_integer(column_stride) +
         "ttRs";
}

class TorchFileTest : public testing::TestWithParam<bool> {
 protected:
  std::string serialize_checkpoint(const std::string& items) const {
    const std::string state_dict = make_pickle("ccollections\nOrderedDict\n)R" + items);
    const std::string storage = to_raw_bytes<float>({0, 1, 2, 3, 4});
    if (!GetParam()) {
      return make_pickle(pickle_integer(0)) + make_pickle(pickle_integer(1001)) + make_pickle("}") + state_dict +
             make_pickle("]" + pickle_string("0") + "a") + to_raw_bytes<std::int64_t>({5}) + storage;
    }
    const auto path = directory / "archive.zip";
    zip_t* archive = zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
    for (const auto& [name, bytes] : {std::pair("model/data.pkl", &state_dict), std::pair("model/data/0", &storage)}) {
      const auto index = zip_file_add(archive, name, zip_source_buffer(archive, bytes->data(), bytes->size(), 0), 0);
      zip_set_file_compression(archive, index, ZIP_CM_STORE, 0);
    }
    zip_close(archive);
    return std::string(MappedFile(path).get_text());
  }

  NamedTensors load_tensors(const std::string& bytes) const {
    std::filesystem::remove(directory / "model.pth");
    return Checkpoint(directory.write("model.pth", bytes)).get_raw_tensors();
  }

  const ScratchDirectory directory;
};

TEST_P(TorchFileTest, ReadsViewsOfSharedStorage) {
  const NamedTensors tensors = load_tensors(
      serialize_checkpoint(pickle_tensor_item("plain", 0, 2, 1) + pickle_tensor_item("transposed", 1, 1, 2)));
  EXPECT_THAT(get_elements(tensors.at("plain")), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(get_elements(tensors.at("transposed")), ElementsAre(1, 3, 2, 4));
}

TEST_P(TorchFileTest, RejectsOutOfBoundsViews) {
  for (const std::string& invalid_item : {pickle_tensor_item("a", 2, 2, 1), pickle_tensor_item("a", -1, 2, 1),
                                          pickle_tensor_item("a", 0, 4, 1), pickle_tensor_item("a", 1, -2, 1)}) {
    EXPECT_THAT([&] { load_tensors(serialize_checkpoint(invalid_item)); }, throws_input_error("is corrupt"));
  }
}

TEST_P(TorchFileTest, RejectsNonTensorObjects) {
  EXPECT_THAT([&] { load_tensors(serialize_checkpoint(pickle_string("args") + "cargparse\nNamespace\n)Rs")); },
              throws_input_error("argparse.Namespace"));
}

TEST_P(TorchFileTest, CorruptFileLoadsOrThrowsInputError) {
  const std::string original = serialize_checkpoint(pickle_tensor_item("a", 1, 1, 2));
  EXPECT_THAT([&] { load_tensors(original.substr(0, original.size() - 12)); }, throws_input_error("is truncated"));
  std::mt19937 rng(1);
  int rejected_count = 0;
  for (int iteration = 0; iteration < 2000; ++iteration) {
    std::string corrupt = original;
    corrupt[rng() % corrupt.size()] = static_cast<char>(rng());
    try {
      load_tensors(corrupt);
    } catch (const InputError&) {
      ++rejected_count;
    }
  }
  EXPECT_GT(rejected_count, 500);
}

INSTANTIATE_TEST_SUITE_P(Formats, TorchFileTest, testing::Bool(),
                         [](const auto& format_info) { return format_info.param ? "Zip" : "Legacy"; });

}  // namespace
}  // namespace espalier::test
