#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/common/errors.h"
#include "core/config/recipe.h"

/// The option table. It drives a recipe's JSON, its range checks, the CLI's flags and the copied command line.
namespace espalier {

enum class OptionArity {
  flag,  ///< Takes no value, and inverts the default.
  single,
  repeated,  ///< Each occurrence appends a value.
};

struct CommandLineOption {
  std::string_view flag;  ///< Such as "--samples".
  std::string_view help;
  std::string_view value_name;  ///< Such as "INT". Empty for a flag.
  OptionArity arity = OptionArity::single;
  bool is_for_sam = false;
  bool is_for_data = false;  ///< It selects the calibration or evaluation data.
};

/// In the order of the help text.
std::vector<CommandLineOption> list_recipe_options();

/// Sets the field of `flag` from command-line text, which a flag without a value ignores. An option of the
/// quantization scheme enables quantization. Throws InputError if `text` cannot be parsed.
void set_recipe_option(Recipe& recipe, std::string_view flag, const std::string& text);

/// The command-line arguments, unquoted, that turn a default recipe into `recipe`.
std::vector<std::string> to_arguments(const Recipe& recipe);

/// Throws InputError for the first number that is outside its option's range.
void validate_option_ranges(const Recipe& recipe);

template <typename Number>
void require_in_range(std::string_view name, Number value, Number min_value, Number max_value) {
  // Written so that NaN fails.
  const bool is_in_range = value >= min_value && value <= max_value;
  if (!is_in_range) throw InputError("{} must be from {} to {}, not {}", name, min_value, max_value, value);
}

}  // namespace espalier
