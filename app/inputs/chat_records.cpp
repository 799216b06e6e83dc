#include "app/inputs/chat_records.h"

#include <QByteArrayView>
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "core/common/errors.h"
#include "core/common/json.h"

namespace espalier::inputs {
namespace {

/// Tables store nested values as strings of JSON.
Record parse_if_string(const Record& value, const std::string& location) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  if (text.empty()) return Record::array();
  // `parse_json` enforces the nesting limit and includes `location` in its errors.
  parse_json(text, "a field of " + location);
  return Record::parse(text);
}

/// Content is a string, a number, or a list of text parts.
std::string read_text(const Record& content, const std::string& location) {
  if (content.is_string()) return content;
  if (content.is_number() || content.is_boolean()) return content.dump();
  const auto is_text = [](const Record& part) { return part.contains("text") && part["text"].is_string(); };
  if (!content.is_array() || !std::all_of(content.begin(), content.end(), is_text)) {
    throw InputError("{} has a message that is not text, such as an image: {:.80}", location, content.dump());
  }
  std::string text;
  for (const Record& part : content) text += part["text"].get_ref<const std::string&>();
  return text;
}

Record make_message(std::string_view role, std::string content) {
  return {{"role", role}, {"content", std::move(content)}};
}

/// ShareGPT's function_call message holds one call, or a list of calls, as JSON.
Record make_tool_calls(const Record& value, const std::string& location) {
  const Record calls = parse_if_string(value, location);
  Record message = make_message("assistant", "");
  for (const Record& call : calls.is_array() ? calls : Record::array({calls})) {
    message["tool_calls"].push_back({{"type", "function"}, {"function", call}});
  }
  return message;
}

/// Passes all fields to the template except null ones, because tables store absent fields as null.
Record read_message(const Record& raw_message, const std::string& location) {
  static const std::map<std::string, std::string> role_aliases{
      {"human", "user"}, {"gpt", "assistant"}, {"observation", "tool"}, {"function_response", "tool"}};
  const Record* role = find_field(raw_message, {"role", "from"});
  if (!is_message(raw_message) || !role->is_string()) {
    throw InputError(R"({} has a message without "role" and "content": {:.80})", location, raw_message.dump());
  }
  const Record* content = find_field(raw_message, {"content", "value"});
  if (*role == "function_call" && content != nullptr) return make_tool_calls(*content, location);

  const auto alias = role_aliases.find(role->get<std::string>());
  Record message{{"role", alias != role_aliases.end() ? Record(alias->second) : *role}};
  if (content != nullptr) {
    message["content"] =
        content->is_object() && message["role"] == "tool" ? *content : Record(read_text(*content, location));
  } else if (raw_message.contains("content")) {
    message["content"] = nullptr;
  }
  for (const auto& [key, value] : raw_message.items()) {
    if (!value.is_null() && &value != role && &value != content) message[key] = value;
  }
  if (const Record* call = find_field(raw_message, {"function_call"});
      call != nullptr && !message.contains("tool_calls")) {
    message["tool_calls"] = make_tool_calls(*call, location)["tool_calls"];
  }
  return message;
}

/// Appends `value` if it is a message or a list of messages. Otherwise appends its text as one message of `role`.
void append_messages(Record& messages, const Record& value, std::string_view role, const std::string& location) {
  if (value.is_array() && !value.empty() && is_message(value[0])) {
    messages.insert(messages.end(), value.begin(), value.end());
  } else {
    messages.push_back(is_message(value) ? value : make_message(role, read_text(value, location)));
  }
}

/// Alpaca's history is a list of [prompt, response] pairs.
void append_history(Record& messages, const Record& history, const std::string& location) {
  for (const Record& entry : parse_if_string(history, location)) {
    const bool is_pair = entry.is_array() && entry.size() == 2;
    append_messages(messages, is_pair ? entry[0] : entry, "user", location);
    if (is_pair) append_messages(messages, entry[1], "assistant", location);
  }
}

}  // namespace

const Record* find_field(const Record& record, std::initializer_list<std::string_view> keys) {
  if (!record.is_object()) return nullptr;
  for (const std::string_view key : keys) {
    for (const auto& [name, value] : record.get_ref<const Record::object_t&>()) {
      if (!value.is_null() && QByteArrayView(name).compare(key, Qt::CaseInsensitive) == 0) return &value;
    }
  }
  return nullptr;
}

bool is_empty_value(const Record& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

bool is_message(const Record& record) {
  return find_field(record, {"role", "from"}) != nullptr &&
         (record.contains("content") ||
          find_field(record, {"content", "value", "tool_calls", "function_call"}) != nullptr);
}

Conversation read_chat(const Record& messages, const Record& record, const std::string& location) {
  const Record raw_messages = parse_if_string(messages, location);
  if (!raw_messages.is_array())
    throw InputError("{} has a JSON {} instead of a list of messages", location, raw_messages.type_name());
  Record parsed_messages = Record::array();
  for (const Record& raw_message : raw_messages) parsed_messages.push_back(read_message(raw_message, location));
  if (const Record* system = find_field(record, {"system", "system_prompt", "system_message"})) {
    const Record message = make_message("system", read_text(*system, location));
    const bool has_system = !parsed_messages.empty() && parsed_messages[0]["role"] == "system";
    if (has_system && !is_empty_value(message["content"]) && parsed_messages[0]["content"] != message["content"]) {
      throw InputError("{} has both a system field and a different system message. Remove one", location);
    }
    if (!has_system && !is_empty_value(message["content"])) parsed_messages.insert(parsed_messages.begin(), message);
  }

  Record arguments = Record::object();
  if (const Record* options = find_field(record, {"chat_template_kwargs"})) {
    if (Record parsed = parse_if_string(*options, location); parsed.is_object()) arguments = std::move(parsed);
  }
  for (const char* key : {"tools", "documents", "enable_thinking", "reasoning_effort"}) {
    const Record* value = find_field(record, {key});
    if (value == nullptr || is_empty_value(*value)) continue;
    arguments[key] = std::string_view(key).ends_with('s') ? parse_if_string(*value, location) : *value;
  }
  if (const Record* functions = find_field(record, {"functions"});
      functions != nullptr && !arguments.contains("tools")) {
    for (const Record& function : parse_if_string(*functions, location)) {
      arguments["tools"].push_back({{"type", "function"}, {"function", function}});
    }
  }
  arguments["messages"] = std::move(parsed_messages);
  return {arguments.dump()};
}

std::optional<Conversation> read_instruction(const Record& record, const std::string& location) {
  const Record* prompt = find_field(record, {"instruction", "prompt", "question", "query", "problem", "input"});
  const Record* response = find_field(record, {"output", "completion", "response", "solution", "answer", "chosen"});
  // The options of a multiple-choice item belong in its prompt, and have no standard layout.
  if (prompt == nullptr || response == nullptr || find_field(record, {"choices", "options"}) != nullptr) {
    return std::nullopt;
  }

  Record messages = Record::array();
  if (const Record* history = find_field(record, {"history"})) append_history(messages, *history, location);
  // In preference data, the chosen conversation may repeat the prompt.
  const bool repeats_prompt = response->is_array() && response->size() > 1 && is_message(response->front()) &&
                              *find_field(response->front(), {"role", "from"}) != "assistant";
  if (!repeats_prompt) append_messages(messages, *prompt, "user", location);
  for (const char* key : {"question", "input", "context"}) {
    const Record* extra_field = find_field(record, {key});
    if (extra_field == nullptr || extra_field == prompt || *extra_field == *prompt || is_empty_value(*extra_field) ||
        !prompt->is_string() || repeats_prompt)
      continue;
    messages.back()["content"].get_ref<std::string&>() += "\n\n" + read_text(*extra_field, location);
  }
  append_messages(messages, *response, "assistant", location);
  if (const Record* reasoning = find_field(record, {"reasoning_content", "reasoning", "thinking"})) {
    // Chat templates use either key.
    messages.back()["reasoning_content"] = *reasoning;
    messages.back()["thinking"] = *reasoning;
  }

  Conversation chat = read_chat(messages, record, location);
  const Record arguments = Record::parse(chat.arguments);
  for (const Record& message : arguments["messages"]) {
    for (const char* key : {"reasoning_content", "content"}) {
      const Record* text = find_field(message, {key});
      if (text != nullptr && text->is_string()) chat.plain_text += text->get<std::string>() + "\n\n";
    }
  }
  return chat;
}

}  // namespace espalier::inputs
