#include "core/io/compressed_layer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <string_view>
#include <vector>

#include "core/common/numbers.h"
#include "core/config/runtime.h"
#include "core/formats/float_types.h"
#include "core/formats/packing.h"
#include "core/io/native_layer.h"

namespace espalier {
namespace {

void dequantize_matrix(const CompressedLayer& layer, const NamedTensors& tensors, std::span<std::byte> matrix) {
  const WeightFormat& format = layer.quant_scheme->get_format();
  const QuantizedMatrix quantized(format, tensors, layer.get_row_count(), layer.get_column_count(), layer.module);
  std::vector<float> values(layer.get_column_count());
  for (std::int64_t row = 0; row < layer.get_row_count(); ++row) {
    dequantize_row(format, quantized.get_row(row), 0, values);
    convert_from_f32(values, layer.weight.type, &matrix[row * values.size() * get_element_size(layer.weight.type)]);
  }
}

NamedTensors round_matrix(const TensorView& matrix, const WeightFormat& format) {
  const std::int64_t row_count = matrix.shape.at(0);
  const std::int64_t block_count = matrix.shape.at(1) / format.block_size;
  TensorView codes{.type = DataType::u8, .shape = matrix.shape};
  TensorView scales{.type = DataType::f16, .shape = {row_count, block_count}};
  auto* const code_data = reinterpret_cast<std::uint8_t*>(allocate_storage(codes).data());
  auto* const scale_data = reinterpret_cast<Half*>(allocate_storage(scales).data());
  std::vector<float> values(matrix.shape.at(1));
  for (std::int64_t row = 0; row < row_count; ++row) {
    convert_to_f32(matrix.type, &matrix.bytes[row * values.size() * get_element_size(matrix.type)], values);
    format.round_row(values, code_data + row * values.size(), scale_data + row * block_count);
  }
  return {{stored::kCodes, codes},
          {stored::kScales, scales},
          {stored::kZeros, make_full_u8(scales.shape, 1 << (format.code_bits - 1))}};
}

constexpr const char* kDtypeSuffix = ".dtype";
constexpr const char* kShapeSuffix = ".shape";
constexpr const char* kTransposedSuffix = ".transposed";
constexpr const char* kMaskSuffix = ".bitmask";
constexpr const char* kRowOffsetsSuffix = ".row_offsets";
constexpr const char* kValuesSuffix = ".compressed";
constexpr const char* kBitsSuffix = ".bits";
constexpr const char* kFormatSuffix = ".format";
constexpr const char* kScalesSuffix = ".scales";
constexpr const char* kZerosSuffix = ".zeros";
constexpr std::size_t kMaxWeightCount = std::size_t{1} << 40;

NamedTensors pack_layer(const CompressedLayer& layer) {
  NamedTensors packed;
  const auto add = [&](const char* suffix, TensorView tensor) { packed[layer.module + suffix] = std::move(tensor); };
  add(kDtypeSuffix, {.type = layer.weight.type, .shape = {0}});
  add(kShapeSuffix, make_i64_tensor(layer.is_transposed ? std::vector{layer.get_row_count(), layer.get_column_count()}
                                                        : layer.weight.shape));
  if (layer.is_transposed) add(kTransposedSuffix, {.type = DataType::u8, .shape = {0}});
  if (layer.has_levels()) {
    const WeightFormat& format = layer.quant_scheme->get_format();
    add(kFormatSuffix, {DataType::u8, {std::ssize(format.name)}, std::as_bytes(std::span(format.name))});
    for (const auto& [suffix, tensor] : native::pack_matrix(format, layer.load_quantized()))
      add(suffix.c_str(), tensor);
    return packed;
  }
  const NamedTensors stored_tensors = layer.load_validated();
  if (layer.kept_count) {
    add(kMaskSuffix, stored_tensors.at(stored::kMask));
    add(kRowOffsetsSuffix, make_i64_tensor(compute_row_offsets(stored_tensors.at(stored::kMask))));
  }
  if (!layer.quant_scheme) {
    add(kValuesSuffix, stored_tensors.at(stored::kValues));
    return packed;
  }
  const int bits = layer.quant_scheme->bits;
  const TensorView& codes = stored_tensors.at(stored::kCodes);
  add(kBitsSuffix, make_i64_tensor({bits}));
  add(kValuesSuffix,
      pack_bitstream(layer.kept_count ? gather_kept(codes, stored_tensors.at(stored::kMask)) : codes, bits));
  add(kScalesSuffix, stored_tensors.at(stored::kScales));
  if (!layer.quant_scheme->symmetric) add(kZerosSuffix, pack_bitstream(stored_tensors.at(stored::kZeros), bits));
  return packed;
}

/// A pruned weight's code is its group's zero point.
TensorView unpack_kept_codes(const CompressedLayer& layer, const TensorView& packed_codes, const TensorView& mask,
                             const TensorView& zeros) {
  return make_tensor({DataType::u8, {layer.get_row_count(), layer.get_column_count()}},
                     [&](std::span<std::byte> codes) {
                       const std::int64_t group_size = layer.get_group_size();
                       std::byte* group = codes.data();
                       for (const std::byte zero : zeros.bytes) group = std::fill_n(group, group_size, zero);
                       scatter_kept(unpack_bitstream(packed_codes, layer.quant_scheme->bits, {*layer.kept_count}), mask,
                                    layer.get_column_count(), codes);
                     });
}

/// `get_tensor` returns one of the layer's packed tensors by name suffix.
NamedTensors unpack_layer(const CompressedLayer& layer, const std::function<TensorView(const char*)>& get_tensor) {
  NamedTensors tensors;
  if (layer.has_levels()) {
    const WeightFormat& format = layer.quant_scheme->get_format();
    for (const auto& [suffix, layout] : native::get_layouts(format, layer.get_row_count(), layer.get_column_count()))
      tensors[suffix] = get_tensor(suffix.c_str());
    return native::unpack_matrix(format, tensors, layer.get_column_count());
  }
  if (layer.kept_count) tensors[stored::kMask] = get_tensor(kMaskSuffix);
  if (!layer.quant_scheme) {
    tensors[stored::kValues] = get_tensor(kValuesSuffix);
    return tensors;
  }
  const int bits = layer.quant_scheme->bits;
  const std::vector scales_shape{layer.get_row_count(), layer.get_group_count()};
  tensors[stored::kScales] = get_tensor(kScalesSuffix);
  const TensorView& zeros = tensors[stored::kZeros] =
      layer.quant_scheme->symmetric ? make_full_u8(scales_shape, 1 << (bits - 1))
                                    : unpack_bitstream(get_tensor(kZerosSuffix), bits, scales_shape);
  tensors[stored::kCodes] =
      layer.kept_count
          ? unpack_kept_codes(layer, get_tensor(kValuesSuffix), tensors.at(stored::kMask), zeros)
          : unpack_bitstream(get_tensor(kValuesSuffix), bits, {layer.get_row_count(), layer.get_column_count()});
  return tensors;
}

/// Reconstructs a layer's metadata from untrusted tensors, and validates them.
class PackedLayerReader {
 public:
  PackedLayerReader(const NamedTensors& tensors, const std::string& module)
      : tensors_(tensors), layer_{.module = module} {}

  CompressedLayer read() {
    read_weight_layout();
    if (has_tensor(kFormatSuffix)) {
      read_format();
    } else {
      if (has_tensor(kBitsSuffix)) read_quant_scheme();
      if (has_tensor(kMaskSuffix)) read_kept_count();
    }
    require(layer_.quant_scheme || layer_.kept_count, kMaskSuffix);
    for (const auto& [name, layout] : get_packed_layouts(layer_)) {
      const std::string suffix = name.substr(layer_.module.size());
      require(get_layout(get_tensor(suffix)) == layout, suffix);
    }
    return layer_;
  }

 private:
  bool has_tensor(const std::string& suffix) const { return tensors_.contains(layer_.module + suffix); }

  void require(bool is_valid, const std::string& suffix) const {
    if (is_valid) return;
    throw InputError("the packed model is corrupt: {}{} is missing or invalid. Export it again", layer_.module, suffix);
  }

  const TensorView& get_tensor(const std::string& suffix) const {
    require(has_tensor(suffix), suffix);
    return tensors_.at(layer_.module + suffix);
  }

  std::span<const std::int64_t> get_integers(const char* suffix) const {
    require(get_tensor(suffix).type == DataType::i64 && !get_tensor(suffix).bytes.empty(), suffix);
    return get_tensor(suffix).as_span<std::int64_t>();
  }

  void read_weight_layout() {
    auto& [type, shape] = layer_.weight;
    type = get_tensor(kDtypeSuffix).type;
    require(is_weight_type(type), kDtypeSuffix);
    shape.assign(get_integers(kShapeSuffix).begin(), get_integers(kShapeSuffix).end());
    layer_.is_transposed = has_tensor(kTransposedSuffix);
    if (layer_.is_transposed) std::ranges::reverse(shape);
    const std::size_t weight_count = compute_byte_size(DataType::u8, shape).value_or(0);
    require(weight_count > 0 && weight_count <= kMaxWeightCount &&
                (layer_.is_transposed ? shape.size() == 2 : shape.size() >= 2),
            kShapeSuffix);
  }

  void read_format() {
    const std::span<const char> name = get_tensor(kFormatSuffix).as_span<char>();
    const WeightFormat* format = find_weight_format(std::string_view(name));
    require(format != nullptr && format->has_levels() && layer_.get_column_count() % format->block_size == 0,
            kFormatSuffix);
    layer_.quant_scheme = make_format_scheme(*format, {});
  }

  void read_quant_scheme() {
    const std::int64_t bits = get_integers(kBitsSuffix).front();
    require(bits >= 2 && bits <= 8, kBitsSuffix);
    const std::int64_t group_count =
        get_tensor(kScalesSuffix).shape.size() == 2 ? get_tensor(kScalesSuffix).shape[1] : 0;
    require(group_count > 0 && layer_.get_column_count() % group_count == 0 &&
                layer_.get_column_count() <= std::numeric_limits<int>::max(),
            kScalesSuffix);
    layer_.quant_scheme = {.bits = static_cast<int>(bits),
                           .group_size = group_count == 1 ? QuantScheme::kPerRow
                                                          : static_cast<int>(layer_.get_column_count() / group_count),
                           .symmetric = !has_tensor(kZerosSuffix)};
  }

  void read_kept_count() {
    const std::int64_t row_bytes = ceil_div(layer_.get_column_count(), 8);
    require(get_layout(get_tensor(kMaskSuffix)) == TensorLayout{DataType::u8, {layer_.get_row_count(), row_bytes}},
            kMaskSuffix);
    const std::int64_t last_row_offset = get_integers(kRowOffsetsSuffix).back();
    require(last_row_offset >= 0 && last_row_offset <= layer_.get_row_count() * layer_.get_column_count(),
            kRowOffsetsSuffix);
    layer_.kept_count = last_row_offset + count_kept(get_tensor(kMaskSuffix).bytes.last(row_bytes));
  }

  const NamedTensors& tensors_;
  CompressedLayer layer_;
};

}  // namespace

std::int64_t CompressedLayer::get_row_count() const {
  return weight.shape.at(is_transposed ? 1 : 0);
}

std::int64_t CompressedLayer::get_column_count() const {
  if (is_transposed) return weight.shape.at(0);
  return std::accumulate(weight.shape.begin() + 1, weight.shape.end(), std::int64_t{1}, std::multiplies());
}

std::int64_t CompressedLayer::get_group_size() const {
  const int size = quant_scheme.value().group_size.value_or(QuantScheme::kPerRow);
  return size == QuantScheme::kPerRow ? get_column_count() : size;
}

NamedTensors CompressedLayer::load_validated() const {
  NamedTensors loaded = load();
  const auto require_tensor = [&](const char* name, DataType type,
                                  const std::optional<std::vector<std::int64_t>>& shape) {
    const auto found = loaded.find(name);
    if (found == loaded.end() || found->second.type != type || (shape && found->second.shape != shape)) {
      throw InputError("the stored tensor \"{}\" of {} is missing or has the wrong dtype or shape", name, module);
    }
  };
  if (!quant_scheme || kept_count)
    require_tensor(stored::kMask, DataType::u8, std::vector{get_row_count(), ceil_div(get_column_count(), 8)});
  if (quant_scheme) {
    require_tensor(stored::kCodes, DataType::u8, std::vector{get_row_count(), get_column_count()});
    require_tensor(stored::kScales, DataType::f16, std::vector{get_row_count(), get_group_count()});
    require_tensor(stored::kZeros, DataType::u8, std::vector{get_row_count(), get_group_count()});
  } else {
    require_tensor(stored::kValues, weight.type, std::nullopt);
  }
  return loaded;
}

QuantizedMatrix CompressedLayer::load_quantized() const {
  return {quant_scheme.value().get_format(), load_validated(), get_row_count(), get_column_count(), module};
}

TensorView decode_weight(const CompressedLayer& layer) {
  const NamedTensors tensors = layer.load_validated();
  TensorView weight = make_tensor(
      {layer.weight.type, {layer.get_row_count(), layer.get_column_count()}}, [&](std::span<std::byte> output) {
        if (layer.quant_scheme) return dequantize_matrix(layer, tensors, output);
        std::ranges::fill(output, std::byte{});
        scatter_kept(tensors.at(stored::kValues), tensors.at(stored::kMask), layer.get_column_count(), output);
      });
  if (layer.is_transposed) return transpose_matrix(weight);
  weight.shape = layer.weight.shape;
  return weight;
}

PlannedTensors plan_dense_weight(const CompressedLayer& layer) {
  return plan_tensor(layer.module + ".weight", layer.weight, [layer] { return decode_weight(layer); });
}

CompressedLayer round_to_format(const WeightFormat& format, const std::string& module, const TensorLayout& weight,
                                std::function<TensorView()> read_weight) {
  if (format.round_row == nullptr) throw InputError("{} cannot have the weight format {}", module, format.name);
  if (weight.shape.at(1) % format.block_size != 0) {
    throw InputError("{} has {} input features, and {} blocks require a multiple of {}", module, weight.shape[1],
                     format.name, format.block_size);
  }
  return {.module = module,
          .weight = weight,
          .quant_scheme = QuantScheme{format.code_bits, format.block_size, /*symmetric=*/true, &format},
          .load = [&format, read_weight = std::move(read_weight)] { return round_matrix(read_weight(), format); }};
}

NamedLayouts get_packed_layouts(const CompressedLayer& layer) {
  NamedLayouts layouts;
  const auto add = [&](const char* suffix, TensorLayout layout) { layouts[layer.module + suffix] = std::move(layout); };
  const std::int64_t kept_count = layer.kept_count.value_or(layer.get_row_count() * layer.get_column_count());
  add(kDtypeSuffix, {layer.weight.type, {0}});
  add(kShapeSuffix, {DataType::i64, {std::ssize(layer.weight.shape)}});
  if (layer.is_transposed) add(kTransposedSuffix, {DataType::u8, {0}});
  if (layer.has_levels()) {
    const WeightFormat& format = layer.quant_scheme->get_format();
    add(kFormatSuffix, {DataType::u8, {std::ssize(format.name)}});
    for (const auto& [suffix, layout] : native::get_layouts(format, layer.get_row_count(), layer.get_column_count()))
      add(suffix.c_str(), layout);
    return layouts;
  }
  if (layer.kept_count) {
    add(kMaskSuffix, {DataType::u8, {layer.get_row_count(), ceil_div(layer.get_column_count(), 8)}});
    add(kRowOffsetsSuffix, {DataType::i64, {layer.get_row_count()}});
  }
  add(kValuesSuffix, layer.quant_scheme ? get_bitstream_layout(kept_count, layer.quant_scheme->bits)
                                        : TensorLayout{layer.weight.type, {kept_count}});
  if (layer.quant_scheme) {
    add(kBitsSuffix, {DataType::i64, {1}});
    add(kScalesSuffix, {DataType::f16, {layer.get_row_count(), layer.get_group_count()}});
    if (!layer.quant_scheme->symmetric)
      add(kZerosSuffix,
          get_bitstream_layout(layer.get_row_count() * layer.get_group_count(), layer.quant_scheme->bits));
  }
  return layouts;
}

PlannedTensors plan_packed_layer(const CompressedLayer& layer) {
  if (!layer.quant_scheme && !layer.kept_count) return plan_dense_weight(layer);
  return {get_packed_layouts(layer), [layer] { return pack_layer(layer); }};
}

CompressedLayers find_packed_layers(const NamedTensors& tensors,
                                    const std::function<TensorView(const TensorView&)>& borrow) {
  CompressedLayers layers;
  for (const auto& [name, tensor] : tensors) {
    if (!name.ends_with(kDtypeSuffix)) continue;
    const std::string module = name.substr(0, name.size() - std::string_view(kDtypeSuffix).size());
    CompressedLayer layer = PackedLayerReader(tensors, module).read();
    NamedTensors layer_tensors;
    for (const auto& [tensor_name, layout] : get_packed_layouts(layer))
      layer_tensors[tensor_name] = tensors.at(tensor_name);
    layer.load = [layer, layer_tensors = std::move(layer_tensors), borrow] {
      return unpack_layer(layer, [&](const char* suffix) { return borrow(layer_tensors.at(layer.module + suffix)); });
    };
    layers[module] = std::move(layer);
  }
  return layers;
}

}  // namespace espalier
