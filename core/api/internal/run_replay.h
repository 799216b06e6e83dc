#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "core/api/layer_preview.h"
#include "core/models/llm/block_state.h"
#include "core/pipeline/llm/layer_plan.h"
#include "core/solvers/hessian.h"

namespace espalier {

/// Checkpoints of all calibration sequences' hidden states at the inputs of some blocks, within a memory budget.
/// Eviction keeps more checkpoints near the most recently inserted block.
class ActivationCheckpoints {
 public:
  using HiddenStates = std::vector<BlockState>;

  /// Stores checkpoints on `device` if several of `checkpoint_bytes` fit there, and otherwise on the host.
  ActivationCheckpoints(at::Device device, std::int64_t checkpoint_bytes);

  at::Device get_device() const { return device_; }

  /// The last block up to `block` that has a checkpoint, or -1.
  int find_nearest(int block) const;
  const HiddenStates& at(int block) const { return checkpoints_.at(block); }
  /// May evict another checkpoint, never the inserted one.
  void insert(int block, HiddenStates hidden_states);

 private:
  at::Device device_;
  std::size_t capacity_;
  std::map<int, HiddenStates> checkpoints_;
};

}  // namespace espalier

namespace espalier::engine {

/// A stored run and its model. Shared ownership keeps it alive after the replay, while one of its layers is open.
struct ReplayContext {
  Model model;
  Project project;
  RunRecord record;
  Backend backend;       ///< Has no stop token; `make_backend` adds each job's.
  at::Tensor sequences;  ///< The calibration tokens.

  Backend make_backend(const Job& job) const { return {backend.device, backend.compute_dtype, job.stop_token}; }
};

struct LayerProblem::State {
  std::shared_ptr<const ReplayContext> run;
  LayerRecord record;
  PlannedLayer planned;
  BlockSpec::ProjectionLocation location;
  SolverProblem problem;  ///< Restricted to this layer's rows.
  Objective objective;
  at::Tensor inverse_diagonal;
  at::Tensor output_second_moment;
};

}  // namespace espalier::engine
