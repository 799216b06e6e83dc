#pragma once

#include <charconv>
#include <cstdint>
#include <string_view>

namespace espalier {

constexpr std::int64_t ceil_div(std::int64_t dividend, std::int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

/// Returns whether all of `text` parses as one number. Locale-independent.
template <typename Number>
bool try_parse_number(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace espalier
