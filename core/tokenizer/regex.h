#pragma once

#include <functional>
#include <memory>
#include <string_view>

namespace espalier::text {

/// A compiled pattern from tokenizer.json. Copies share the compiled code.
class Regex {
 public:
  enum class Syntax { pattern, literal };

  explicit Regex(std::string_view source, Syntax syntax = Syntax::pattern);

  /// Splits `text` (valid UTF-8) into matches and gaps, and calls `visit` for each non-empty one in order.
  void partition(std::string_view text, const std::function<void(std::string_view part, bool is_match)>& visit) const;

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace espalier::text
