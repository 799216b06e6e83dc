#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

#include "core/tokenizer/tokenizer.h"
#include "tests/support/fixtures.h"

namespace espalier {
namespace {

using nlohmann::json;
using test::throws_input_error;
using testing::ElementsAre;
using testing::IsEmpty;

enum : TokenId { unknown, bos, a, b, metaspace, ab, aa, metaspace_ab, first_byte, second_byte };

constexpr std::string_view kTokenizerJson = R"({"model": {
  "type": "BPE", "unk_token": "<unk>", "merges": ["a b", "a a", "▁ ab"],
  "vocab": {"<unk>": 0, "<s>": 1, "a": 2, "b": 3, "▁": 4, "ab": 5, "aa": 6, "▁ab": 7, "<0xC3>": 8, "<0xA9>": 9}}})";

class TokenizerTest : public testing::Test {
 protected:
  /// Encodes `text` with `kTokenizerJson` after applying the JSON merge patch `patch`.
  std::vector<TokenId> encode(std::string_view text, std::string_view patch = "{}", const Job& job = {}) const {
    json tokenizer_json = json::parse(kTokenizerJson);
    tokenizer_json.merge_patch(json::parse(patch));
    directory.write("tokenizer.json", tokenizer_json.dump());
    return Tokenizer(directory.path()).encode(text, job);
  }

  auto make_load_call() const {
    return [this] { const Tokenizer tokenizer(directory.path()); };
  }

  test::ScratchDirectory directory;
};

TEST_F(TokenizerTest, MergesByRankThenLeftmost) {
  EXPECT_THAT(encode("aab"), ElementsAre(a, ab));
  EXPECT_THAT(encode("aaa"), ElementsAre(aa, a));
  EXPECT_THAT(encode("aab", R"({"model": {"merges": [["a", "a"], ["a", "b"]]}})"), ElementsAre(aa, b));
  EXPECT_THAT(encode(""), IsEmpty());
}

TEST_F(TokenizerTest, IgnoreMergesMatchesWholeWords) {
  EXPECT_THAT(encode("ab", R"({"model": {"merges": []}})"), ElementsAre(a, b));
  EXPECT_THAT(encode("ab", R"({"model": {"merges": [], "ignore_merges": true}})"), ElementsAre(ab));
}

TEST_F(TokenizerTest, DecodesEachTokenToWholeCharacters) {
  directory.write("tokenizer.json", kTokenizerJson);
  const Tokenizer tokenizer(directory.path());
  const auto decode = [&](const std::vector<TokenId>& ids) { return tokenizer.decode(ids); };
  EXPECT_THAT(decode({bos, metaspace_ab, first_byte, second_byte, 99}), ElementsAre("<s>", " ab", "", "é", ""));
  EXPECT_THAT(decode({second_byte, first_byte, a, first_byte}), ElementsAre("\uFFFD", "", "\uFFFDa", ""));
}

TEST_F(TokenizerTest, FallsBackToBytesOrUnknownToken) {
  EXPECT_THAT(encode("éüa"), ElementsAre(unknown, unknown, a));
  EXPECT_THAT(encode("éüa", R"({"model": {"fuse_unk": true}})"), ElementsAre(unknown, a));
  EXPECT_THAT(encode("éü", R"({"model": {"byte_fallback": true}})"), ElementsAre(first_byte, second_byte, unknown));
}

TEST_F(TokenizerTest, AppliesMetaspacePrependScheme) {
  const auto encode_with_scheme = [&](std::string_view scheme) {
    return encode("ab<s>ab", fmt::format(R"({{
      "added_tokens": [{{"id": 1, "content": "<s>", "special": true}}],
      "pre_tokenizer": {{"type": "Metaspace", "replacement": "▁", "prepend_scheme": "{}"}}}})",
                                         scheme));
  };
  EXPECT_THAT(encode_with_scheme("always"), ElementsAre(metaspace_ab, bos, metaspace_ab));
  EXPECT_THAT(encode_with_scheme("first"), ElementsAre(metaspace_ab, bos, ab));
  EXPECT_THAT(encode_with_scheme("never"), ElementsAre(ab, bos, ab));
}

TEST_F(TokenizerTest, AppliesAddedTokenFlags) {
  constexpr std::string_view kAddedTokensPatch = R"({"added_tokens": [
    {"id": 20, "content": "<L>", "lstrip": true}, {"id": 21, "content": "<R>", "rstrip": true},
    {"id": 22, "content": "ba", "single_word": true}, {"id": 23, "content": "<L>b"}]})";
  EXPECT_THAT(encode("a \t<L> <R>\n a", kAddedTokensPatch), ElementsAre(a, 20, unknown, 21, a));
  EXPECT_THAT(encode("ba bab", kAddedTokensPatch), ElementsAre(22, unknown, b, ab));
  EXPECT_THAT(encode("<L>b", kAddedTokensPatch), ElementsAre(23));
}

TEST_F(TokenizerTest, ReadsOptVocabAndMergesFiles) {
  directory.write("vocab.json", R"({"</s>": 0, "a": 1, "Ġ": 2, "Ġa": 3})");
  directory.write("merges.txt", "#version: 0.2\r\nĠ a\r\n");
  directory.write("tokenizer_config.json", R"({"add_bos_token": true, "bos_token": {"content": "</s>"}})");
  directory.write("added_tokens.json", R"({"<new>": 4})");
  EXPECT_THAT(Tokenizer(directory.path()).encode("a a</s><new>"), ElementsAre(0, 1, 3, 0, 4));
}

/// Naive O(n^2) reference implementation of BPE.
std::vector<std::string> apply_reference_bpe(std::vector<std::string> tokens, const std::vector<std::string>& merges) {
  while (true) {
    auto best_merge = merges.end();
    auto best_left = tokens.end();
    for (auto left = tokens.begin(); left + 1 < tokens.end(); ++left) {
      const auto merge = std::find(merges.begin(), best_merge, *left + " " + *(left + 1));
      if (merge != best_merge) std::tie(best_merge, best_left) = std::pair(merge, left);
    }
    if (best_left == tokens.end()) return tokens;
    *best_left += *(best_left + 1);
    tokens.erase(best_left + 1);
  }
}

TEST_F(TokenizerTest, MatchesReferenceBpeOnRandomMerges) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 rng(seed);
    std::vector<std::string> vocabulary = {"a", "b", "▁"};
    std::vector<std::string> characters(60);
    std::ranges::generate(characters, [&] { return vocabulary[rng() % vocabulary.size()]; });
    std::vector<std::string> merges;
    for (unsigned attempt = 0; attempt < 2 + seed % 12; ++attempt) {
      const std::string left = vocabulary[rng() % vocabulary.size()];
      const std::string right = vocabulary[rng() % vocabulary.size()];
      if (std::ranges::contains(vocabulary, left + right)) continue;
      vocabulary.push_back(left + right);
      merges.push_back(fmt::format("{} {}", left, right));
    }
    json model = {{"merges", merges}};
    for (std::size_t id = 0; id < vocabulary.size(); ++id) model["vocab"][vocabulary[id]] = id;
    directory.write("tokenizer.json", json{{"model", model}}.dump());

    std::vector<std::string> tokens;
    for (const TokenId id : Tokenizer(directory.path()).encode(fmt::format("{}", fmt::join(characters, "")))) {
      tokens.push_back(vocabulary[id]);
    }
    ASSERT_EQ(tokens, apply_reference_bpe(characters, merges)) << "seed " << seed;
  }
}

TEST_F(TokenizerTest, EncodesMegabyteLongWord) {
  EXPECT_EQ(encode(std::string(1'000'000, 'a')), std::vector<TokenId>(500'000, aa));
}

TEST_F(TokenizerTest, SupportsCancellation) {
  std::stop_source stop;
  stop.request_stop();
  EXPECT_THROW(encode("ab", "{}", {.stop_token = stop.get_token()}), Cancelled);
}

TEST_F(TokenizerTest, RejectsUnsupportedComponents) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"model": {"type": "Unigram"}})", "Unigram"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}})", "Lowercase"},
      {R"({"pre_tokenizer": {"type": "Whitespace"}})", "Whitespace"},
      {R"({"pre_tokenizer": {"type": "Split", "pattern": {"String": " "}, "behavior": "Contiguous"}})", "Contiguous"},
      {R"({"post_processor": {"type": "BertProcessing"}})", "BertProcessing"}};
  for (const auto& test_case : cases)
    EXPECT_THAT([&] { encode("a", test_case.first); }, throws_input_error(test_case.second));
}

TEST_F(TokenizerTest, RejectsMalformedInput) {
  EXPECT_THAT([&] { encode("a\xFF"); }, throws_input_error("UTF-8 at byte 1"));
  EXPECT_THAT([&] { encode("a", R"({"model": {"merges": ["b b"]}})"); }, throws_input_error("\"bb\""));
  EXPECT_THAT([&] { encode("a", R"({"model": {"vocab": {"a": -1}}})"); }, throws_input_error("out of range"));
  EXPECT_THAT([&] { encode("a", R"({"model": {"vocab": 3}})"); }, throws_input_error("malformed"));
  directory.write("tokenizer.json", kTokenizerJson.substr(0, 40));
  EXPECT_THAT(make_load_call(), throws_input_error("tokenizer.json is not valid JSON"));
}

TEST_F(TokenizerTest, ReportsMissingFiles) {
  EXPECT_THAT(make_load_call(), throws_input_error("has no tokenizer"));
  directory.write("tokenizer.model", "protobuf");
  EXPECT_THAT(make_load_call(), throws_input_error("save_pretrained"));
  directory.write("vocab.json", "{}");
  directory.write("merges.txt", "");
  directory.write("tokenizer_config.json", R"({"tokenizer_class": "RobertaTokenizer"})");
  EXPECT_THAT(make_load_call(), throws_input_error("RobertaTokenizer"));
}

}  // namespace
}  // namespace espalier
