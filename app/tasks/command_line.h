#pragma once

#include <filesystem>
#include <string>

#include "core/config/recipe.h"

namespace espalier::tasks {

/// Returns the `espalier-cli compress` command for `recipe`, quoted for a POSIX shell. Omits default values and an
/// empty `device`.
std::string make_compress_command(const std::string& model, const std::filesystem::path& project_path,
                                  const Recipe& recipe, const std::string& device = {});

/// Returns `text` as one POSIX shell word, quoted only if necessary.
std::string quote_for_shell(const std::string& text);

}  // namespace espalier::tasks
