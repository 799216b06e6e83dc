#pragma once

#include <memory>
#include <span>
#include <string>

#include "core/common/files.h"
#include "core/formats/tensor_layout.h"

namespace espalier {

NamedTensors read_safetensors(const std::shared_ptr<const MappedFile>& file);

/// Returns the length prefix and JSON header of a file that stores the tensors `names` in that order.
std::string make_safetensors_header(const NamedLayouts& layouts, std::span<const std::string> names);

}  // namespace espalier
