#include "core/common/json.h"

#include <nlohmann/json.hpp>

#include "core/common/errors.h"
#include "core/common/files.h"

namespace espalier {
namespace {

constexpr std::size_t kMaxBytes = 256'000'000;
constexpr int kMaxDepth = 64;

// The parser's own callback could count levels, but it makes parsing a large vocabulary quadratic.
bool is_nested_too_deeply(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char character = text[i];
    if (character == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (character == '\\') ++i;
    } else if (character == '[' || character == '{') {
      if (++depth > kMaxDepth) return true;
    } else if (character == ']' || character == '}') {
      --depth;
    }
  }
  return false;
}

}  // namespace

nlohmann::json parse_json(std::string_view text, const std::string& name) {
  if (text.size() > kMaxBytes) {
    throw InputError("{} is {}, above the limit of {} for JSON", name, format_byte_size(text.size()),
                     format_byte_size(kMaxBytes));
  }
  reject_lfs_pointer(text, name);
  if (text.substr(0, 4).contains('\0')) {
    throw InputError("{} is UTF-16 or binary, and JSON is UTF-8. Save it as UTF-8", name);
  }
  if (is_nested_too_deeply(text)) throw InputError("{} is nested more than {} levels deep", name, kMaxDepth);
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    throw InputError("{} is not valid JSON: {:.300}", name, get_json_error_message(error));
  }
}

nlohmann::json read_json_file(const std::filesystem::path& path) {
  return parse_json(MappedFile(path).get_text(), path.string());
}

std::string_view get_json_error_message(const std::exception& json_error) {
  const std::string_view message = json_error.what();
  return message.substr(message.find("] ") + 2);
}

std::string to_json_text(const nlohmann::json& json, int indent) {
  return json.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace espalier
