#pragma once

#include <initializer_list>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "core/common/corpus.h"

/// Converts chat logs and instruction records to the arguments of apply_chat_template. Errors start with `location`.
namespace espalier::inputs {

/// Preserves key order, which affects the output of a template's tojson filter.
using Record = nlohmann::ordered_json;

/// Returns the value of the first of `keys` that is non-null in `record` (case-insensitive), or nullptr.
const Record* find_field(const Record& record, std::initializer_list<std::string_view> keys);

/// Whether `value` is null, or an empty string, list or object.
bool is_empty_value(const Record& value);

/// Whether `record` is one message, in OpenAI format ("role", "content") or ShareGPT format ("from", "value").
bool is_message(const Record& record);

/// `messages` is a list, or a string with its JSON. `record` may add a system prompt, tools and template arguments.
Conversation read_chat(const Record& messages, const Record& record, const std::string& location);

/// Reads a record with a prompt and a response under known keys. Returns nullopt if either is missing.
std::optional<Conversation> read_instruction(const Record& record, const std::string& location);

}  // namespace espalier::inputs
