#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "core/common/tensor_view.h"

namespace espalier {

/// Run data that is too large for RunRecord. Each artifact is one file, which is replaced atomically.
struct RunArtifact {
  std::map<std::string, nlohmann::json> tables;  ///< Each is an array of flat objects with the same keys.
  NamedTensors tensors;
};

}  // namespace espalier
