#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/common/atomic_files.h"
#include "core/common/job.h"
#include "core/datasets/coco.h"
#include "core/datasets/mask.h"

namespace espalier {

/// Applies the EXIF orientation and composites transparency over white. Throws InputError, naming `file`, if the image
/// is corrupt or too large.
Image load_image(const std::filesystem::path& file);

/// Returns the supported extensions, such as ".jpg". Some depend on the installed Qt plugins.
std::vector<std::string> get_image_extensions();

/// `source` is a directory, which is searched recursively, or one image. Throws InputError if there is no image.
ImageSet list_images(const std::string& source);

/// `detections_path` may be empty. If both paths are empty, the result has no images.
coco::Annotations load_annotations(const std::string& annotations_path, const std::string& detections_path,
                                   const Job& job = {});

/// Writes a black-and-white PNG atomically.
void save_mask(const Mask& mask, const std::filesystem::path& file,
               OverwritePolicy on_existing = OverwritePolicy::reject);

}  // namespace espalier
