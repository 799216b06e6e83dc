#include <fmt/ranges.h>
#include <gmock/gmock.h>
#include <zip.h>

#include <algorithm>
#include <array>
#include <random>

#include "app/inputs/documents.h"
#include "app/inputs/inputs.h"
#include "core/common/files.h"
#include "tests/unit/inputs/gzip_compress.h"
#include "tests/unit/inputs/mock_hub.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using test::compress_gzip;
using test::MockHub;
using test::throws_input_error;
using testing::ElementsAre;

std::vector<std::string> load_documents(const std::string& source, CorpusPurpose use = CorpusPurpose::calibration) {
  return load_corpus(source, use, {}).documents;
}

struct TestFile {
  std::string name;
  std::string bytes;
};

TEST(Corpus, PlainTextIsOneDocumentInAnyEncoding) {
  const std::string clean = "\n a 한\n\nb \n";
  const std::vector<TestFile> files = {
      {"clean.txt", clean},
      {"bom.txt", "\xEF\xBB\xBF" + clean},
      {"crlf.txt", "\r\n a 한\r\n\r\nb \r\n"},
      {"cr", "\r a 한\r\rb \r"},
      {"utf16le.txt", "\xFF\xFE\n\0 \0a\0 \0\x5C\xD5\n\0\n\0b\0 \0\n\0"s},
      {"utf16be.txt", "\xFE\xFF\0\n\0 \0a\0 \xD5\x5C\0\n\0\n\0b\0 \0\n"s},
      {"joined.txt.gz", compress_gzip(clean.substr(0, 5)) + compress_gzip(clean.substr(5))}};
  const test::ScratchDirectory directory;
  for (const auto& [name, bytes] : files) {
    const Corpus corpus = load_corpus(directory.write(name, bytes), CorpusPurpose::evaluation, {});
    EXPECT_EQ(corpus.name, name);
    EXPECT_THAT(corpus.documents, ElementsAre(clean)) << name;
  }
  EXPECT_THAT(load_documents(directory.write("code.txt", "{ x }\n[1]")), ElementsAre("{ x }\n[1]"));
}

TEST(Corpus, JsonYieldsOneDocumentPerRecord) {
  const std::string lines = "{\"id\": [1, {}], \"text\": \"a\\nb\"}\n{\"text\": \"\\ud55c\"}\n";
  const std::vector<TestFile> files = {
      {"lines.jsonl", lines},
      {"lines.txt", lines},
      {"lines.JSON.gz", compress_gzip(lines)},
      {"untidy.jsonl", "\xEF\xBB\xBF\r\n{\"content\": \"a\\r\\nb\"}\r\n \r\n{\"content\": null}\r\n\"한\""},
      {"objects.json", "[\n  {\"text\": \"a\\nb\", \"meta\": {\"text\": \"no\"}},\n  {\"text\": \"한\"}\n]\n"},
      {"strings.json", R"(["a\nb", "한"])"}};
  const test::ScratchDirectory directory;
  for (const auto& [name, bytes] : files) {
    EXPECT_THAT(load_documents(directory.write(name, bytes)), ElementsAre("a\nb", "한")) << name;
  }
  EXPECT_THAT(load_documents(directory.write("one.json", "{\n  \"text\": \"a\"\n}")), ElementsAre("a"));
}

TEST(Corpus, NormalizesChatLayouts) {
  const std::string messages = R"([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])";
  const std::vector<std::pair<std::string, std::size_t>> cases = {
      {"{\"messages\": " + messages + "}\n{\"id\": 2, \"messages\": " + messages + "}", 2},
      {R"([{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}])", 1},
      {R"([{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"from": "gpt", "value": "b"}])", 1},
      {messages + "\n" + messages, 2},
      {"[" + messages + ",\n" + messages + "]", 2}};
  const test::ScratchDirectory directory;
  for (const auto& [bytes, count] : cases) {
    const Corpus corpus = load_corpus(directory.write("chat.jsonl", bytes), CorpusPurpose::calibration, {});
    const Conversation expected{R"({"messages":[{"role":"user","content":"a"},{"role":"assistant","content":"b"}]})"};
    EXPECT_TRUE(corpus.conversations == std::vector(count, expected)) << bytes;
    EXPECT_TRUE(corpus.documents.empty());
  }
}

TEST(Corpus, ReadsInputIdsUnchanged) {
  const test::ScratchDirectory directory;
  const fs::path file = directory.write("ids.jsonl", "{\"input_ids\": [5, 0], \"text\": \"a\"}\n{\"input_ids\": [7]}");
  EXPECT_THAT(load_corpus(file, CorpusPurpose::calibration, {}).token_sequences,
              ElementsAre(ElementsAre(5, 0), ElementsAre(7)));
}

TEST(Corpus, MaskedTokenIdsAreDropped) {
  const test::ScratchDirectory directory;
  const fs::path file = directory.write("ids.jsonl", R"({"input_ids": [9, 5, 6, 9], "attention_mask": [0, 1, 1, 0]})");
  EXPECT_THAT(load_corpus(file, CorpusPurpose::calibration, {}).token_sequences, ElementsAre(ElementsAre(5, 6)));
}

TEST(Corpus, InstructionRecordsAreChats) {
  const std::string user = R"({"role":"user","content":"a"})";
  const std::string assistant = R"({"role":"assistant","content":"b"})";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"instruction": "a", "input": "", "output": "b"})", user + "," + assistant},
      {R"({"prompt": "a", "completion": "b"})", user + "," + assistant},
      {R"({"Question": "a", "Answer": "b"})", user + "," + assistant},
      {R"({"prompt": [)" + user + R"(], "completion": [)" + assistant + "]}", user + "," + assistant},
      {R"({"prompt": "a", "chosen": [)" + user + "," + assistant + "]}", user + "," + assistant},
      {R"({"instruction": "a", "context": "c", "response": "b"})",
       R"({"role":"user","content":"a\n\nc"},)" + assistant},
      {R"({"system": "s", "history": [["a", "b"]], "instruction": "a", "output": "b"})",
       R"({"role":"system","content":"s"},)" + user + "," + assistant + "," + user + "," + assistant}};
  const test::ScratchDirectory directory;
  for (const auto& [record, messages] : cases) {
    const Corpus corpus = load_corpus(directory.write("records.jsonl", record), CorpusPurpose::calibration, {});
    EXPECT_THAT(corpus.conversations,
                ElementsAre(testing::Field(&Conversation::arguments, R"({"messages":[)" + messages + "]}")))
        << record;
  }
}

/// Generates a randomly nested JSON value from the keys and strings that the reader recognizes.
std::string generate_json(std::mt19937& rng, int depth) {
  static constexpr std::array kTokens{"messages",
                                      "role",
                                      "content",
                                      "from",
                                      "value",
                                      "function_call",
                                      "tool_calls",
                                      "tools",
                                      "functions",
                                      "system",
                                      "history",
                                      "prompt",
                                      "chosen",
                                      "input",
                                      "output",
                                      "reasoning",
                                      "text",
                                      "input_ids",
                                      "attention_mask",
                                      "chat_template_kwargs",
                                      "user",
                                      "tool",
                                      "",
                                      "[1]",
                                      "{}"};
  const auto generate_string = [&] { return fmt::format("\"{}\"", kTokens[rng() % kTokens.size()]); };
  const auto kind = depth == 0 ? 6 : rng() % (depth < 4 ? 8 : 4);
  if (kind < 4) return kind == 0 ? "null" : kind == 1 ? "1" : generate_string();
  const bool is_array = kind < 6;
  std::vector<std::string> items;
  if (kind == 7) items.push_back("\"role\": " + generate_string());
  for (auto count = rng() % 6; count > 0; --count) {
    items.push_back(is_array ? "" : generate_string() + ": ");
    items.back() += generate_json(rng, depth + 1);
  }
  return fmt::format("{}{}{}", is_array ? '[' : '{', fmt::join(items, ", "), is_array ? ']' : '}');
}

TEST(Corpus, RandomRecordsParseOrThrowInputError) {
  std::mt19937 rng(0);
  Corpus corpus;
  int rejected_count = 0;
  for (int index = 0; index < 20'000; ++index) {
    const std::string record = generate_json(rng, 0);
    try {
      inputs::append_json_records(corpus, record, {"records"}, {});
    } catch (const InputError& error) {
      ASSERT_THAT(error.what(), testing::Not(testing::StartsWith("line 1 of records is not valid JSON"))) << record;
      ++rejected_count;
    }
  }
  EXPECT_GT(rejected_count, 1000);
  EXPECT_GT(corpus.conversations.size(), 100);
}

TEST(Corpus, ReadsCsvDialects) {
  const test::ScratchDirectory directory;
  for (const char* table : {"text\n\"a, b\"\n\"c\nd\"\n", "\xEF\xBB\xBFid;Text\r\n1;a, b\r\n;\r\n2;\"c\r\nd\"\r\n",
                            "sentence\n\"a, b\"\n\n\"c\nd\"", "id\ttext\n1\ta, b\n2\t\"c\nd\"\n"}) {
    EXPECT_THAT(load_documents(directory.write("table.csv", table)), ElementsAre("a, b", "c\nd")) << table;
  }
}

TEST(Corpus, AmbiguousColumnRequiresSelection) {
  const test::ScratchDirectory directory;
  for (const fs::path& file :
       {directory.write("a.csv", "title,body\nt,b\n"), directory.write("a.jsonl", R"({"title": "t", "body": "b"})")}) {
    EXPECT_THAT([&] { load_documents(file); }, throws_input_error("title, body"));
    EXPECT_THAT(load_corpus(file, CorpusPurpose::calibration, {}, "body").documents, ElementsAre("b"));
    EXPECT_THAT([&] { load_corpus(file, CorpusPurpose::calibration, {}, "other"); },
                throws_input_error("has no \"other\""));
  }
  EXPECT_THAT([&] { load_corpus(directory.write("a.txt", "b"), CorpusPurpose::calibration, {}, "body"); },
              throws_input_error("plain text"));
}

TEST(Corpus, JsonAmongSourceFilesIsPlainText) {
  const test::ScratchDirectory directory;
  const std::string package = R"({"name": "app"})";
  directory.write("source/index.js", "run();");
  directory.write("source/package.json", package);
  directory.write("source/tsconfig.json", "{ // comment\n}");
  EXPECT_THAT(load_documents(directory / "source"), ElementsAre("run();", package, "{ // comment\n}"));
  EXPECT_THAT(load_documents(directory.write("mixed.txt", package + "\nrun();")), ElementsAre(package + "\nrun();"));
}

TEST(Corpus, DatasetDirectorySkipsMetadataFiles) {
  const test::ScratchDirectory directory;
  directory.write("README.md", "A card.");
  directory.write("dataset_info.json", R"({"citation": ""})");
  directory.write("data/0.jsonl", R"({"text": "a"})");
  EXPECT_THAT(load_documents(directory.path()), ElementsAre("a"));
  directory.write("data/1.json", R"([{"body": "b"}])");
  EXPECT_THAT([&] { load_documents(directory.path()); }, throws_input_error("body"));
}

TEST(Corpus, ReadsDirectoryInOrderWithoutHiddenFiles) {
  const test::ScratchDirectory directory;
  directory.write("texts/c.txt", "third");
  directory.write("texts/b/deep.jsonl", R"({"text": "second"})");
  directory.write("texts/a.txt", "first");
  directory.write("texts/empty.txt", "");
  directory.write("texts/.git/index", "\0"s);
  const Corpus corpus = load_corpus((directory / "texts").string() + "/", CorpusPurpose::calibration, {});
  EXPECT_EQ(corpus.name, "texts");
  EXPECT_THAT(corpus.documents, ElementsAre("first", "second", "third"));
}

TEST(Corpus, RejectsInvalidFiles) {
  const std::vector<std::pair<TestFile, std::string>> cases = {
      {{"a.parquet", "PAR1\x15\x04"}, "cannot read the parquet table"},
      {{"a.csv", "id,text\n1,a,b\n"}, "line 2 has 3 fields"},
      {{"a.csv", "id\n1\n2\n"}, "has no \"text\""},
      {{"a.png", "\x89PNG\0\0"s}, "binary"},
      {{"latin1.txt", "one\ncaf\xE9 noir"}, "not valid UTF-8 at line 2"},
      {{"cut.txt", "caf\xC3"}, "not valid UTF-8"},
      {{"pointer.txt", "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS"},
      {{"empty.txt", ""}, "is empty"},
      {{"blank.txt", "\xEF\xBB\xBF \r\n"}, "is empty"},
      {{"empty.json", "[]"}, "is empty"},
      {{"cut.gz", compress_gzip("some words").substr(0, 15)}, "is truncated"},
      {{"bad.gz", "\x1F\x8B not gzip at all"}, "corrupt gzip"},
      {{"both.jsonl", R"({"text": "a", "content": "b"})"}, "ambiguous"},
      {{"other.jsonl", R"({"question": "a", "choices": ["b"], "answer": 0})"}, "question, choices, answer"},
      {{"number.json", R"([{"text": "a"}, {"text": 3}])"}, "record 2 of"},
      {{"broken.jsonl", "{\"text\": \"a\"}\n\n{\"text\": \"b"}, "line 3 of"},
      {{"deep.json", std::string(1000, '[')}, "nested"},
      {{"role.jsonl", R"({"messages": [{"content": "a"}]})"}, "a message without"},
      {{"image.jsonl", R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})"}, "not text"},
      {{"ids.jsonl", R"({"input_ids": [1, -100]})"}, "flat list"}};
  const test::ScratchDirectory directory;
  for (const auto& [file, expected_error] : cases) {
    const fs::path path = directory.write(file.name, file.bytes);
    EXPECT_THAT([&] { load_documents(path); }, throws_input_error(expected_error)) << file.name;
  }
  EXPECT_THAT([&] { load_documents(directory / "gone.txt"); }, throws_input_error("does not exist"));
}

TEST(Corpus, RejectsTextAboveSizeLimit) {
  const test::ScratchDirectory directory;
  fs::resize_file(directory.write("huge.txt", ""), 256'000'001);
  EXPECT_THAT([&] { load_documents(directory / "huge.txt"); }, throws_input_error("limit of 256 MB"));

  const std::string compressed_megabyte = compress_gzip(std::string(1'000'000, 'a'));
  std::string compressed;
  for (int count = 0; count < 300; ++count) compressed += compressed_megabyte;
  EXPECT_THAT([&] { load_documents(directory.write("huge.gz", compressed)); }, throws_input_error("limit of 256 MB"));
}

TEST(Corpus, SampleTextIsEmbedded) {
  const Corpus sample = load_sample_corpus();
  EXPECT_TRUE(sample.is_sample_text);
  EXPECT_GT(std::ranges::count(sample.documents.at(0), ' '), 3000);
}

class Wikitext2 : public testing::Test {
 protected:
  void serve_dataset(std::string_view train, std::string_view test) {
    const fs::path path = hub.home / "served.zip";
    zip_t* archive = zip_open(path.c_str(), ZIP_CREATE, nullptr);
    zip_file_add(archive, "wikitext-2-raw/wiki.train.raw", zip_source_buffer(archive, train.data(), train.size(), 0),
                 0);
    zip_file_add(archive, "wikitext-2-raw/wiki.test.raw", zip_source_buffer(archive, test.data(), test.size(), 0), 0);
    ASSERT_EQ(zip_close(archive), 0);
    hub.files["wikitext-2-raw-v1.zip"] = MappedFile(path).get_text();
  }

  MockHub hub{"datasets/ggml-org/ci"};
};

TEST_F(Wikitext2, JoinsRowsPerSplitAndCachesThem) {
  serve_dataset(" \n = Train = \n \n one \n", " test \n \n");
  EXPECT_THAT(load_documents("wikitext2", CorpusPurpose::calibration), ElementsAre("\n\n = Train = \n\n\n\n\n one \n"));
  hub.shut_down();
  EXPECT_THAT(load_documents("wikitext2", CorpusPurpose::evaluation), ElementsAre(" test \n\n\n"));
}

TEST_F(Wikitext2, MatchesReferenceJoinedText) {
  const char* data = std::getenv("ESPALIER_TEST_DATA");
  if (data == nullptr) GTEST_SKIP() << "ESPALIER_TEST_DATA is not set";
  const MappedFile joined(fs::path(data) / "text/wiki.test.joined.txt");
  serve_dataset("train", MappedFile(fs::path(data) / "text/wiki.test.raw").get_text());
  EXPECT_TRUE(load_documents("wikitext2", CorpusPurpose::evaluation).at(0) == joined.get_text());
  EXPECT_TRUE(load_documents(joined.get_path()).at(0) == joined.get_text());
}

class C4 : public testing::TestWithParam<bool> {};

TEST_P(C4, SplitsShardPrefixDisjointlyAndCachesIt) {
  const auto make_document = [](std::size_t index) { return fmt::format("{:한>300}", index); };
  std::string lines;
  for (std::size_t index = 0; index < 6000; ++index)
    lines += fmt::format("{{\"text\": \"{}\"}}\n", make_document(index));
  MockHub hub("datasets/allenai/c4");
  hub.supports_ranges = GetParam();
  hub.files["en/c4-train.00000-of-01024.json.gz"] = compress_gzip(lines, Z_NO_COMPRESSION);

  const std::vector<std::string> calibration = load_documents("c4", CorpusPurpose::calibration);
  EXPECT_EQ(hub.requests.back().range, "0-4194303");
  hub.shut_down();
  const std::vector<std::string> evaluation = load_documents("c4", CorpusPurpose::evaluation);

  const std::size_t document_count = calibration.size() + evaluation.size();
  EXPECT_THAT(document_count, testing::AllOf(testing::Gt(4500), testing::Lt(4700)));
  EXPECT_EQ(calibration.front(), make_document(0));
  EXPECT_EQ(evaluation.front(), make_document(calibration.size()));
  EXPECT_EQ(evaluation.back(), make_document(document_count - 1));
}

INSTANTIATE_TEST_SUITE_P(RangeSupport, C4, testing::Bool());

}  // namespace
}  // namespace espalier
