#include "app/inputs/hub_datasets.h"

#include <zip.h>

#include <algorithm>
#include <memory>

#include "app/hub/hub_repository.h"
#include "app/inputs/decoding.h"
#include "core/common/atomic_files.h"
#include "core/common/files.h"

namespace espalier::inputs {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWikitextArchive = "wikitext-2-raw-v1.zip";
constexpr const char* kC4Shard = "en/c4-train.00000-of-01024.json.gz";
/// Decompresses to about 10 MB of the shard's 800 MB. Calibration with 128 x 2048 tokens needs about 1.2 MB.
constexpr std::int64_t kC4CompressedBytes = 4 << 20;

void connect_or_throw(HubRepository& repository, const char* file) {
  if (!repository.resolve_revision(file))
    throw HubError("the hub no longer has {}. Use a local text file instead", file);
}

std::string read_zip_entry(const fs::path& file, const char* entry_name) {
  const std::unique_ptr<zip_t, decltype(&zip_discard)> archive(zip_open(file.c_str(), ZIP_RDONLY, nullptr),
                                                               zip_discard);
  const zip_int64_t index = archive ? zip_name_locate(archive.get(), entry_name, ZIP_FL_NODIR) : -1;
  zip_stat_t entry_status;
  if (index >= 0 && zip_stat_index(archive.get(), index, 0, &entry_status) == 0 && entry_status.size <= kMaxTextBytes) {
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> entry(zip_fopen_index(archive.get(), index, 0),
                                                                   zip_fclose);
    std::string bytes(entry_status.size, '\0');
    if (entry && zip_fread(entry.get(), bytes.data(), bytes.size()) == std::ssize(bytes)) return bytes;
  }
  throw InputError("cannot read {} in {}. Delete that file to download it again", entry_name, file.string());
}

/// Joins rows with "\n\n", in the dataset loader's format: a row keeps its newline, and a blank row is empty.
std::string join_rows(std::string_view lines) {
  std::string joined;
  while (!lines.empty()) {
    const std::string_view row = lines.substr(0, std::min(lines.find('\n'), lines.size()) + 1);
    lines.remove_prefix(row.size());
    if (row.find_first_not_of(" \n") != std::string_view::npos) joined += row;
    if (!lines.empty()) joined += "\n\n";
  }
  return joined;
}

Documents parse_c4_prefix(std::string_view compressed, const Job& job) {
  GzipOutput lines = decompress_gzip(compressed, kMaxTextBytes, kC4Shard, job);
  if (!lines.is_complete) lines.bytes.resize(lines.bytes.rfind('\n') + 1);
  return read_documents(lines.bytes, kC4Shard, job);
}

/// The hub's blob cache holds only complete files, so the prefix is stored in the assets cache.
Documents fetch_c4_prefix(const Job& job) {
  HubRepository repository(HubRepository::Kind::dataset, "allenai/c4", "main", job);
  const fs::path cache_path =
      repository.get_settings().assets_directory / "espalier/allenai--c4/default/train-start.json.gz";
  if (fs::exists(cache_path)) return parse_c4_prefix(MappedFile(cache_path).get_text(), job);

  require_writable(cache_path.parent_path());
  connect_or_throw(repository, kC4Shard);
  const std::string compressed = repository.download_prefix(kC4Shard, kC4CompressedBytes);
  Documents documents = parse_c4_prefix(compressed, job);
  replace_file(cache_path, compressed);
  return documents;
}

}  // namespace

Documents load_wikitext2(CorpusPurpose purpose, const Job& job) {
  HubRepository repository(HubRepository::Kind::dataset, "ggml-org/ci", "main", job);
  if (!repository.is_cached(kWikitextArchive)) {
    connect_or_throw(repository, kWikitextArchive);
    repository.fetch_files({kWikitextArchive});
    repository.save_commit_ref();
  }
  const char* split = purpose == CorpusPurpose::calibration ? "wiki.train.raw" : "wiki.test.raw";
  Documents documents =
      read_documents(read_zip_entry(repository.get_snapshot_directory() / kWikitextArchive, split), split, job);
  for (std::string& document : documents) document = join_rows(document);
  return documents;
}

Documents load_c4(CorpusPurpose purpose, const Job& job) {
  const Documents documents = fetch_c4_prefix(job);
  const auto last_quarter = documents.end() - std::ssize(documents) / 4;
  return purpose == CorpusPurpose::calibration ? Documents(documents.begin(), last_quarter)
                                               : Documents(last_quarter, documents.end());
}

}  // namespace espalier::inputs
