#pragma once

#include <filesystem>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "core/common/errors.h"
#include "core/tokenizer/token_id.h"

namespace espalier::text {

/// Returns null for a missing `key`: tokenizer files treat a missing key and a null value as equivalent.
inline const nlohmann::json& get_field(const nlohmann::json& object, const char* key) {
  static const nlohmann::json missing;
  const auto found = object.find(key);
  return found == object.end() ? missing : *found;
}

template <typename Value>
Value get_field_or(const nlohmann::json& object, const char* key, const Value& fallback) {
  const nlohmann::json& value = get_field(object, key);
  return value.is_null() ? fallback : value.get<Value>();
}

inline TokenId to_token_id(const nlohmann::json& value) {
  const auto id = value.get<double>();
  if (id < 0 || id > std::numeric_limits<TokenId>::max()) throw InputError("the tokenizer's id {} is out of range", id);
  return static_cast<TokenId>(id);
}

/// Returns tokenizer_config.json, merged with the legacy special_tokens_map.json unless it has `added_tokens_decoder`.
nlohmann::json read_tokenizer_config(const std::filesystem::path& directory);

/// Returns the tokenizer in the schema of tokenizer.json, converted from vocab.json and merges.txt if necessary.
nlohmann::json read_tokenizer_json(const std::filesystem::path& directory);

/// The ids at which generation stops: `eos_token_id` of generation_config.json, or else of config.json.
std::vector<TokenId> read_stop_tokens(const std::filesystem::path& model_directory);
/// generation_config.json, or an empty object.
nlohmann::json read_generation_config(const std::filesystem::path& model_directory);

/// The text of each named special token, by its key such as "bos_token".
std::map<std::string, std::string> read_special_tokens(const std::filesystem::path& model_directory);

inline constexpr const char* kDefaultTemplate = "default";

/// Returns the Jinja source of each chat template, by name.
std::map<std::string, std::string> read_chat_templates(const std::filesystem::path& directory);

}  // namespace espalier::text
