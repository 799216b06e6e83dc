#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/common/tensor_view.h"

/// An archive replaces private calibration tokens with 32-bit hashes of disjoint token blocks, which let an evaluation
/// detect overlap with the calibration text. The hashes are too short, and share no tokens, to recover the text.
namespace espalier {

/// The name of the run artifact that holds the tensor "hashes".
inline constexpr const char* kCalibrationHashesArtifact = "calibration-hashes";
inline constexpr std::size_t kHashBlockSize = 16;

/// 64-bit XXH3.
std::uint64_t hash_tokens(std::span<const std::int32_t> tokens);

/// Maps i32 [sequence_count, sequence_length] to sorted i32 [block_count]: the low 32 bits of each `hash_tokens`.
TensorView hash_token_blocks(const TensorView& sequences);

}  // namespace espalier
