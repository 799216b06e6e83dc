#include "core/io/safetensors.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/common/json.h"
#include "core/io/tensor_reader.h"

namespace espalier {
namespace {

using Json = nlohmann::json;

struct DtypeName {
  std::string_view name;
  DataType type;
};

constexpr std::array<DtypeName, 11> kDtypeNames{{{"F64", DataType::f64},
                                                 {"F32", DataType::f32},
                                                 {"F16", DataType::f16},
                                                 {"BF16", DataType::bf16},
                                                 {"I64", DataType::i64},
                                                 {"I32", DataType::i32},
                                                 {"I16", DataType::i16},
                                                 {"I8", DataType::i8},
                                                 {"U8", DataType::u8},
                                                 {"BOOL", DataType::boolean},
                                                 {"F8_E4M3", DataType::f8_e4m3}}};

constexpr const char* kMetadataKey = "__metadata__";
constexpr std::size_t kAlignment = 8;

bool is_unsigned_array(const Json& entry, const char* key) {
  return entry.contains(key) && entry[key].is_array() && std::ranges::all_of(entry[key], &Json::is_number_unsigned);
}

StridedTensor read_entry(const std::string& name, const Json& entry, const ByteReader& data) {
  data.require(entry.contains("dtype") && entry["dtype"].is_string() && is_unsigned_array(entry, "shape") &&
                   is_unsigned_array(entry, "data_offsets") && entry["data_offsets"].size() == 2,
               fmt::format("{} has no valid dtype, shape or data_offsets", name));
  const auto type_name = entry["dtype"].get<std::string>();
  const auto* dtype_entry = std::ranges::find(kDtypeNames, type_name, &DtypeName::name);
  if (dtype_entry == kDtypeNames.end()) {
    throw InputError("{} in {} has dtype {}, so the model is probably quantized already. Open the unquantized model",
                     name, data.get_file_name(), type_name);
  }
  StridedTensor tensor{.type = dtype_entry->type, .shape = entry["shape"].get<std::vector<std::int64_t>>()};
  const auto [begin, end] = entry["data_offsets"].get<std::array<std::uint64_t, 2>>();
  data.require(begin <= end && compute_byte_size(tensor.type, tensor.shape) == end - begin,
               fmt::format("the shape of {} does not match its data size", name));
  tensor.storage = data.at_offset(begin).read_bytes(end - begin);
  return tensor;
}

}  // namespace

NamedTensors read_safetensors(const std::shared_ptr<const MappedFile>& file) {
  ByteReader reader(*file);
  const Json header =
      parse_json(reader.read_bytes(reader.read<std::uint64_t>()), "the header of " + reader.get_file_name());
  NamedTensors tensors;
  std::size_t total_size = 0;
  for (const auto& [name, entry] : header.items()) {
    if (name == kMetadataKey) continue;
    const StridedTensor tensor = read_entry(name, entry, reader);
    total_size += tensor.storage.size();
    reader.require(total_size <= reader.get_remaining().size(), "its tensors overlap");
    tensors[name] = make_tensor_view(tensor, name, file);
  }
  return tensors;
}

std::string make_safetensors_header(const NamedLayouts& layouts, std::span<const std::string> names) {
  Json header;
  header[kMetadataKey]["format"] = "pt";
  std::size_t offset = 0;
  for (const std::string& name : names) {
    const TensorLayout& tensor = layouts.at(name);
    const std::size_t size = tensor.get_byte_count();
    header[name] = {{"dtype", std::ranges::find(kDtypeNames, tensor.type, &DtypeName::type)->name},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, offset + size}}};
    offset += size;
  }
  std::string text = to_json_text(header);
  text.resize((text.size() + kAlignment - 1) / kAlignment * kAlignment, ' ');
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace espalier
