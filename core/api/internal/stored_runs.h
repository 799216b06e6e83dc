#pragma once

#include <torch/headeronly/version.h>

#include "core/api/engine.h"
#include "core/api/internal/run_tokens.h"
#include "core/evaluation/perplexity.h"
#include "core/io/checkpoint.h"
#include "core/pipeline/llm/layer_codec.h"

namespace espalier::engine {

inline constexpr const char* kVersions = "Espalier " ESPALIER_VERSION ", LibTorch " TORCH_VERSION;

std::string get_dtype_name(DataType type);

/// Throws InputError if `hash`, the model's current hash, differs from the one stored in `run`.
void require_same_model(const std::string& hash, const RunRecord& run);
/// Throws InputError if `run` is unfinished or its weights were discarded.
void require_weights(const RunRecord& run);

CompressedModel make_compressed_model(const Model& model, const Project& project, const RunRecord& run,
                                      const Backend& backend);

}  // namespace espalier::engine
