#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/io/safetensors.h"

namespace espalier::test {

template <typename Element>
std::string to_raw_bytes(const std::vector<Element>& elements) {
  return {reinterpret_cast<const char*>(elements.data()), elements.size() * sizeof(Element)};
}

template <typename Element>
TensorView make_tensor(DataType type, std::vector<std::int64_t> shape, const std::vector<Element>& elements) {
  TensorView tensor{.type = type, .shape = std::move(shape)};
  std::ranges::copy(std::as_bytes(std::span(elements)), allocate_storage(tensor).begin());
  return tensor;
}

inline TensorView make_float_tensor(const std::vector<float>& elements) {
  return make_tensor(DataType::f32, {static_cast<std::int64_t>(elements.size())}, elements);
}

template <typename Element = float>
std::vector<Element> get_elements(const TensorView& tensor) {
  return {tensor.as_span<Element>().begin(), tensor.as_span<Element>().end()};
}

inline std::string serialize_safetensors(const NamedTensors& tensors) {
  std::vector<std::string> names;
  NamedLayouts layouts;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    names.push_back(name);
    layouts[name] = get_layout(tensor);
    data += to_raw_bytes(get_elements<char>(tensor));
  }
  return make_safetensors_header(layouts, names) + data;
}

}  // namespace espalier::test
