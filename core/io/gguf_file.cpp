#include "core/io/gguf_file.h"

#include <algorithm>
#include <array>
#include <concepts>
#include <cstring>
#include <ranges>
#include <utility>

#include "core/common/numbers.h"
#include "core/config/runtime.h"
#include "core/formats/float_types.h"
#include "core/io/native_layer.h"

namespace espalier::gguf {
namespace {

constexpr std::uint32_t kVersion = 3;
constexpr std::int64_t kAlignment = 32;

enum class ValueType : std::uint32_t { u8 = 0, u32 = 4, i32 = 5, f32 = 6, boolean = 7, string = 8, array = 9 };

template <typename T>
constexpr ValueType kValueType = std::same_as<T, std::uint32_t>  ? ValueType::u32
                                 : std::same_as<T, std::int32_t> ? ValueType::i32
                                 : std::same_as<T, float>        ? ValueType::f32
                                 : std::same_as<T, bool>         ? ValueType::boolean
                                 : std::same_as<T, std::string>  ? ValueType::string
                                                                 : ValueType::array;

template <typename Number>
void append(std::string& header, Number number) {
  header.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void append(std::string& header, const std::string& text) {
  append(header, std::uint64_t{text.size()});
  header += text;
}

template <typename Element>
void append(std::string& header, const std::vector<Element>& elements) {
  append(header, kValueType<Element>);
  append(header, std::uint64_t{elements.size()});
  for (const Element& element : elements) append(header, element);
}

GgufBlockType get_float_type_ids(DataType type) {
  if (type == DataType::f32) return {.tensor_type = 0, .file_type = 0};
  if (type == DataType::f16) return {.tensor_type = 1, .file_type = 1};
  return {.tensor_type = 30, .file_type = 32};
}

std::uint64_t align_size(std::size_t size) {
  return ceil_div(static_cast<std::int64_t>(size), kAlignment) * kAlignment;
}

std::string get_unsupported_type_name(std::uint32_t type) {
  static const std::map<std::uint32_t, const char*> kNames{
      {9, "Q8_1"},   {15, "Q8_K"}, {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"}, {21, "IQ3_S"},
      {22, "IQ2_S"}, {28, "F64"},  {29, "IQ1_M"},   {34, "TQ1_0"},  {35, "TQ2_0"},   {39, "MXFP4"}, {40, "NVFP4"}};
  return kNames.contains(type) ? kNames.at(type) : std::to_string(type);
}

class FileReader {
 public:
  explicit FileReader(std::shared_ptr<const MappedFile> file) : file_(std::move(file)), remaining_(file_->get_text()) {}

  std::map<std::string, FileTensor> read_tensors() {
    if (!remaining_.starts_with("GGUF")) throw InputError("it is not a GGUF file");
    read_bytes(4);
    if (const auto version = read_number<std::uint32_t>(); version != 2 && version != kVersion)
      throw InputError("it has GGUF version {}, and only 2 and 3 are supported", version);
    const auto tensor_count = read_number<std::uint64_t>();
    for (auto key_count = read_number<std::uint64_t>(); key_count > 0; --key_count) read_key();
    std::vector<std::pair<TensorInfo, std::uint64_t>> entries;
    while (entries.size() < tensor_count) {
      TensorInfo info = read_tensor_info();
      entries.emplace_back(std::move(info), read_number<std::uint64_t>());
    }
    read_bytes((alignment_ - (file_->get_text().size() - remaining_.size()) % alignment_) % alignment_);

    std::map<std::string, FileTensor> tensors;
    for (const auto& [info, offset] : entries) {
      const TensorLayout layout = info.get_layout();
      const std::optional<std::size_t> size = compute_byte_size(layout.type, layout.shape);
      require(size && offset % alignment_ == 0 && offset <= remaining_.size() && *size <= remaining_.size() - offset);
      tensors[info.name] = {
          info, {layout.type, layout.shape, std::as_bytes(std::span(remaining_.substr(offset, *size))), file_}};
    }
    return tensors;
  }

 private:
  static void require(bool is_valid) {
    if (!is_valid) throw InputError("the GGUF file is truncated or corrupt");
  }

  std::string_view read_bytes(std::uint64_t count) {
    require(count <= remaining_.size());
    return std::exchange(remaining_, remaining_.substr(count)).substr(0, count);
  }

  template <typename Number>
  Number read_number() {
    Number number{};
    std::ranges::copy(read_bytes(sizeof number), reinterpret_cast<char*>(&number));
    return number;
  }

  std::string_view read_string() { return read_bytes(read_number<std::uint64_t>()); }

  void read_key() {
    // The byte counts of the value types. Strings and arrays have none.
    constexpr std::array<std::uint64_t, 13> kSizes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    const std::string_view key = read_string();
    auto type = read_number<ValueType>();
    if (key == "general.alignment" && type == ValueType::u32) {
      alignment_ = read_number<std::uint32_t>();
      return require(alignment_ > 0 && alignment_ % 8 == 0);
    }
    const bool is_array = type == ValueType::array;
    if (is_array) type = read_number<ValueType>();
    require(type != ValueType::array && std::to_underlying(type) < kSizes.size());
    for (auto count = is_array ? read_number<std::uint64_t>() : 1; count > 0; --count)
      read_bytes(type == ValueType::string ? read_number<std::uint64_t>() : kSizes[std::to_underlying(type)]);
  }

  TensorInfo read_tensor_info() {
    constexpr std::uint32_t kMaxAxisCount = 4;
    constexpr std::int64_t kMaxAxisSize = std::int64_t{1} << 40;
    TensorInfo info{std::string(read_string())};
    const auto axis_count = read_number<std::uint32_t>();
    require(axis_count > 0 && axis_count <= kMaxAxisCount);
    info.shape.resize(axis_count);
    for (std::int64_t& size : info.shape | std::views::reverse) {
      size = read_number<std::int64_t>();
      require(size > 0 && size <= kMaxAxisSize);
    }
    const auto type = read_number<std::uint32_t>();
    for (const DataType float_type : {DataType::f32, DataType::f16, DataType::bf16}) {
      info.float_type = float_type;
      if (info.get_tensor_type() == type) return info;
    }
    for (const WeightFormat& format : get_weight_formats()) {
      if (!format.gguf || format.gguf->tensor_type != type) continue;
      require(info.shape.back() % format.block_size == 0);
      info.format = &format;
      return info;
    }
    throw InputError("{:.80} has the GGUF type {}. The supported types are f32, f16, bf16, {}", info.name,
                     get_unsupported_type_name(type),
                     format_weight_format_names([](const WeightFormat& format) { return format.gguf.has_value(); }));
  }

  std::shared_ptr<const MappedFile> file_;
  std::string_view remaining_;
  std::uint64_t alignment_ = kAlignment;
};

}  // namespace

TensorLayout TensorInfo::get_layout() const {
  if (format == nullptr) return {float_type, shape};
  TensorLayout layout{DataType::u8, shape};
  layout.shape.back() = shape.back() / format->block_size * format->gguf->block_bytes;
  return layout;
}

std::uint32_t TensorInfo::get_tensor_type() const {
  return format != nullptr ? format->gguf->tensor_type : get_float_type_ids(float_type).tensor_type;
}

std::uint32_t TensorInfo::get_file_type() const {
  return format != nullptr ? format->gguf->file_type : get_float_type_ids(float_type).file_type;
}

PlannedFile plan_file(const std::string& name, const Metadata& metadata, const std::vector<TensorInfo>& tensors) {
  PlannedFile file{.name = name, .header = "GGUF"};
  std::string& header = file.header;
  append(header, kVersion);
  append(header, std::uint64_t{tensors.size()});
  append(header, std::uint64_t{metadata.size()});
  for (const auto& [key, value] : metadata) {
    append(header, key);
    std::visit(
        [&]<typename Alternative>(const Alternative& alternative) {
          append(header, kValueType<Alternative>);
          append(header, alternative);
        },
        value);
  }

  std::uint64_t data_size = 0;
  for (const TensorInfo& tensor : tensors) {
    append(header, tensor.name);
    append(header, static_cast<std::uint32_t>(tensor.shape.size()));
    for (std::size_t axis = tensor.shape.size(); axis-- > 0;) append(header, tensor.shape[axis]);
    append(header, tensor.get_tensor_type());
    append(header, data_size);
    file.offsets[tensor.name] = data_size;
    data_size += align_size(tensor.get_layout().get_byte_count());
  }
  header.resize(align_size(header.size()));
  for (auto& [tensor, offset] : file.offsets) offset += header.size();
  file.byte_count = header.size() + data_size;
  return file;
}

const WeightFormat& select_format(const CompressedLayer& layer) {
  if (layer.quant_scheme->get_format().gguf) return layer.quant_scheme->get_format();
  if (layer.has_levels()) {
    throw InputError("{} has the weight format {}, which is for compressed-tensors", layer.module,
                     layer.quant_scheme->get_format().name);
  }
  if (layer.get_group_size() % kGgufBlockSize != 0) {
    throw InputError("GGUF has one scale per {} weights, but {} has group size {}. Use a multiple of {}",
                     kGgufBlockSize, layer.module, layer.get_group_size(), kGgufBlockSize);
  }
  // With an asymmetric zero point, code - zero needs an extra sign bit.
  const int signed_bits = layer.quant_scheme->bits + (layer.quant_scheme->symmetric ? 0 : 1);
  if (const WeightFormat* format = find_gguf_format(signed_bits)) return *format;
  throw InputError("GGUF has no type for the asymmetric 8-bit weights of {}. Use symmetric quantization", layer.module);
}

TensorView pack_blocks(const CompressedLayer& layer) {
  return native::pack_matrix(select_format(layer), layer.load_quantized()).at(native::kCodes);
}

std::map<std::string, FileTensor> read_tensors(const std::shared_ptr<const MappedFile>& file) {
  return FileReader(file).read_tensors();
}

}  // namespace espalier::gguf
