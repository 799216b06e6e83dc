#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

namespace espalier::test {

/// Independent of the product's safetensors writer, so that the two cannot share a bug.
inline void save_safetensors(const std::filesystem::path& path, const std::map<std::string, at::Tensor>& tensors) {
  nlohmann::json header;
  std::size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const char* type = tensor.scalar_type() == at::kFloat ? "F32" : tensor.scalar_type() == at::kHalf ? "F16" : "BF16";
    header[name] = {
        {"dtype", type}, {"shape", tensor.sizes().vec()}, {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const std::uint64_t length = text.size();
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof length) << text;
  for (const auto& [name, tensor] : tensors) {
    file.write(static_cast<const char*>(tensor.contiguous().const_data_ptr()),
               static_cast<std::streamsize>(tensor.nbytes()));
  }
}

}  // namespace espalier::test
