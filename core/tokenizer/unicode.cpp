#include "core/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <stdexcept>

namespace espalier::text {
namespace {

const utf8proc_uint8_t* to_utf8proc_bytes(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

bool is_ascii(char byte) {
  return static_cast<unsigned char>(byte) < 0x80;
}
bool is_continuation(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80;
}

utf8proc_int32_t decode_code_point(std::string_view character) {
  utf8proc_int32_t code_point = 0;
  if (!character.empty()) utf8proc_iterate(to_utf8proc_bytes(character), std::ssize(character), &code_point);
  return code_point;
}

}  // namespace

void require_utf8(std::string_view text, const Job& job) {
  for (std::string_view remaining = text; !remaining.empty();) {
    utf8proc_int32_t code_point = 0;
    const utf8proc_ssize_t length = utf8proc_iterate(to_utf8proc_bytes(remaining), std::ssize(remaining), &code_point);
    if (length < 0) throw InputError("the text is not valid UTF-8 at byte {}", text.size() - remaining.size());
    remaining.remove_prefix(length);
    job.throw_if_stopped();
  }
}

std::string take_complete_characters(std::string& bytes) {
  std::string text;
  while (!bytes.empty()) {
    utf8proc_int32_t code_point = 0;
    const utf8proc_ssize_t length = utf8proc_iterate(to_utf8proc_bytes(bytes), std::ssize(bytes), &code_point);
    const bool is_incomplete = std::ssize(bytes) < utf8proc_utf8class[*to_utf8proc_bytes(bytes)];
    if (is_incomplete && std::all_of(bytes.begin() + 1, bytes.end(), is_continuation)) break;
    text += length > 0 ? bytes.substr(0, length) : "\uFFFD";
    bytes.erase(0, std::max<utf8proc_ssize_t>(length, 1));
  }
  return text;
}

std::string_view get_first_character(std::string_view text) {
  std::size_t length = 1;
  while (length < text.size() && is_continuation(text[length])) ++length;
  return text.substr(0, length);
}

std::string_view get_last_character(std::string_view text) {
  if (text.empty()) return text;
  std::size_t start = text.size() - 1;
  while (start > 0 && is_continuation(text[start])) --start;
  return text.substr(start);
}

bool is_whitespace(std::string_view character) {
  constexpr utf8proc_int32_t kNextLine = 0x85;
  const utf8proc_int32_t code_point = decode_code_point(character);
  const utf8proc_category_t category = utf8proc_category(code_point);
  const bool is_separator = category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
  return is_separator || (code_point >= '\t' && code_point <= '\r') || code_point == kNextLine;
}

bool is_word_character(std::string_view character) {
  const utf8proc_category_t category = utf8proc_category(decode_code_point(character));
  const bool is_letter_mark_or_digit = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL;
  return is_letter_mark_or_digit || category == UTF8PROC_CATEGORY_PC;
}

std::string to_utf8(char32_t code_point) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const utf8proc_ssize_t length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code_point), bytes.data());
  return {bytes.begin(), bytes.begin() + length};
}

std::string to_nfc(std::string_view text, const Job& job) {
  constexpr std::size_t kChunkBytes = 1U << 16U;
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  std::string result;
  while (!text.empty()) {
    job.throw_if_stopped();
    // An ASCII character never combines with what precedes it, so a chunk may end there.
    const std::string_view chunk(text.begin(),
                                 std::find_if(text.begin() + std::min(kChunkBytes, text.size()), text.end(), is_ascii));
    utf8proc_uint8_t* composed = nullptr;
    const utf8proc_ssize_t length = utf8proc_map(to_utf8proc_bytes(chunk), std::ssize(chunk), &composed, kOptions);
    if (length < 0) throw std::runtime_error(utf8proc_errmsg(length));
    const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(composed, std::free);
    result.append(composed, composed + length);
    text.remove_prefix(chunk.size());
  }
  return result;
}

std::string replace_all(std::string_view text, std::string_view pattern, std::string_view replacement) {
  if (pattern.empty()) return std::string(text);
  std::string result;
  result.reserve(text.size());
  for (std::size_t found = text.find(pattern); found != std::string_view::npos; found = text.find(pattern)) {
    result.append(text.substr(0, found)).append(replacement);
    text.remove_prefix(found + pattern.size());
  }
  result.append(text);
  return result;
}

}  // namespace espalier::text
