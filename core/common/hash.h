#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace espalier {

/// 64-bit XXH3, in hexadecimal.
std::string compute_hash(std::span<const std::byte> bytes);
inline std::string compute_hash(std::string_view text) {
  return compute_hash(std::as_bytes(std::span(text)));
}
/// The same hash, computed in 8 MiB chunks so that `on_chunk_hashed` can release memory-mapped pages.
std::string compute_hash(std::span<const std::byte> bytes,
                         const std::function<void(std::span<const std::byte>)>& on_chunk_hashed);

}  // namespace espalier
