#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace espalier::test {

struct ModelShape {
  std::string dtype = "float32";  ///< Or "float16" or "bfloat16".
  int block_count = 2;
  int hidden_size = 64;
  int intermediate_size = 160;
  int num_heads = 4;
  int num_key_value_heads = 2;
  int context_length = 64;
  bool is_opt = false;   ///< OPT, without its biases and norm weights, instead of Llama.
  int expert_count = 0;  ///< If nonzero, Mixtral instead of Llama.
  int selected_expert_count = 2;
};

/// Saves a model with seeded random weights and a tokenizer that has one token for each byte. Returns `directory`.
std::filesystem::path save_random_model(const std::filesystem::path& directory, const ModelShape& shape = {});

/// Returns `length` bytes of seeded random words.
std::string make_random_text(std::size_t length, std::uint32_t seed);

}  // namespace espalier::test
