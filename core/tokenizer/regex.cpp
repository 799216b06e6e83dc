#include "core/tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <string>

#include "core/common/errors.h"
#include "core/tokenizer/unicode.h"

namespace espalier::text {
namespace {

PCRE2_SPTR to_pcre2_string(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.data());
}

std::string get_error_message(int code) {
  std::array<PCRE2_UCHAR, 256> buffer{};
  pcre2_get_error_message(code, buffer.data(), buffer.size());
  return reinterpret_cast<const char*>(buffer.data());
}

/// Tokenizer patterns are written for Oniguruma, whose \s is Unicode's White_Space. PCRE2's \s also matches U+180E.
/// Oniguruma also takes the union of nested character classes, as in BLOOM's pattern, whereas PCRE2 does not nest them.
std::string translate_character_classes(std::string_view pattern) {
  std::string result;
  int depth = 0;
  while (!pattern.empty()) {
    std::string_view item = pattern.substr(0, pattern.front() == '\\' ? 2 : 1);
    if (depth > 0 && pattern.starts_with("[:") && pattern.contains(":]"))
      item = pattern.substr(0, pattern.find(":]") + 2);
    if (depth > 0 && (pattern.starts_with("[^") || pattern.starts_with("&&")))
      throw InputError("the tokenizer's pattern has a negated or intersected nested class, which is not supported");
    // A bracket that directly follows the opening one is a literal.
    if (depth == 0 && (pattern.starts_with("[]") || pattern.starts_with("[^]")))
      item = pattern.substr(0, pattern.find(']') + 1);
    pattern.remove_prefix(item.size());
    const bool opens_class = item.front() == '[' && !item.starts_with("[:");
    const bool closes_class = item == "]" && depth > 0;
    depth += static_cast<int>(opens_class) - static_cast<int>(closes_class);
    if ((opens_class && depth > 1) || (closes_class && depth > 0)) continue;
    result += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
  }
  return result;
}

}  // namespace

struct Regex::Compiled {
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code;
};

Regex::Regex(std::string_view source, Syntax syntax) {
  const bool is_literal = syntax == Syntax::literal;
  const std::string pattern = is_literal ? std::string(source) : translate_character_classes(source);
  const std::uint32_t options = PCRE2_UTF | (is_literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C);
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  pcre2_code* code = pcre2_compile(to_pcre2_string(pattern), pattern.size(), options, &error, &error_offset, nullptr);
  if (code == nullptr)
    throw InputError("the tokenizer's pattern {} is not valid: {}", source, get_error_message(error));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  compiled_ = std::make_shared<const Compiled>(Compiled{.code = {code, pcre2_code_free}});
}

void Regex::partition(std::string_view text, const std::function<void(std::string_view, bool)>& visit) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  const PCRE2_SIZE* ovector = pcre2_get_ovector_pointer(match.get());
  std::size_t visited_end = 0;
  for (std::size_t search_offset = 0; search_offset < text.size();) {
    const int status = pcre2_match(compiled_->code.get(), to_pcre2_string(text), text.size(), search_offset,
                                   PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) throw InputError("the tokenizer's pattern cannot split this text: {}", get_error_message(status));
    const std::size_t start = ovector[0];
    const std::size_t end = ovector[1];
    if (start > visited_end) visit(text.substr(visited_end, start - visited_end), false);
    if (end > start) visit(text.substr(start, end - start), true);
    visited_end = end;
    search_offset = end > start ? end : end + get_first_character(text.substr(end)).size();
  }
  if (visited_end < text.size()) visit(text.substr(visited_end), false);
}

}  // namespace espalier::text
