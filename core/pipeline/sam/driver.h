#pragma once

#include "core/models/sam/model.h"
#include "core/pipeline/llm/layer_codec.h"
#include "core/pipeline/sam/attention_solver.h"
#include "core/pipeline/sam/calibration.h"
#include "core/pipeline/sam/layer_solver.h"

/// Computes the statistics of a solved sublayer that the views display.
namespace espalier::sam {

void add_quantizer_statistics(const Backend& backend, const SolvedLayer& solved,
                              QuantizerStatistics& quantizer_statistics);

/// `tensors` are the reference model's.
void add_quantizer_statistics(const Sublayer& sublayer, const SolvedAttention& solved, const StateDict& tensors,
                              const AttentionStatistics& statistics, QuantizerStatistics& quantizer_statistics);

/// Quantizes the unfinished blocks of `run`, and writes each with its quantizer statistics.
void quantize_blocks(const Model& model, const Backend& backend, const ImageList& images,
                     const CalibrationStatistics& calibration, const Project& project, const RunRecord& run,
                     const AsyncBlockWriter::WriteCallback& write, const Job& job);

}  // namespace espalier::sam
