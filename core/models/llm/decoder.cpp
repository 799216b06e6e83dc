#include "core/models/llm/decoder.h"

#include <ATen/ATen.h>

#include "core/backend/tensor_transfer.h"
#include "core/models/llm/block_loader.h"

namespace espalier {

BlockState Embedding::operator()(const at::Tensor& token_ids, std::int64_t first_position) const {
  BlockState state;
  state[BlockState::kTokenIds] = token_ids.to(token_table.device());
  at::Tensor hidden_states = at::embedding(token_table, state[BlockState::kTokenIds]);
  if (projection) hidden_states = (*projection)(hidden_states);
  hidden_states = hidden_states.to(at::kFloat);
  if (scale != 1) hidden_states.mul_(scale);
  if (position_table.defined()) hidden_states.add_(position_table.narrow(0, first_position, token_ids.size(1)));
  if (norm) hidden_states = (*norm)(hidden_states, at::kFloat);
  if (keeps_embeddings) state[BlockState::kEmbeddings] = hidden_states.clone();
  state[BlockState::kHiddenStates] = stream_count > 1 ? hidden_states.repeat({1, 1, stream_count}) : hidden_states;
  return state;
}

at::Tensor Embedding::backward(const at::Tensor& token_ids, const at::Tensor& gradient) const {
  BlockState gradients{{gradient.unflatten(2, {stream_count, -1}).sum(2)}};
  if (norm) {
    BlockState state = Embedding{token_table, position_table, projection, scale}(token_ids);
    const auto normalize = [&](BlockState& traced) {
      traced[BlockState::kHiddenStates] = (*norm)(traced.get_hidden_states(), at::kFloat);
    };
    AutogradTrace(normalize, state).backward(gradients);
  }
  const at::Tensor scaled = gradients.get_hidden_states() * scale;
  return projection ? projection->backward(scaled) : scaled;
}

Embedding Decoder::load_embedding(const std::optional<CompressedLayer>& compressed) const {
  const ModelConfig& config = get_config();
  const ModuleNames& names = config.module_names;
  const ModuleLoader loader{model_, backend_, model_.get_prefix()};
  Embedding embedding{.token_table = load_embedding_weights(model_.get_embedding_name(), compressed),
                      .scale = config.embedding_scale,
                      .norm = loader.load_norm({names.embedding_norm}),
                      .stream_count = config.get_stream_count(),
                      .keeps_embeddings = config.per_layer_embedding.has_value()};
  if (!names.position_embedding.empty())
    embedding.position_table =
        loader.load_stacked({names.position_embedding + ".weight"}).slice(0, config.position_offset);
  if (!names.project_in.empty())
    embedding.projection.emplace(backend_, loader.load_stacked({names.project_in + ".weight"}));
  return embedding;
}

DecoderBlock Decoder::load_block(int block_index, const DecodeState* decode_state) const {
  return load_decoder_block(model_, backend_, block_index, sequence_length_, decode_state);
}

LmHead Decoder::load_lm_head(const std::optional<CompressedLayer>& compressed) const {
  const ModelConfig& config = get_config();
  const ModuleNames& names = config.module_names;
  const ModuleLoader loader{model_, backend_, model_.get_prefix()};
  const auto normalize =
      [norm = loader.load_norm({names.final_norm}),
       mixer = config.stream_mixer.transform([&](const auto& spec) { return loader.load_gated_residual(spec); }),
       dtype = backend_.compute_dtype](const at::Tensor& hidden_states) {
        if (at::Tensor write_gates; mixer) return mixer->read_streams(hidden_states, write_gates);
        return norm ? (*norm)(hidden_states, hidden_states.requires_grad() ? at::kFloat : dtype) : hidden_states;
      };
  LmHead lm_head{.normalize = normalize,
                 .output = {backend_, load_embedding_weights(model_.get_lm_head_name(), compressed)},
                 .logit_scale = config.logit_scale,
                 .logit_softcap = config.logit_softcap};
  if (!names.project_out.empty())
    lm_head.projection.emplace(backend_, loader.load_stacked({names.project_out + ".weight"}));
  return lm_head;
}

at::Tensor Decoder::load_embedding_weights(const std::string& module_name,
                                           const std::optional<CompressedLayer>& compressed) const {
  if (!compressed) return ModuleLoader{model_, backend_}.load_stacked({module_name + ".weight"});
  const at::Tensor weights = to_tensor(decode_weight(*compressed));
  model_.get_checkpoint().require_unchanged();
  return copy_to_device(weights, backend_.device);
}

}  // namespace espalier
