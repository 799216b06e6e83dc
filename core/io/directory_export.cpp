#include "core/io/directory_export.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/common/json.h"
#include "core/io/model_directory.h"
#include "core/io/safetensors.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

constexpr const char* kTieEmbeddingsKey = "tie_word_embeddings";
constexpr const char* kLmHeadWeight = "lm_head.weight";

bool is_path_key(std::string_view key) {
  return key.ends_with("_path") || key.ends_with("_file") || key.ends_with("_dir");
}

/// Removes the paths that transformers and training tools record. Returns whether there were any.
bool remove_paths(nlohmann::ordered_json& object) {
  std::vector<std::string> keys;
  bool has_changed = false;
  for (const auto& [key, value] : object.items()) {
    if (key.contains("token") && !is_path_key(key) && !key.contains("tokenizer")) continue;
    const std::string text = value.is_string() && key != "chat_template" ? value.get<std::string>() : "";
    if (text.starts_with('/') || text.starts_with("~/") || text.find(":\\") == 1 ||
        (!text.empty() && is_path_key(key))) {
      keys.push_back(key);
    } else if (value.is_object()) {
      has_changed |= remove_paths(value);
    }
  }
  for (const std::string& key : keys) object.erase(key);
  return has_changed || !keys.empty();
}

SmallFiles read_companion_files(const fs::path& directory) {
  SmallFiles files;
  for (const fs::path& name : list_companion_files(directory)) {
    require_inside_directory(directory / name, directory);
    files[name] = MappedFile(directory / name).get_text();
  }
  return files;
}

void remove_paths_from_configs(SmallFiles& files) {
  for (auto& [name, text] : files) {
    if (!name.native().ends_with(kConfigFile)) continue;
    // parse_json enforces the nesting limit and reports syntax errors.
    if (!parse_json(text, name).is_object()) continue;
    auto config = nlohmann::ordered_json::parse(text);
    if (remove_paths(config)) text = config.dump(2) + "\n";
  }
}

// Safetensors cannot alias tensors, so tied weights need tie_word_embeddings in the config.
bool tie_lm_head_in_config(const Checkpoint& source, SmallFiles& files) {
  if (!files.contains(kConfigFile)) return false;
  nlohmann::json config = parse_json(files[kConfigFile], kConfigFile);
  if (config.contains("text_config") || (config.contains(kTieEmbeddingsKey) && config[kTieEmbeddingsKey] != true) ||
      !has_duplicate_lm_head(source))
    return false;
  config[kTieEmbeddingsKey] = true;
  files[kConfigFile] = to_json_text(config, 2) + "\n";
  return true;
}

/// The tensors of one `PlannedTensors` stay in one shard, as some loaders require.
std::vector<NamedLayouts> split_into_shards(const std::vector<PlannedTensors>& tensors,
                                            std::uintmax_t max_shard_bytes) {
  std::vector<NamedLayouts> shards(1);
  std::uintmax_t shard_size = 0;
  for (const PlannedTensors& planned : tensors) {
    if (shard_size > 0 && shard_size + planned.get_byte_count() > max_shard_bytes) {
      shards.emplace_back();
      shard_size = 0;
    }
    shards.back().insert(planned.layouts.begin(), planned.layouts.end());
    shard_size += planned.get_byte_count();
  }
  return shards;
}

PlannedFile plan_shard(std::string name, const NamedLayouts& layouts) {
  Names tensor_order;
  for (const auto& [tensor, layout] : layouts) tensor_order.push_back(tensor);
  // The format allows no padding, so sort by descending element size to keep every tensor aligned.
  std::ranges::stable_sort(tensor_order, std::greater(),
                           [&](const std::string& tensor) { return get_element_size(layouts.at(tensor).type); });
  PlannedFile file{.name = std::move(name), .header = make_safetensors_header(layouts, tensor_order)};
  file.byte_count = file.header.size();
  for (const std::string& tensor : tensor_order) {
    file.offsets[tensor] = file.byte_count;
    file.byte_count += layouts.at(tensor).get_byte_count();
  }
  return file;
}

std::string make_shard_index(const std::vector<PlannedFile>& shards) {
  nlohmann::json index;
  std::uintmax_t total_size = 0;
  for (const PlannedFile& shard : shards) {
    total_size += shard.byte_count - shard.header.size();
    for (const auto& [tensor, offset] : shard.offsets) index["weight_map"][tensor] = shard.name;
  }
  index["metadata"]["total_size"] = total_size;
  return to_json_text(index, 2) + "\n";
}

PlannedTensors plan_copy(const Checkpoint& source, const std::string& name) {
  return plan_tensor(name, source.get_layouts().at(name), [&source, name] { return source.load_tensor(name); });
}

/// Replaces the parts with a tensor that only reserves their space.
void reserve_concatenation(const Checkpoint& source, const std::string& name, const Names& parts,
                           DirectoryOverrides& overrides) {
  TensorLayout layout = source.get_layouts().at(parts.front());
  layout.shape.at(0) = 0;
  for (const std::string& part : parts) {
    layout.shape[0] += source.get_layouts().at(part).shape[0];
    overrides.replacements[part] = {};
  }
  overrides.replacements[name] = {{{name, layout}}};
}

void plan_concatenated_parts(const Checkpoint& source, const std::string& name, const Names& parts, ExportPlan& plan) {
  std::erase_if(plan.tensors, [&](const PlannedTensors& planned) { return planned.layouts.contains(name); });
  PlannedFile& file =
      *std::ranges::find_if(plan.files, [&](const PlannedFile& candidate) { return candidate.offsets.contains(name); });
  std::uintmax_t offset = file.offsets.at(name);
  for (const std::string& part : parts) {
    file.offsets[part] = offset;
    offset += plan.tensors.emplace_back(plan_copy(source, part)).get_byte_count();
  }
}

}  // namespace

ExportPlan plan_directory_export(const Checkpoint& source, DirectoryOverrides overrides) {
  ExportPlan plan{.small_files = std::move(overrides.small_files)};
  if (overrides.copy_companion_files) plan.small_files.merge(read_companion_files(source.get_directory()));
  remove_paths_from_configs(plan.small_files);
  if (tie_lm_head_in_config(source, plan.small_files)) overrides.replacements[kLmHeadWeight] = {};
  for (const auto& [name, parts] : overrides.concatenations) reserve_concatenation(source, name, parts, overrides);
  for (const auto& [name, layout] : source.get_layouts())
    overrides.replacements.try_emplace(name, plan_copy(source, name));
  for (auto& [name, tensors] : overrides.replacements) {
    if (!tensors.layouts.empty()) plan.tensors.push_back(std::move(tensors));
  }

  const std::vector<NamedLayouts> shards = split_into_shards(plan.tensors, overrides.max_shard_bytes);
  for (const NamedLayouts& shard : shards) {
    const std::string shard_suffix =
        shards.size() > 1 ? fmt::format("-{:05}-of-{:05}", plan.files.size() + 1, shards.size()) : "";
    plan.files.push_back(plan_shard(overrides.file_stem + shard_suffix + ".safetensors", shard));
  }
  if (shards.size() > 1)
    plan.small_files[overrides.file_stem + ".safetensors.index.json"] = make_shard_index(plan.files);
  for (const auto& [name, parts] : overrides.concatenations) plan_concatenated_parts(source, name, parts, plan);
  return plan;
}

bool has_duplicate_lm_head(const Checkpoint& source) {
  const auto lm_head = source.get_layouts().find(kLmHeadWeight);
  return lm_head != source.get_layouts().end() && std::ranges::any_of(source.get_layouts(), [&](const auto& other) {
           if (other.first == kLmHeadWeight || other.second != lm_head->second) return false;
           const TensorView lm_head_weight = source.load_tensor(kLmHeadWeight);
           const TensorView other_weight = source.load_tensor(other.first);
           return lm_head_weight.bytes.data() == other_weight.bytes.data() ||
                  std::memcmp(lm_head_weight.bytes.data(), other_weight.bytes.data(), lm_head_weight.bytes.size()) == 0;
         });
}

}  // namespace espalier
