#include "core/api/internal/stored_runs.h"

#include <ATen/ATen.h>

#include "core/backend/tensor_transfer.h"
#include "core/pipeline/llm/embeddings.h"
#include "core/pipeline/llm/layer_codec.h"

namespace espalier::engine {

void require_same_model(const std::string& hash, const RunRecord& run) {
  const ModelIdentity current{.hash = hash};
  if (hash == run.model.hash || current.get_weights_hash() == run.model.hash) return;
  const bool has_same_weights = current.get_weights_hash() == run.model.get_weights_hash();
  throw InputError(
      "{} has changed since run {} was made from it, in its {}; restore it, or compress it again", run.model.name,
      run.id, has_same_weights ? "tokenizer, chat template, generation config or preprocessor" : "weights or config");
}

void require_weights(const RunRecord& run) {
  if (run.state != RunState::done) {
    throw InputError("run {} is {}, with {} of {} blocks; resume it first", run.id, to_string(run.state),
                     run.get_finished_block_count(), run.block_count);
  }
  if (!run.has_weights) throw InputError("run {} was stored without its weights; run its recipe again", run.id);
}

CompressedModel make_compressed_model(const Model& model, const Project& project, const RunRecord& run,
                                      const Backend& backend) {
  const auto load_weights = [stored_weights = StoredWeights(model, project, run), device = backend.device](
                                int block, const LinearGroupSpec& layout) {
    return stored_weights.load_group(block, layout, device);
  };
  return {load_weights, load_embedding_layer(model, project, run, kEmbeddingLabel),
          load_embedding_layer(model, project, run, kLmHeadLabel), run.plan};
}

std::string get_dtype_name(DataType type) {
  return std::string(c10::getDtypeNames(to_scalar_type(type)).first);
}

}  // namespace espalier::engine
