#pragma once

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "core/common/errors.h"

namespace espalier {

/// Typed access to config.json, with messages that name the key. A null counts as missing.
class ConfigReader {
 public:
  explicit ConfigReader(const nlohmann::json& object) : object_(object) {}

  bool contains(const std::string& key) const { return object_.contains(key); }
  bool has_value(const std::string& key) const { return contains(key) && !object_.at(key).is_null(); }
  ConfigReader get_section(const std::string& key) const { return ConfigReader(object_.at(key)); }
  /// An empty object if the key is missing.
  ConfigReader get_optional_section(const std::string& key) const {
    static const nlohmann::json empty_section = nlohmann::json::object();
    return has_value(key) ? get_section(key) : ConfigReader(empty_section);
  }
  /// For a setting with two names: `preferred_key` if it is set.
  std::string select_key(const std::string& preferred_key, const std::string& other_key) const {
    return has_value(preferred_key) ? preferred_key : other_key;
  }

  template <typename Value>
  Value get(const std::string& key, std::optional<Value> default_value = std::nullopt) const {
    if (!has_value(key)) {
      if (!default_value) throw InputError("config.json: the required key \"{}\" is missing", key);
      return *default_value;
    }
    try {
      return object_.at(key).get<Value>();
    } catch (const nlohmann::json::exception&) {
      throw InputError("config.json: \"{}\" cannot be {}: wrong JSON type", key, object_.at(key).dump());
    }
  }

  std::int64_t get_size(const std::string& key, std::optional<std::int64_t> default_value = std::nullopt,
                        std::int64_t max_value = std::int64_t{1} << 24) const {
    const auto value = get<std::int64_t>(key, default_value);
    if (value < 1 || value > max_value) {
      throw InputError("config.json: \"{}\" is {}, and must be from 1 to {}", key, value, max_value);
    }
    return value;
  }

  /// A size for which 0, the default, disables a feature.
  std::int64_t get_count(const std::string& key, std::int64_t max_value = std::int64_t{1} << 24) const {
    return get<std::int64_t>(key, 0) == 0 ? 0 : get_size(key, {}, max_value);
  }

  double get_positive(const std::string& key, std::optional<double> default_value = std::nullopt) const {
    const auto value = get<double>(key, default_value);
    if (value <= 0) throw InputError("config.json: \"{}\" is {}, and must be above 0", key, value);
    return value;
  }

  /// Rejects a model class other than transformers' built-in `expected_class`, the only one that is implemented.
  void require_model_class(const std::string& expected_class, bool ignores_auto_map = false) const {
    const auto equals_ignoring_case = [](char first, char second) {
      return std::tolower(first) == std::tolower(second);
    };
    for (const std::string& name : get<std::vector<std::string>>("architectures", std::vector<std::string>())) {
      if (std::ranges::equal(name, expected_class, equals_ignoring_case)) continue;
      throw InputError("config.json: \"architectures\" is {}, and only {} is supported for this model type", name,
                       expected_class);
    }
    if (!ignores_auto_map && has_value("auto_map") && !object_.at("auto_map").empty()) {
      throw InputError(
          "config.json: \"auto_map\" names custom code ({:.200}), which is never run. If the model is a plain {}, "
          "remove "
          "that key",
          object_.at("auto_map").dump(), expected_class);
    }
  }

  template <typename Value>
  void require_value(const std::string& key, const Value& expected) const {
    if (get<Value>(key, expected) == expected) return;
    throw InputError("config.json: \"{}\" is {}, and only {} is supported for this model", key, object_.at(key).dump(),
                     nlohmann::json(expected).dump());
  }

 private:
  const nlohmann::json& object_;
};

}  // namespace espalier
