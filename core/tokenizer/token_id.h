#pragma once

#include <cstdint>

namespace espalier {

using TokenId = std::int32_t;

}  // namespace espalier
