#include "app/tasks/command_line.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include "core/config/recipe_options.h"

namespace espalier::tasks {

std::string make_compress_command(const std::string& model, const std::filesystem::path& project_path,
                                  const Recipe& recipe, const std::string& device) {
  // A leading dash occurs only in a path, never in a hub id, and would be parsed as an option.
  const auto escape_dash = [](const std::string& path) { return path.starts_with('-') ? "./" + path : path; };
  std::vector<std::string> arguments{"espalier-cli", "compress", escape_dash(model), "--project",
                                     escape_dash(project_path)};
  arguments.append_range(to_arguments(recipe));
  if (!device.empty()) arguments.insert(arguments.end(), {"--device", device});
  std::ranges::transform(arguments, arguments.begin(), quote_for_shell);
  return fmt::to_string(fmt::join(arguments, " "));
}

std::string quote_for_shell(const std::string& text) {
  constexpr std::string_view kSafeCharacters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+.,:/@%";
  if (!text.empty() && text.find_first_not_of(kSafeCharacters) == std::string::npos) return text;
  std::string quoted = "'";
  for (const char character : text) quoted += character == '\'' ? std::string(R"('\'')") : std::string(1, character);
  return quoted + "'";
}

}  // namespace espalier::tasks
