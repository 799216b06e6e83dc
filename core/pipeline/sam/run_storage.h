#pragma once

#include "core/models/sam/model.h"
#include "core/pipeline/llm/layer_codec.h"
#include "core/pipeline/sam/layer_solver.h"

/// Converts between solved sublayers and the tensors that a project stores.
namespace espalier::sam {

std::vector<EncodedLayer> encode_sublayer(const Backend& backend, const Sublayer& sublayer,
                                          const SolvedSublayer& solved, const Recipe& recipe);

/// The checkpoint's tensors, with the large fp32 tensors that are never quantized rounded to fp16, so that the packed
/// export is exactly the model that was evaluated.
StateDict load_initial_tensors(const Model& model);

/// Replaces the weights in `tensors` with the finished layers of `run`, and adds their codes, scales and zero points.
void load_finished_layers(const Project& project, const RunRecord& run, StateDict& tensors);

/// `load_initial_tensors` followed by `load_finished_layers`.
StateDict load_run_tensors(const Model& model, const Project& project, const RunRecord& run);

/// Tensors with the names and shapes of a run of `recipe`, and arbitrary values. Used to compute export sizes.
StateDict make_placeholder_tensors(const Model& model, const Recipe& recipe);

}  // namespace espalier::sam
