#include "core/common/hash.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <memory>

namespace espalier {
namespace {

constexpr std::size_t kChunkBytes = std::size_t{8} << 20;

std::string to_hex(XXH64_hash_t hash) {
  return fmt::format("{:016x}", hash);
}

}  // namespace

std::string compute_hash(std::span<const std::byte> bytes) {
  return to_hex(XXH3_64bits(bytes.data(), bytes.size()));
}

std::string compute_hash(std::span<const std::byte> bytes,
                         const std::function<void(std::span<const std::byte>)>& on_chunk_hashed) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(), XXH3_freeState);
  XXH3_64bits_reset(state.get());
  for (std::size_t offset = 0; offset < bytes.size(); offset += kChunkBytes) {
    const auto chunk = bytes.subspan(offset, std::min(kChunkBytes, bytes.size() - offset));
    XXH3_64bits_update(state.get(), chunk.data(), chunk.size());
    on_chunk_hashed(chunk);
  }
  return to_hex(XXH3_64bits_digest(state.get()));
}

}  // namespace espalier
