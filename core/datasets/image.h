#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace espalier {

/// sRGB without alpha, with the EXIF orientation applied.
struct Image {
  int width = 0;
  int height = 0;
  std::vector<std::uint8_t> pixels;  ///< [height, width, 3].
};

/// The image files of a directory, decoded on demand by `load`.
struct ImageSet {
  std::string name;                          ///< The directory's display name.
  std::vector<std::filesystem::path> files;  ///< Sorted.
  int skipped_file_count = 0;                ///< Files that are not images.
  std::function<Image(const std::filesystem::path&)> load;
  std::filesystem::path directory;  ///< Contains `files`, at any depth.
};

/// In image pixels, with the origin at the top left.
struct Box {
  float left = 0;
  float top = 0;
  float right = 0;
  float bottom = 0;

  bool operator==(const Box&) const = default;
};

struct Click {
  float x = 0;
  float y = 0;
  bool is_foreground = true;  ///< False for a background point.

  bool operator==(const Click&) const = default;
};

/// Has a box, clicks or both.
struct Prompt {
  std::optional<Box> box;
  std::vector<Click> clicks;

  bool operator==(const Prompt&) const = default;
};

}  // namespace espalier
