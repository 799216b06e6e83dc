#pragma once

#include <filesystem>
#include <string>

namespace espalier {

/// A model resolved to a local path.
struct ModelSource {
  std::string name;            ///< A Hugging Face id, or an absolute path.
  std::string revision;        ///< The Hub commit, if `name` is an id.
  std::filesystem::path path;  ///< The model directory, or one weights file.
};

}  // namespace espalier
