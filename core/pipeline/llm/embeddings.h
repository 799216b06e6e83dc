#pragma once

#include <optional>

#include "core/models/llm/decoder.h"
#include "core/project/statistics_cache.h"

/// The quantized embedding and lm_head. They are solved before the blocks, and stored as run artifacts.
namespace espalier {

/// Whether a solver processes a table with `config`. A q8_0 table is instead rounded whenever it is loaded.
bool is_solved_embedding(const LayerConfig& config);

/// Solves and stores the tables that `run` lacks. `fisher` may be unset for RTN. The token counts are calibration's.
void solve_embeddings(const Decoder& decoder, const std::optional<StatisticsCache>& fisher, std::int64_t token_count,
                      double distinct_fraction, const Project& project, const RunRecord& run, const Job& job);

/// `label` is `kEmbeddingLabel` or `kLmHeadLabel`. Unset if the table is unquantized. Holds a reference to `model`.
std::optional<CompressedLayer> load_embedding_layer(const Model& model, const Project& project, const RunRecord& run,
                                                    const std::string& label);

/// The embedding on which the blocks are calibrated: the compressed one if it is solved, else unset.
std::optional<CompressedLayer> load_calibration_embedding(const Model& model, const Project& project,
                                                          const RunRecord& run);

}  // namespace espalier
