// Prints a model's logits for the given token ids as JSON, for the checks against transformers: those of one forward
// pass and those of incremental decoding. Also prints the gradient of the mean loss with respect to the first block's
// input.

#include <ATen/ATen.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "core/backend/allocator.h"
#include "core/models/llm/generation.h"

namespace espalier {
namespace {

nlohmann::json to_json_rows(const at::Tensor& matrix) {
  nlohmann::json rows;
  for (const at::Tensor& row : matrix.cpu().contiguous().unbind())
    rows.push_back(std::vector(row.const_data_ptr<float>(), row.const_data_ptr<float>() + row.numel()));
  return rows;
}

at::Tensor decode_incrementally(const Decoder& decoder, const at::Tensor& token_ids) {
  IncrementalDecoder incremental_decoder(
      decoder, decoder.load_embedding(),
      [&](int index, const DecodeState* state) { return decoder.load_block(index, state); }, decoder.load_lm_head());
  incremental_decoder.reset_state(token_ids.size(1));
  std::vector<at::Tensor> logits;
  for (const at::Tensor& token_id : token_ids.split(1, 1)) {
    incremental_decoder.decode_step(token_id);
    logits.push_back(incremental_decoder.compute_logits());
  }
  return at::cat(logits);
}

nlohmann::json run_model(const Decoder& decoder, const at::Tensor& token_ids) {
  const int block_count = decoder.get_config().get_block_count();
  std::vector states{decoder.load_embedding()(token_ids)};
  for (int index = 0; index < block_count; ++index)
    decoder.load_block(index).forward(states.emplace_back(states.back().clone()));

  at::Tensor logits;
  const auto compute_loss_gradient = [&](const at::Tensor& all_logits) {
    logits = all_logits;
    const at::Tensor targets = token_ids[0].slice(0, 1).to(logits.device(), at::kLong);
    const at::Tensor gradient = logits.slice(0, 0, -1).softmax(1) - at::one_hot(targets, logits.size(1));
    return at::constant_pad_nd(gradient / targets.numel(), {0, 0, 0, 1});
  };
  BlockState gradient{
      {backpropagate(decoder.load_lm_head(), states.back().get_hidden_states()[0], compute_loss_gradient)
           .unsqueeze(0)}};
  for (int index = block_count; index-- > 0;)
    backpropagate(decoder.load_block(index), states[index], gradient, [](const auto&...) {});
  return {{"logits", to_json_rows(logits)},
          {"decoded_logits", to_json_rows(decode_incrementally(decoder, token_ids))},
          {"gradient", to_json_rows(gradient.get_hidden_states()[0])}};
}

}  // namespace
}  // namespace espalier

int main(int argc, char** argv) try {
  using namespace espalier;
  if (argc < 4) throw InputError("usage: print-logits DEVICE MODEL_DIRECTORY ID...");
  std::vector<int> ids;
  for (int i = 3; i < argc; ++i) ids.push_back(std::stoi(argv[i]));

  const Backend backend = select_backend(argv[1]).with_compute_dtype(at::kFloat);
  const AllocatorGuard allocator_guard(backend);
  const at::NoTF32Guard full_precision;
  const Model model(argv[2]);
  std::cout << run_model(Decoder(model, backend, std::ssize(ids)), at::tensor(ids, at::kInt).unsqueeze(0)) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
