#include <fmt/ranges.h>

#include <ranges>

#include "core/export/gguf_tensors.h"
#include "core/export/imported_model.h"
#include "core/io/native_layer.h"
#include "core/io/source_quantization.h"

namespace espalier {
namespace {

Permutation invert_permutation(const Permutation& order) {
  Permutation inverse(order.size());
  for (const auto& [index, source] : std::views::enumerate(order)) inverse[source] = index;
  return inverse;
}

/// `data` is one matrix, of floats or of blocks of `format`.
ImportedLayer make_gguf_layer(const TensorView& data, const WeightFormat* format, std::int64_t column_count,
                              const GgufMatrix& matrix) {
  const auto restore_order = [rows = invert_permutation(matrix.row_order),
                              columns = invert_permutation(matrix.column_order)](const TensorView& tensor) {
    return permute_segments(permute_segments(tensor, rows), columns, tensor.shape.at(0));
  };
  if (format == nullptr) return {.load = [=] { return NamedTensors{{stored::kValues, restore_order(data)}}; }};

  const QuantScheme scheme = make_format_scheme(*format, {});
  const auto unpack = [=](const TensorView& blocks) {
    return native::unpack_matrix(*format, {{native::kCodes, blocks}}, column_count);
  };
  if (column_count / std::max<std::int64_t>(1, std::ssize(matrix.column_order)) % format->block_size == 0)
    return {scheme, [=] { return unpack(restore_order(data)); }};

  // Restoring the column order splits the blocks, so the layer keeps only its values.
  const CompressedLayer layer{.weight = {DataType::f32, {data.shape.at(0), column_count}},
                              .quant_scheme = scheme,
                              .load = [=] { return unpack(data); }};
  return {.load = [=] { return NamedTensors{{stored::kValues, restore_order(decode_weight(layer))}}; }};
}

std::string get_layer_key(const std::string& tensor_name, const std::string& module) {
  if (tensor_name == "token_embd.weight") return kEmbeddingLabel;
  return tensor_name == "output.weight" ? kLmHeadLabel : module;
}

void add_gguf_matrix(const gguf::FileTensor& tensor, const GgufMatrix& matrix, const std::string& name,
                     ImportedModel& model) {
  for (const auto& [index, module] : std::views::enumerate(matrix.modules)) {
    const TensorView data = tensor.data.shape.size() == 3 ? select_slice(tensor.data, index) : tensor.data;
    model.layers[get_layer_key(name, module)] =
        make_gguf_layer(data, tensor.info.format, tensor.info.shape.back(), matrix);
  }
}

}  // namespace

ImportedModel read_gguf_import(const Model& reference, const std::filesystem::path& file) {
  const auto mapped_file = std::make_shared<const MappedFile>(file);
  std::map<std::string, gguf::FileTensor> tensors = gguf::read_tensors(mapped_file);
  if (reference.get_config().family.gguf_architecture.empty())
    throw InputError("llama.cpp has no architecture for the {} family", reference.get_config().family.name);
  const CompressedLayers no_layers;
  GgufTensors expected;
  plan_gguf_tensors(reference, no_layers, expected);
  if (!expected.matrices.contains("output.weight")) {
    // llama.cpp uses the embedding as lm_head, unless the file has both.
    tensors.try_emplace("output.weight", tensors["token_embd.weight"]);
    expected.matrices["output.weight"] = expected.matrices.at("token_embd.weight");
    expected.infos.push_back({"output.weight", expected.infos.front().shape});
    expected.data.push_back(expected.data.front());
  }

  ImportedModel model{.byte_count = std::ssize(mapped_file->get_text())};
  for (const auto& [info, planned] : std::views::zip(expected.infos, expected.data)) {
    const auto entry = tensors.extract(info.name);
    if (!entry || entry.mapped().data.bytes.empty())
      throw InputError("it lacks the tensor {} of the reference model", info.name);
    const gguf::FileTensor& tensor = entry.mapped();
    const bool is_matrix = expected.matrices.contains(info.name);
    if (is_matrix && tensor.info.shape != info.shape)
      throw InputError("its tensor {} has the shape {}, and the reference model's has {}", info.name, tensor.info.shape,
                       info.shape);
    if (tensor.info.format == nullptr) {
      const TensorView expected_values = planned.produce().begin()->second;
      if (!is_matrix || !info.name.starts_with("blk.")) require_same_values(info.name, tensor.data, expected_values);
      if (has_same_values(tensor.data, expected_values)) continue;
    }
    if (!is_matrix) throw InputError("it quantizes {}, which is neither a linear layer nor the embedding", info.name);
    add_gguf_matrix(tensor, expected.matrices.at(info.name), info.name, model);
  }
  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with("rope_"); });
  if (!tensors.empty()) throw InputError("the reference model lacks its tensor {:.80}", tensors.begin()->first);
  return model;
}

}  // namespace espalier
