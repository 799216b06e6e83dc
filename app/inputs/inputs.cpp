#include "app/inputs/inputs.h"

#include <QResource>
#include <QStringList>
#include <algorithm>
#include <optional>

#include "app/hub/hub_client.h"
#include "app/hub/hub_repository.h"
#include "app/inputs/decoding.h"
#include "app/inputs/hub_datasets.h"
#include "core/common/files.h"
#include "core/config/recipe.h"
#include "core/io/model_directory.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;
using inputs::HubError;
using inputs::HubRepository;
using FileNames = std::vector<std::string>;

/// Returns an empty list if the repository has no weights.
FileNames list_weight_files(HubRepository& repository) {
  for (const std::string name : kWeightFileCandidates) {
    if (!repository.has_file(name)) continue;
    if (!name.ends_with(kIndexSuffix)) return {name};
    repository.fetch_files({name});
    return read_shard_names(repository.get_snapshot_directory() / name);
  }
  return {};
}

bool are_cached(const HubRepository& repository, const FileNames& names) {
  return !names.empty() && std::ranges::all_of(names, [&](const auto& name) { return repository.is_cached(name); });
}

bool is_fully_cached(HubRepository& cached) {
  const bool has_preprocessor =
      cached.is_cached("tokenizer.json") || are_cached(cached, {"vocab.json", "merges.txt"}) ||
      cached.is_cached("preprocessor_config.json") || cached.is_cached("processor_config.json");
  return cached.is_cached(kConfigFile) && has_preprocessor && are_cached(cached, list_weight_files(cached));
}

ModelSource make_model_source(const std::string& id, const HubRepository& repository) {
  return {.name = id, .revision = repository.get_commit(), .path = repository.get_snapshot_directory()};
}

/// Downloads the weights last, so that cached weights imply a complete snapshot.
void download_model(HubRepository& repository, const std::string& id, const ModelValidator& validate_model) {
  for (const char* name : kCompanionFiles) {
    if (repository.has_file(name)) repository.fetch_files({name});
  }
  // README.md states the license. The adapter config is needed to detect an adapter, which must not be ignored.
  for (const char* name : {"README.md", kAdapterConfigFile}) {
    if (repository.has_file(name)) repository.fetch_files({name});
  }
  const FileNames weights = list_weight_files(repository);
  if (weights.empty()) throw HubError("{} has no model.safetensors or pytorch_model.bin, whole or in shards", id);
  if (validate_model && !are_cached(repository, weights)) validate_model(repository.get_snapshot_directory());
  repository.fetch_files(weights);
  repository.save_commit_ref();
}

ModelSource locate_on_hub(const std::string& id, const std::string& revision, const Job& job,
                          const ModelValidator& validate_model) {
  HubRepository cached(HubRepository::Kind::model, id, revision, job);
  if (inputs::is_commit_hash(revision) && is_fully_cached(cached)) return make_model_source(id, cached);
  HubRepository remote(HubRepository::Kind::model, id, revision, job);
  bool is_connected = false;
  try {
    is_connected = remote.resolve_revision(kConfigFile);
    if (!is_connected) {
      throw HubError("{} has no config.json, so it may be only an adapter or GGUF files. Open the original model", id);
    }
    download_model(remote, id, validate_model);
    return make_model_source(id, remote);
  } catch (const std::runtime_error&) {
    job.throw_if_stopped();
    // Fall back to the cache only if it is complete and the hub has not resolved a different commit.
    if ((is_connected && remote.get_commit() != cached.get_commit()) || !is_fully_cached(cached)) throw;
    return make_model_source(id, cached);
  }
}

/// Splits "ID@REVISION", unless `name` is an existing path.
std::optional<std::pair<std::string, std::string>> split_revision(const std::string& name) {
  const std::size_t separator = name.find('@');
  std::error_code ignored_error;
  if (separator == std::string::npos || !inputs::is_repository_id(name.substr(0, separator)) ||
      fs::exists(name, ignored_error)) {
    return std::nullopt;
  }
  return std::pair(name.substr(0, separator), name.substr(separator + 1));
}

bool is_weights_path(const fs::path& path) {
  return has_weights_extension(path) || path.extension() == ".gguf";
}

}  // namespace

ModelSource locate_model(const std::string& name, const std::string& revision, const Job& job,
                         const ModelValidator& validate_model) {
  if (name.empty()) throw InputError("empty model name. Expected a directory, a checkpoint file or a Hugging Face id");
  if (const auto pinned = split_revision(name))
    return locate_on_hub(pinned->first, pinned->second, job, validate_model);
  const fs::path path = inputs::expand_path(name);
  std::error_code error;
  // A non-empty `revision` means that `name` is a hub id, even if a local directory has the same name.
  const bool is_id = inputs::is_repository_id(name) && !is_weights_path(path);
  if (fs::exists(path, error) && (!is_id || revision.empty())) {
    const fs::path location = path.filename() == kConfigFile ? path.parent_path() : path;
    return {.name = location, .path = location};
  }
  if (is_id) return locate_on_hub(name, revision.empty() ? "main" : revision, job, validate_model);
  if (error) throw InputError("cannot read {}: {}", path.string(), error.message());
  throw InputError(
      "{} does not exist. Expected a model directory, a checkpoint file, or an id such as "
      "HuggingFaceTB/SmolLM2-135M",
      name);
}

std::string pin_revision(const std::string& model, const std::string& revision) {
  if (revision.empty()) return model;
  if (!inputs::is_repository_id(model) || is_weights_path(model)) {
    throw InputError("the revision {} needs a Hugging Face id, and {} is not one", revision, model);
  }
  return model + '@' + revision;
}

ModelSource locate_model_offline(const std::string& name, const std::string& revision) {
  if (const auto pinned = split_revision(name)) return locate_model_offline(pinned->first, pinned->second);
  if (std::error_code ignored_error; revision.empty() && fs::exists(inputs::expand_path(name), ignored_error)) {
    return locate_model(name, {}, {});
  }
  if (inputs::is_repository_id(name)) {
    const Job job;
    HubRepository cached(HubRepository::Kind::model, name, revision.empty() ? "main" : revision, job);
    if (is_fully_cached(cached)) return make_model_source(name, cached);
  }
  throw InputError("the model {} is not on this machine", name);
}

}  // namespace espalier

/// The linker drops a static library's unreferenced resources. Q_INIT_RESOURCE must be used outside namespaces.
static void init_sample_text_resource() {
  Q_INIT_RESOURCE(sample_text);
}

namespace espalier {
namespace {

using inputs::kMaxTextBytes;

constexpr std::size_t kMaxFiles = 1'000'000;

std::vector<fs::path> list_visible_files(const fs::path& directory, const Job& job) try {
  std::vector<fs::path> files;
  for (auto entry = fs::recursive_directory_iterator(directory); entry != fs::end(entry); ++entry) {
    job.throw_if_stopped();
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      files.push_back(entry->path());
    }
    if (files.size() > kMaxFiles) throw InputError("{} contains more than {} files", directory.string(), kMaxFiles);
  }
  std::ranges::sort(files, {}, &fs::path::native);
  return files;
} catch (const fs::filesystem_error& error) {
  throw InputError("cannot read all of {}: {}", directory.string(), error.code().message());
}

bool is_readme_or_license(const fs::path& file) {
  static const QStringList stems{"readme", "license", "licence", "notice"};
  return stems.contains(QString::fromStdString(file.stem()), Qt::CaseInsensitive);
}

bool is_plain_text_file(const fs::path& file) {
  return !inputs::has_record_extension(file) && !is_readme_or_license(file);
}

/// Lists the files of `directory`. For a dataset of records, excludes the README, license and metadata files.
std::vector<fs::path> list_content_files(const fs::path& directory, const Job& job) {
  static const QStringList metadata_names{"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"};
  std::vector<fs::path> files = list_visible_files(directory, job);
  if (std::ranges::any_of(files, is_plain_text_file) || std::ranges::all_of(files, is_readme_or_license)) return files;
  std::erase_if(files, [](const fs::path& file) {
    return is_readme_or_license(file) || metadata_names.contains(QString::fromStdString(file.filename()));
  });
  return files;
}

Corpus read_local_corpus(const fs::path& path, const std::string& column, const Job& job) {
  std::error_code ignored_error;  // Opening the file reports the error.
  Corpus corpus{.name = path.filename()};
  std::size_t available_bytes = kMaxTextBytes;
  const bool is_directory = fs::is_directory(path, ignored_error);
  const std::vector<fs::path> files = is_directory ? list_content_files(path, job) : std::vector{path};
  const inputs::FileOptions options{column, is_directory && std::ranges::any_of(files, is_plain_text_file)};
  bool has_records = false;
  for (const fs::path& file : files) {
    const MappedFile mapped(file);
    const bool is_compressed = inputs::is_gzip(mapped.get_text());
    const inputs::GzipOutput decompressed =
        is_compressed ? inputs::decompress_gzip(mapped.get_text(), available_bytes, file, job) : inputs::GzipOutput();
    const std::string_view bytes = is_compressed ? decompressed.bytes : mapped.get_text();
    if (bytes.size() > available_bytes) {
      throw InputError("{} exceeds the limit of {} of text. Use a subset; a few megabytes are enough", path.string(),
                       format_byte_size(kMaxTextBytes));
    }
    if (is_compressed && !decompressed.is_complete) throw InputError("{} is truncated. Copy it again", file.string());
    available_bytes -= bytes.size();
    has_records |= inputs::append_file_contents(corpus, bytes, file, options, job);
  }
  if (!column.empty() && !has_records)
    throw InputError("{} has no column \"{}\": it is plain text", path.string(), column);
  return corpus;
}

Corpus read_corpus(const std::string& source, CorpusPurpose purpose, const Job& job, const std::string& column) {
  if (is_public_dataset(source) && !column.empty() && column != "text")
    throw InputError("{} has no column \"{}\"", source, column);
  if (source == "wikitext2") return {.name = source, .documents = inputs::load_wikitext2(purpose, job)};
  if (source == "c4") return {.name = source, .documents = inputs::load_c4(purpose, job)};
  std::error_code error;
  if (source.empty() || (!fs::exists(inputs::expand_path(source), error) && !error)) {
    throw InputError("the text \"{}\" does not exist. Expected a file, a directory, wikitext2 or c4", source);
  }
  return read_local_corpus(inputs::expand_path(source), column, job);
}

bool is_blank(const std::string& document) {
  return document.find_first_not_of(" \t\n") == std::string::npos;
}

}  // namespace

Corpus load_corpus(const std::string& source, CorpusPurpose purpose, const Job& job, const std::string& column) {
  Corpus corpus = read_corpus(source, purpose, job, column);
  if (std::ranges::all_of(corpus.documents, is_blank) && corpus.conversations.empty() &&
      corpus.token_sequences.empty()) {
    throw InputError("{} is empty: it contains no text", source);
  }
  return corpus;
}

Corpus load_sample_corpus() {
  init_sample_text_resource();
  return {.name = "sample text",
          .documents = {QResource(":/sample_text.txt").uncompressedData().toStdString()},
          .is_sample_text = true};
}

}  // namespace espalier
