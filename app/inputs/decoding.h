#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "core/common/job.h"

namespace espalier::inputs {

bool is_gzip(std::string_view bytes);

struct GzipOutput {
  std::string bytes;
  bool is_complete = false;
};

/// Decompresses until the input ends or the output exceeds `max_bytes`. Throws InputError on corrupt data.
GzipOutput decompress_gzip(std::string_view compressed, std::size_t max_bytes, const std::string& file_name,
                           const Job& job);

/// Converts `bytes`, which are UTF-8 or start with a byte-order mark, to UTF-8. `file_name` is for error messages.
std::string decode_text(std::string_view bytes, const std::string& file_name, const Job& job);

}  // namespace espalier::inputs
