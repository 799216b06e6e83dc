#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace espalier::sam {

/// A model's tensors in host memory, by transformers name. A quantized model has extra tensors next to each weight.
using StateDict = std::map<std::string, at::Tensor>;

/// Returns an fp32 copy, or an undefined tensor if `name` is absent. Copies because BLAS rounding depends on alignment.
inline at::Tensor find_tensor(const StateDict& tensors, const std::string& name, at::Device device = at::kCPU) {
  const auto found = tensors.find(name);
  return found == tensors.end() ? at::Tensor()
                                : found->second.to(device, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
}

/// Does nothing if `tensor` is undefined.
inline void put_tensor(StateDict& tensors, const std::string& name, const at::Tensor& tensor) {
  if (tensor.defined()) tensors[name] = tensor.detach().cpu().contiguous();
}

}  // namespace espalier::sam
