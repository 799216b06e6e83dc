#pragma once

#include <cmath>
#include <exception>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace espalier {

/// Rejects invalid JSON with its line and column, and JSON above 256 MB or 64 levels. `name` is for error messages.
nlohmann::json parse_json(std::string_view text, const std::string& name);

nlohmann::json read_json_file(const std::filesystem::path& path);

/// nlohmann::json's message without its "[json.exception...]" prefix.
std::string_view get_json_error_message(const std::exception& json_error);

/// Writes one line unless `indent` is given. Invalid UTF-8, which a path may contain, becomes U+FFFD.
std::string to_json_text(const nlohmann::json& json, int indent = -1);

// Field visitors, so that one field list both serializes and deserializes a table row. A missing measurement is null
// in JSON and NaN in a project.

inline auto make_row_writer(nlohmann::json& row) {
  return [&row]<typename Field>(const std::string& key, const Field& field) {
    if constexpr (std::is_same_v<Field, std::optional<double>>) {
      row[key] = field ? nlohmann::json(*field) : nlohmann::json();
    } else {
      row[key] = field;
    }
  };
}

inline auto make_row_reader(const nlohmann::json& row) {
  return [&row]<typename Field>(const std::string& key, Field& field) {
    const nlohmann::json& cell = row.at(key);
    if constexpr (std::is_same_v<Field, std::optional<double>>) {
      field = cell.is_null() || std::isnan(cell.get<double>()) ? Field() : Field(cell.get<double>());
    } else if constexpr (std::is_floating_point_v<Field>) {
      field = cell.is_null() ? std::nan("") : cell.get<Field>();
    } else {
      cell.get_to(field);
    }
  };
}

}  // namespace espalier
