#pragma once

#include <string>
#include <string_view>

#include "core/common/job.h"

namespace espalier::text {

void require_utf8(std::string_view text, const Job& job);

/// Removes and returns `bytes`, except for an incomplete last character. Each invalid byte becomes U+FFFD.
std::string take_complete_characters(std::string& bytes);

// The functions below require valid UTF-8.

/// Returns an empty view if `text` is empty.
std::string_view get_first_character(std::string_view text);
std::string_view get_last_character(std::string_view text);

/// False for an empty string.
bool is_whitespace(std::string_view character);
bool is_word_character(std::string_view character);

std::string to_utf8(char32_t code_point);
std::string to_nfc(std::string_view text, const Job& job);
std::string replace_all(std::string_view text, std::string_view pattern, std::string_view replacement);

}  // namespace espalier::text
