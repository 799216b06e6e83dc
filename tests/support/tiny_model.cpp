#include "tests/support/tiny_model.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "tests/support/save_safetensors.h"

namespace espalier::test {
namespace {

constexpr int kVocabSize = 256;

/// Byte-level BPE maps printable bytes to themselves, and the others to code points from U+0100.
nlohmann::json make_byte_tokenizer() {
  nlohmann::json vocabulary;
  int next_code_point = 256;
  for (int byte = 0; byte < kVocabSize; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    const std::string escaped = fmt::format(R"("\u{:04x}")", printable ? byte : next_code_point++);
    vocabulary[nlohmann::json::parse(escaped).get<std::string>()] = byte;
  }
  return {{"pre_tokenizer", {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", true}}},
          {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", nlohmann::json::array()}}}};
}

}  // namespace

std::filesystem::path save_random_model(const std::filesystem::path& directory, const ModelShape& shape) {
  const at::ScalarType type = shape.dtype == "float32"   ? at::kFloat
                              : shape.dtype == "float16" ? at::kHalf
                                                         : at::kBFloat16;
  const at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(1);
  // Rows are overlapping views of one random vector, which is much faster for a benchmark's billions of weights.
  const auto make_matrix = [&](std::int64_t rows, std::int64_t columns) {
    const std::int64_t stride = std::min<std::int64_t>(columns, 257);
    return at::randn({rows * stride + columns}, generator)
        .div_(std::sqrt(columns))
        .to(type)
        .as_strided({rows, columns}, {stride, 1});
  };
  // Channel scales vary, as in a real model, so that calibration affects the result.
  const auto make_norm_weight = [&] { return at::randn({shape.hidden_size}, generator).div_(2).exp_().to(type); };

  const int key_rows = shape.hidden_size / shape.num_heads * shape.num_key_value_heads;
  const std::string prefix = shape.is_opt ? "model.decoder." : "model.";
  std::map<std::string, at::Tensor> tensors{
      {prefix + "embed_tokens.weight", make_matrix(kVocabSize, shape.hidden_size)},
      {"lm_head.weight", make_matrix(kVocabSize, shape.hidden_size)}};
  tensors[prefix + (shape.is_opt ? "embed_positions.weight" : "norm.weight")] =
      shape.is_opt ? make_matrix(shape.context_length + 2, shape.hidden_size) : make_norm_weight();
  for (int block = 0; block < shape.block_count; ++block) {
    const auto add = [&](std::string_view module, const at::Tensor& weight) {
      tensors[fmt::format("{}layers.{}.{}.weight", prefix, block, module)] = weight;
    };
    add("self_attn.q_proj", make_matrix(shape.hidden_size, shape.hidden_size));
    add("self_attn.k_proj", make_matrix(key_rows, shape.hidden_size));
    add("self_attn.v_proj", make_matrix(key_rows, shape.hidden_size));
    add(shape.is_opt ? "self_attn.out_proj" : "self_attn.o_proj", make_matrix(shape.hidden_size, shape.hidden_size));
    if (shape.expert_count == 0) {
      add(shape.is_opt ? "fc1" : "mlp.up_proj", make_matrix(shape.intermediate_size, shape.hidden_size));
      add(shape.is_opt ? "fc2" : "mlp.down_proj", make_matrix(shape.hidden_size, shape.intermediate_size));
      if (shape.is_opt) continue;
      add("mlp.gate_proj", make_matrix(shape.intermediate_size, shape.hidden_size));
    } else {
      add("block_sparse_moe.gate", make_matrix(shape.expert_count, shape.hidden_size));
    }
    for (int expert = 0; expert < shape.expert_count; ++expert) {
      const std::string module = fmt::format("block_sparse_moe.experts.{}.", expert);
      add(module + "w1", make_matrix(shape.intermediate_size, shape.hidden_size));
      add(module + "w2", make_matrix(shape.hidden_size, shape.intermediate_size));
      add(module + "w3", make_matrix(shape.intermediate_size, shape.hidden_size));
    }
    add("input_layernorm", make_norm_weight());
    add("post_attention_layernorm", make_norm_weight());
  }

  std::filesystem::create_directories(directory);
  save_safetensors(directory / "model.safetensors", tensors);
  std::ofstream(directory / "tokenizer.json") << make_byte_tokenizer();
  std::ofstream(directory / "config.json")
      << nlohmann::json{{"model_type", shape.is_opt             ? "opt"
                                       : shape.expert_count > 0 ? "mixtral"
                                                                : "llama"},
                        {"num_local_experts", shape.expert_count},
                        {"num_experts_per_tok", shape.selected_expert_count},
                        {"enable_bias", false},
                        {"layer_norm_elementwise_affine", false},
                        {"dtype", shape.dtype},
                        {"vocab_size", kVocabSize},
                        {"num_hidden_layers", shape.block_count},
                        {"hidden_size", shape.hidden_size},
                        {shape.is_opt ? "ffn_dim" : "intermediate_size", shape.intermediate_size},
                        {"num_attention_heads", shape.num_heads},
                        {"num_key_value_heads", shape.num_key_value_heads},
                        {"max_position_embeddings", shape.context_length}};
  return directory;
}

std::string make_random_text(std::size_t length, std::uint32_t seed) {
  std::mt19937 generator(seed);
  std::string text(length, ' ');
  for (char& character : text) {
    if (generator() % 6 != 0) character = static_cast<char>('a' + generator() % 26);
  }
  return text;
}

}  // namespace espalier::test
