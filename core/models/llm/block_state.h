#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <functional>
#include <utility>

namespace espalier {

/// The tensors of a chunk of sequences at one point of the forward pass, or the gradients with respect to them. Most
/// are [sequences, tokens, features], and those that a model does not need are undefined.
struct BlockState {
  enum Slot : std::size_t {
    kHiddenStates,  ///< The fp32 residual streams: the only tensor that is modified in place.
    kActivations,   ///< The current linear group's input and, once that has run, its output.

    // These exist only within a sublayer, or two parallel ones.
    kSideProjection,  ///< The output of the uncompressed linear layers that read the sublayer's input.
    kWriteGates,
    kExpertIndices,  ///< i64 [tokens of all sequences, selected experts].
    kExpertWeights,  ///< fp32, of the same shape.
    kParallelInput,
    kParallelOutput,

    // These are written once, and read by later blocks.
    kTokenIds,
    kEmbeddings,
    kSlidingKeys,
    kSlidingValues,
    kGlobalKeys,
    kGlobalValues,
    kSlotCount
  };

  std::array<at::Tensor, kSlotCount> tensors;

  auto& operator[](this auto& self, std::size_t slot) { return self.tensors[slot]; }
  /// Removes the tensor from the state.
  at::Tensor take_tensor(Slot slot) { return std::exchange(tensors[slot], {}); }
  const at::Tensor& get_hidden_states() const { return tensors[kHiddenStates]; }

  /// Applies `function` to each defined tensor.
  BlockState transform(const auto& function) const {
    BlockState result;
    for (std::size_t slot = 0; slot < kSlotCount; ++slot) {
      if (tensors[slot].defined()) result[slot] = function(tensors[slot]);
    }
    return result;
  }
  BlockState to(at::Device device) const {
    return transform([&](const at::Tensor& tensor) { return tensor.to(device); });
  }
  /// A copy that a forward pass can modify. It shares all tensors but the hidden states.
  BlockState clone() const {
    BlockState copy = *this;
    copy[kHiddenStates] = get_hidden_states().clone(at::MemoryFormat::Contiguous);
    return copy;
  }
};

/// A step of the forward pass. It replaces tensors instead of modifying them, so that autograd can trace it.
using StateFunction = std::function<void(BlockState&)>;

/// The progress of incremental decoding, which all sublayers of a model share. Each keeps its own cache.
struct DecodeState {
  std::int64_t capacity = 0;  ///< The maximum sequence length.
  std::int64_t position = 0;  ///< Of the token being decoded. At 0, sublayers discard their caches.
};

}  // namespace espalier
