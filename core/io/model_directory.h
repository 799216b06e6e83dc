#pragma once

#include <array>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace espalier {

inline constexpr const char* kPackedStem = "packed";
inline constexpr const char* kConfigFile = "config.json";
inline constexpr std::string_view kIndexSuffix = ".index.json";
inline constexpr std::array kWeightFileCandidates{"model.safetensors", "model.safetensors.index.json",
                                                  "pytorch_model.bin", "pytorch_model.bin.index.json"};
/// The files that are downloaded with the weights and copied into exports.
inline constexpr std::array kCompanionFiles{kConfigFile,
                                            "generation_config.json",
                                            "preprocessor_config.json",
                                            "processor_config.json",
                                            "video_preprocessor_config.json",
                                            "tokenizer.json",
                                            "tokenizer_config.json",
                                            "tokenizer.model",
                                            "vocab.json",
                                            "merges.txt",
                                            "special_tokens_map.json",
                                            "added_tokens.json",
                                            "chat_template.jinja",
                                            "chat_template.json",
                                            "LICENSE",
                                            "LICENSE.md",
                                            "LICENSE.txt",
                                            "NOTICE"};

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";

/// Returns the existing `kCompanionFiles` and any additional chat templates, relative to `directory`.
std::vector<std::filesystem::path> list_companion_files(const std::filesystem::path& directory);
bool is_license_file(const std::filesystem::path& name);
bool has_weights_extension(const std::filesystem::path& file);

/// Returns the sorted shard file names of an index. Throws InputError for a path outside the index's directory.
std::vector<std::string> read_shard_names(const std::filesystem::path& index_path);

/// Returns a model's weights files. `model_path` is its directory, shard index, any shard, or only weights file.
std::vector<std::filesystem::path> list_weight_files(const std::filesystem::path& model_path);

/// Throws InputError if `file` links outside `directory`, unless it links to a blob in the Hugging Face cache.
void require_inside_directory(const std::filesystem::path& file, const std::filesystem::path& directory);

[[noreturn]] void reject_gguf(const std::filesystem::path& file);

}  // namespace espalier
