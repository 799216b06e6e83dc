#include "core/common/token_hashes.h"

#include <xxhash.h>

#include <algorithm>
#include <ranges>
#include <vector>

namespace espalier {

std::uint64_t hash_tokens(std::span<const std::int32_t> tokens) {
  return XXH3_64bits(tokens.data(), tokens.size_bytes());
}

TensorView hash_token_blocks(const TensorView& sequences) {
  std::vector<std::int32_t> hashes;
  for (const auto sequence : sequences.as_span<std::int32_t>() | std::views::chunk(sequences.shape.at(1))) {
    for (const auto block : sequence | std::views::chunk(kHashBlockSize)) {
      if (block.size() == kHashBlockSize) hashes.push_back(static_cast<std::int32_t>(hash_tokens(block)));
    }
  }
  std::ranges::sort(hashes);
  TensorView tensor{.type = DataType::i32, .shape = {std::ssize(hashes)}};
  std::ranges::copy(std::as_bytes(std::span(hashes)), allocate_storage(tensor).begin());
  return tensor;
}

}  // namespace espalier
