#include "core/io/model_directory.h"

#include <nlohmann/json.hpp>
#include <set>

#include "core/common/errors.h"
#include "core/common/files.h"
#include "core/common/json.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;

// True for a dangling symlink too, so that the error message names it.
bool entry_exists(const fs::path& path) {
  std::error_code ignored_error;
  return fs::exists(fs::symlink_status(path, ignored_error));
}

// Shards are named as in model-00001-of-00003.safetensors.
std::optional<fs::path> get_shard_index_path(const fs::path& file) {
  const std::string stem = file.stem();
  const std::size_t separator_offset = stem.rfind("-of-");
  if (separator_offset == std::string::npos ||
      stem.find_first_not_of("0123456789", separator_offset + 4) != std::string::npos)
    return std::nullopt;
  const std::string base_name = stem.substr(0, stem.rfind('-', separator_offset - 1));
  return file.parent_path() / fmt::format("{}{}{}", base_name, file.extension().string(), kIndexSuffix);
}

std::vector<fs::path> list_shards(const fs::path& index_path) {
  if (!entry_exists(index_path)) {
    throw InputError("the shard index {} is missing. Download it", index_path.string());
  }
  std::vector<fs::path> shards;
  for (const std::string& name : read_shard_names(index_path)) {
    const fs::path& shard = shards.emplace_back(index_path.parent_path() / name);
    std::error_code ignored_error;
    if (!fs::exists(shard, ignored_error)) throw InputError("the shard {} is missing. Download it", shard.string());
    require_inside_directory(shard, index_path.parent_path());
  }
  return shards;
}

[[noreturn]] void reject_adapter(const fs::path& model_path) {
  throw InputError(
      "{} is only an adapter. Merge it into its base model (merge_and_unload in PEFT), and open the result",
      model_path.string());
}

fs::path find_weights_file(const fs::path& directory) {
  for (const char* name : kWeightFileCandidates) {
    if (entry_exists(directory / name)) return directory / name;
  }
  if (entry_exists(directory / kAdapterConfigFile)) reject_adapter(directory);

  std::set<fs::path> candidates;
  std::optional<fs::path> gguf_path;
  std::error_code error;
  for (const fs::path& file : fs::directory_iterator(directory, error)) {
    const fs::path extension = file.extension();
    if (extension == ".gguf") gguf_path = file;
    if (has_weights_extension(file) && file.filename() != "training_args.bin") {
      candidates.insert(get_shard_index_path(file).value_or(file));
    }
  }
  if (error) throw InputError("cannot read {}: {}", directory.string(), error.message());
  if (candidates.size() == 1) return *candidates.begin();
  if (!candidates.empty()) {
    throw InputError("{} contains {} weights files and no {}. Specify one of the files", directory.string(),
                     candidates.size(), kWeightFileCandidates.front());
  }
  if (gguf_path) reject_gguf(*gguf_path);
  throw InputError("{} contains no weights: expected model.safetensors or pytorch_model.bin", directory.string());
}

bool links_to_hub_blob(const fs::path& file, const fs::path& directory) {
  if (!fs::is_symlink(file)) return false;
  const fs::path blob_directory = resolve_path((file.parent_path() / fs::read_symlink(file)).parent_path());
  return blob_directory.filename() == "blobs" && !is_subpath(blob_directory, directory) &&
         entry_exists(blob_directory.parent_path() / "snapshots");
}

}  // namespace

std::vector<fs::path> list_companion_files(const fs::path& directory) {
  constexpr const char* kChatTemplateDirectory = "additional_chat_templates";
  std::set<fs::path> names;
  for (const char* name : kCompanionFiles) {
    if (fs::exists(directory / name)) names.insert(name);
  }
  std::error_code ignored_error;
  for (const fs::path& file : fs::directory_iterator(directory / kChatTemplateDirectory, ignored_error)) {
    if (file.extension() == ".jinja") names.insert(kChatTemplateDirectory / file.filename());
  }
  return {names.begin(), names.end()};
}

bool is_license_file(const fs::path& name) {
  return name.stem() == "LICENSE" || name == "NOTICE";
}

bool has_weights_extension(const fs::path& file) {
  return std::set<fs::path>{".safetensors", ".bin", ".pth", ".pt", ".ckpt"}.contains(file.extension());
}

std::vector<std::string> read_shard_names(const fs::path& index_path) {
  const nlohmann::json json = read_json_file(index_path);
  if (!json.contains("weight_map") || !json["weight_map"].is_object()) {
    throw InputError("{} has no weight_map", index_path.string());
  }
  std::set<std::string> names;
  for (const nlohmann::json& entry : json["weight_map"]) {
    const fs::path name = entry.is_string() ? fs::path(entry.get<std::string>()).lexically_normal() : fs::path();
    if (name.empty() || name.is_absolute() || *name.begin() == "..") {
      throw InputError("{} names the shard {:.200}, which is outside the model's directory", index_path.string(),
                       to_json_text(entry));
    }
    names.insert(name);
  }
  return {names.begin(), names.end()};
}

std::vector<fs::path> list_weight_files(const fs::path& model_path) {
  if (!entry_exists(model_path)) throw InputError("{} does not exist", model_path.string());
  const bool is_directory = fs::is_directory(model_path);
  const fs::path file =
      is_directory ? find_weights_file(model_path) : get_shard_index_path(model_path).value_or(model_path);
  if (is_directory) require_inside_directory(file, model_path);
  if (file.stem() == "adapter_model") reject_adapter(model_path);
  if (is_directory && entry_exists(model_path / kAdapterConfigFile)) {
    throw InputError(
        "{} has {} beside its weights, and transformers would apply that adapter. Merge it (merge_and_unload in PEFT), "
        "or open {} to compress the base model alone",
        model_path.string(), kAdapterConfigFile, file.string());
  }
  return file.string().ends_with(kIndexSuffix) ? list_shards(file) : std::vector{file};
}

void require_inside_directory(const fs::path& file, const fs::path& directory) {
  const fs::path resolved_directory = resolve_path(directory);
  if (!is_subpath(resolve_path(file), resolved_directory) && !links_to_hub_blob(file, resolved_directory)) {
    throw InputError("{} is a link to {}, which is outside the model's directory. Replace the link with the file",
                     file.string(), resolve_path(file).string());
  }
}

void reject_gguf(const fs::path& file) {
  throw InputError("{} is a GGUF file, made for llama.cpp. Open the model's original safetensors or PyTorch files",
                   file.string());
}

}  // namespace espalier
