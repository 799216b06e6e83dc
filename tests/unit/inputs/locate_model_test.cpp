#include <gmock/gmock.h>

#include <QTimer>
#include <set>

#include "app/inputs/inputs.h"
#include "core/common/files.h"
#include "tests/unit/inputs/mock_hub.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;
using test::MockHub;
using test::throws_input_error;
using testing::Contains;
using testing::ElementsAre;
using testing::Field;
using testing::IsEmpty;
using testing::SizeIs;
using testing::UnorderedElementsAre;

constexpr const char* kModelId = "owner/model";
constexpr const char* kWeightsFile = "model.safetensors";

std::string read_file_text(const fs::path& file) {
  return std::string(MappedFile(file).get_text());
}

std::vector<std::string> list_file_names(const fs::path& directory) {
  std::vector<std::string> names;
  for (const fs::path& file : fs::directory_iterator(directory)) names.push_back(file.filename());
  return names;
}

auto has_range(const std::string& range) {
  return Field(&MockHub::Request::range, range);
}

class LocateModel : public testing::Test {
 protected:
  LocateModel() {
    for (int index = 0; weights.size() < 100'000; ++index) weights += std::to_string(index);
    hub.files = {{"config.json", "{}"}, {"tokenizer.json", "{ }"}, {kWeightsFile, weights}};
  }

  static ModelSource locate_test_model(const std::string& revision = "") {
    return locate_model(kModelId, revision, {});
  }
  static auto make_locate_call(const std::string& name = kModelId, const std::string& revision = "") {
    return [=] { locate_model(name, revision, {}); };
  }

  fs::path get_cache_directory() const { return hub.home / "hub/models--owner--model"; }
  fs::path get_weights_blob_path() const {
    return get_cache_directory() / "blobs" / MockHub::compute_etag(kWeightsFile, weights);
  }
  fs::path get_partial_weights_path() const { return get_weights_blob_path().string() + ".incomplete"; }

  MockHub hub{kModelId};
  std::string weights;
};

TEST_F(LocateModel, ResolvesLocalPathsWithoutRequests) {
  const fs::path file = hub.home.write("my model/model.safetensors", "");
  const fs::path directory = file.parent_path();
  EXPECT_EQ(locate_model(directory.string() + "/", "", {}).name, directory);
  EXPECT_EQ(locate_model(file, "", {}).path, file);
  EXPECT_EQ(locate_model(hub.home.write("my model/config.json", "{}"), "", {}).path, directory);
  for (const std::string& missing :
       {(directory / "gone").string(), std::string("./gone"), std::string("gone.safetensors")}) {
    EXPECT_THAT(make_locate_call(missing), throws_input_error(missing + " does not exist"));
  }
  EXPECT_THAT(hub.requests, IsEmpty());
}

TEST_F(LocateModel, CachesOnlyRequiredFiles) {
  hub.files.insert({{"pytorch_model.bin", "old"}, {"consolidated.safetensors", "copy"}, {"chat_template.jinja", "t"}});
  std::vector<std::string> activities;
  const ModelSource source = locate_model(
      kModelId, "", {.on_progress = [&](const Progress& progress) { activities.push_back(progress.message); }});

  EXPECT_EQ(source.name, kModelId);
  EXPECT_EQ(source.revision, hub.commit);
  EXPECT_EQ(source.path, get_cache_directory() / "snapshots" / hub.commit);
  EXPECT_THAT(list_file_names(source.path),
              UnorderedElementsAre("config.json", "tokenizer.json", "chat_template.jinja", kWeightsFile));
  EXPECT_EQ(fs::read_symlink(source.path / kWeightsFile), "../../blobs" / get_weights_blob_path().filename());
  EXPECT_EQ(read_file_text(source.path / kWeightsFile), weights);
  EXPECT_EQ(read_file_text(get_cache_directory() / "refs/main"), hub.commit);
  EXPECT_EQ(hub.requests.front().file, "config.json");
  EXPECT_THAT(activities, Contains("downloading model.safetensors (100 kB)"));

  hub.requests.clear();
  locate_test_model();
  EXPECT_THAT(hub.requests, SizeIs(1));
}

TEST_F(LocateModel, DownloadsShardsListedInPyTorchIndex) {
  hub.files.erase(kWeightsFile);
  hub.files.insert({{"pytorch_model.bin.index.json", R"({"weight_map": {"a": "1.bin", "b": "2.bin", "c": "1.bin"}})"},
                    {"1.bin", "one"}});
  EXPECT_THAT(make_locate_call(), throws_input_error("has no file 2.bin"));
  hub.files["2.bin"] = "two";
  EXPECT_EQ(read_file_text(locate_test_model().path / "2.bin"), "two");
}

TEST_F(LocateModel, ValidatesConfigBeforeDownloadingWeights) {
  const auto reject_model = [](const fs::path& directory) {
    throw InputError("saw {}", read_file_text(directory / "config.json"));
  };
  EXPECT_THAT([&] { locate_model(kModelId, "", {}, reject_model); }, throws_input_error("saw {}"));
  EXPECT_THAT(hub.get_downloads(kWeightsFile), IsEmpty());
}

TEST_F(LocateModel, UpdatesToNewCommitAndKeepsOldSnapshot) {
  const ModelSource old_source = locate_test_model();
  hub.commit = std::string(40, 'b');
  hub.files["config.json"] = "{\"new\": 1}";
  EXPECT_EQ(locate_test_model().revision, hub.commit);
  EXPECT_THAT(hub.get_downloads(kWeightsFile), SizeIs(1));

  hub.requests.clear();
  EXPECT_EQ(locate_test_model(old_source.revision).path, old_source.path);
  EXPECT_THAT(hub.requests, IsEmpty());
}

TEST_F(LocateModel, UsesCacheWhenOfflineOrUnreachable) {
  qputenv("HF_HUB_CACHE", (hub.home / "elsewhere").c_str());
  const fs::path location = locate_test_model().path;
  EXPECT_EQ(location, hub.home / "elsewhere/models--owner--model/snapshots" / hub.commit);

  hub.requests.clear();
  qputenv("HF_HUB_OFFLINE", "True");
  EXPECT_EQ(locate_test_model().path, location);
  EXPECT_THAT(make_locate_call("owner/other"), throws_input_error("HF_HUB_OFFLINE"));
  EXPECT_THAT(hub.requests, IsEmpty());

  qunsetenv("HF_HUB_OFFLINE");
  hub.shut_down();
  EXPECT_EQ(locate_test_model().path, location);
  fs::remove(fs::canonical(location / kWeightsFile));
  EXPECT_THAT(make_locate_call(), throws_input_error("connection to 127.0.0.1 failed"));
}

TEST_F(LocateModel, RetriesAfterHttp429) {
  locate_test_model();
  hub.commit = std::string(40, 'b');
  hub.failure_count = 2;
  EXPECT_EQ(locate_test_model().revision, hub.commit);
}

TEST_F(LocateModel, RespectsRetryAfterHeader) {
  hub.failure_count = 1;
  hub.retry_after = "1";
  std::vector<double> retry_delays;
  locate_model(kModelId, "", {.on_progress = [&](const Progress& progress) {
                 if (progress.message == "waiting for the hub") retry_delays.push_back(*progress.remaining_seconds);
               }});
  EXPECT_THAT(retry_delays, ElementsAre(1));
}

TEST_F(LocateModel, DoesNotFallBackToStaleCommit) {
  locate_test_model();
  hub.commit = std::string(40, 'b');
  hub.failing_file = kWeightsFile;
  hub.failure_count = 100;
  for (const char* retry_after : {"3600", "Fri, 01 Jan 2100 00:00:00 GMT"}) {
    hub.retry_after = retry_after;
    EXPECT_THAT(make_locate_call(), testing::ThrowsMessage<ServiceError>(testing::HasSubstr("HTTP 429. Try again in")));
  }
}

TEST_F(LocateModel, ResolvesPinnedRevision) {
  const std::string old_commit = locate_test_model().revision;
  hub.commit = std::string(40, 'b');
  EXPECT_EQ(locate_model(pin_revision(kModelId, old_commit), "", {}).revision, old_commit);
  EXPECT_EQ(locate_model_offline(pin_revision(kModelId, old_commit), "").name, kModelId);
  EXPECT_THAT([&] { pin_revision(hub.home.path(), old_commit); }, throws_input_error("needs a Hugging Face id"));
}

TEST_F(LocateModel, DropsExpiredTokenForPublicModel) {
  hub.expired_token = "expired";
  qputenv("HF_TOKEN", "expired");
  EXPECT_EQ(locate_test_model().revision, hub.commit);
  EXPECT_THAT(make_locate_call("owner/private"), throws_input_error("invalid or expired"));
}

TEST_F(LocateModel, SendsNoTokenIfImplicitTokensAreDisabled) {
  hub.home.write("token", "secret");
  qputenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  locate_test_model();
  EXPECT_THAT(hub.requests, testing::Each(Field(&MockHub::Request::authorization, "")));
}

TEST_F(LocateModel, ReadsLegacyEnvironmentVariables) {
  qputenv("HUGGINGFACE_HUB_CACHE", (hub.home / "legacy").c_str());
  EXPECT_EQ(locate_test_model().path, hub.home / "legacy/models--owner--model/snapshots" / hub.commit);
  hub.requests.clear();
  qputenv("TRANSFORMERS_OFFLINE", "1");
  locate_test_model();
  EXPECT_THAT(hub.requests, IsEmpty());
}

TEST_F(LocateModel, OfflineSendsNoRequests) {
  EXPECT_THAT([&] { locate_model_offline(kModelId, hub.commit); }, throws_input_error("is not on this machine"));
  EXPECT_THAT(hub.requests, IsEmpty());
  const fs::path location = locate_test_model().path;
  hub.requests.clear();
  EXPECT_EQ(locate_model_offline(kModelId, hub.commit).path, location);
  EXPECT_EQ(locate_model_offline(kModelId, {}).path, location);
  EXPECT_EQ(locate_model_offline(location, {}).path, location);
  EXPECT_THAT(hub.requests, IsEmpty());
}

TEST_F(LocateModel, ReportsHubErrors) {
  EXPECT_THAT(make_locate_call("owner/modle"), throws_input_error("Check the spelling"));
  EXPECT_THAT(make_locate_call(kModelId, std::string(40, 'c')), throws_input_error("has no revision"));
  hub.files.erase(kWeightsFile);
  EXPECT_THAT(make_locate_call(), throws_input_error("has no model.safetensors"));
  hub.files.erase("config.json");
  EXPECT_THAT(make_locate_call(), throws_input_error("has no config.json"));
  hub.required_token = "right";
  EXPECT_THAT(make_locate_call(), throws_input_error("is gated"));
  qputenv("HF_TOKEN", "wrong");
  EXPECT_THAT(make_locate_call(), throws_input_error("check that your token"));
}

TEST_F(LocateModel, SendsStoredTokenOnlyToHub) {
  hub.required_token = "secret";
  hub.home.write("token", "secret\n");
  locate_test_model();
  ASSERT_THAT(hub.get_downloads(kWeightsFile), SizeIs(1));
  for (const auto& request : hub.requests)
    EXPECT_EQ(request.authorization, request.is_storage_request ? "" : "Bearer secret");
}

TEST_F(LocateModel, ResumesAfterDisconnect) {
  hub.storage_response_limit = 40'000;
  EXPECT_EQ(read_file_text(locate_test_model().path / kWeightsFile), weights);
  // Qt may automatically repeat a request when the connection closes.
  std::set<std::string> ranges;
  for (const auto& request : hub.get_downloads(kWeightsFile)) ranges.insert(request.range);
  EXPECT_THAT(ranges, ElementsAre("", "40000-", "80000-"));
}

TEST_F(LocateModel, CancelsStalledDownloadAndResumes) {
  hub.storage_response_limit = 30'000;
  hub.storage_stalls = true;
  std::stop_source stop;
  QTimer poll_timer;
  poll_timer.callOnTimeout([&] {
    if (fs::exists(get_partial_weights_path()) && fs::file_size(get_partial_weights_path()) == 30'000)
      stop.request_stop();
  });
  poll_timer.start(10);
  EXPECT_THROW(locate_model(kModelId, "", {.stop_token = stop.get_token()}), Cancelled);

  hub.storage_response_limit = std::string::npos;
  EXPECT_EQ(read_file_text(locate_test_model().path / kWeightsFile), weights);
  EXPECT_THAT(hub.get_downloads(kWeightsFile), ElementsAre(has_range(""), has_range("30000-")));
}

TEST_F(LocateModel, TimesOutOnStalledServer) {
  hub.storage_response_limit = 0;
  hub.storage_stalls = true;
  qputenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.5");
  EXPECT_THAT(make_locate_call(), throws_input_error("timed out after 0.5 s"));
}

TEST_F(LocateModel, RestartsDownloadWithoutRangeSupport) {
  hub.supports_ranges = false;
  hub.home.write(get_partial_weights_path(), weights.substr(0, 500));
  EXPECT_EQ(read_file_text(locate_test_model().path / kWeightsFile), weights);
}

TEST_F(LocateModel, DiscardsDownloadWithChecksumMismatch) {
  hub.home.write(get_partial_weights_path(), "corrupt");
  EXPECT_THAT(make_locate_call(), throws_input_error("checksum"));
  EXPECT_FALSE(fs::exists(get_weights_blob_path()));
  EXPECT_EQ(read_file_text(locate_test_model().path / kWeightsFile), weights);
}

TEST_F(LocateModel, RejectsPathTraversal) {
  hub.forced_etag = "../../outside";
  EXPECT_THAT(make_locate_call(), throws_input_error("no checksum"));
  hub.forced_etag.reset();
  hub.commit = "../../outside";
  EXPECT_THAT(make_locate_call(), throws_input_error("no commit"));
  hub.commit = std::string(40, 'a');
  EXPECT_THAT(make_locate_call(kModelId, "../../outside"), throws_input_error("not a commit"));
  hub.files.erase(kWeightsFile);
  hub.files["model.safetensors.index.json"] = R"({"weight_map": {"a": "../../../outside"}})";
  EXPECT_THAT(make_locate_call(), throws_input_error("outside the model's directory"));
  EXPECT_THAT(list_file_names(hub.home / "hub"), UnorderedElementsAre(".locks", "models--owner--model"));
}

}  // namespace
}  // namespace espalier
