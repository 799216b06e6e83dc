#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

#include "core/backend/tensor_transfer.h"
#include "core/models/llm/decoder.h"
#include "core/pipeline/llm/memory_plan.h"
#include "core/solvers/problem.h"

namespace espalier {

/// One chunk at the input of a linear group.
struct GroupInputs {
  BlockState state;
  /// The state's activations, in memory that stays valid until the next group. They may be on the host.
  at::Tensor stored_activations;

  const at::Tensor& get_activations() const { return state[BlockState::kActivations]; }
};

/// Caches the calibration activations at the input of one linear group. After that group is solved they are propagated
/// through its compressed weights to the next group, so the model needs only one forward pass.
class ActivationCache {
 public:
  /// Each chunk is i32 [sequences, sequence_length]. `compressed_embedding` replaces the checkpoint's.
  ActivationCache(const Decoder& decoder, const std::vector<at::Tensor>& chunks, const MemoryPlan& memory_plan,
                  const std::optional<CompressedLayer>& compressed_embedding = {});

  /// Propagates chunk `chunk_index` through the previous group and returns the inputs of `group`. For an output group,
  /// they lack the hidden states unless `with_hidden_states` is set.
  GroupInputs compute_inputs(const LinearGroup& group, std::size_t chunk_index, bool with_hidden_states = false);
  /// Sets the solved group that the next `compute_inputs` applies to each chunk.
  void set_previous_group(const LinearGroup& group) { previous_group_ = group; }

 private:
  void store_state(std::size_t chunk_index, const BlockState& state);

  ChunkStore states_;  ///< One entry per chunk and slot, other than the activations.
  ChunkStore inputs_;
  std::optional<LinearGroup> previous_group_;
};

/// The fraction of 8-grams in `sequences`, i32 [count, sequence_length] on the host, that are distinct. Repeated text
/// gives repeated activations, which add no independent samples to a covariance.
double compute_distinct_fraction(const at::Tensor& sequences);

/// Accumulates one linear group's calibration statistics, chunk by chunk, into problems whose `layers` are unset.
class GroupCalibrator {
 public:
  virtual ~GroupCalibrator() = default;

  /// `reference` is the reference model's inputs, which `refined` needs, or null.
  virtual void add_chunk(const GroupInputs& compressed, const GroupInputs* reference) = 0;
  /// Returns the problem of one expert, and may be called concurrently. Without experts, call it once, with 0.
  virtual SolverProblem make_problem(int expert_index) = 0;
};

/// `group` has the original weights. `distinct_fraction` is `compute_distinct_fraction` of the calibration tokens.
std::unique_ptr<GroupCalibrator> make_calibrator(const Backend& backend, const LinearGroup& group,
                                                 double distinct_fraction);

}  // namespace espalier
