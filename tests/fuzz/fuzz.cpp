// A libFuzzer target for each of Espalier's parsers, selected by --parser=NAME. The only permitted failure is an
// InputError.

#include <unistd.h>

#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "core/common/hash.h"
#include "core/common/json.h"
#include "core/config/recipe.h"
#include "core/datasets/mask.h"
#include "core/io/checkpoint.h"
#include "core/io/gguf_file.h"
#include "core/io/native_layer.h"
#include "core/tokenizer/tokenizer.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;

fs::path write_temp_file(const char* name, std::string_view bytes) {
  static const fs::path directory = fs::temp_directory_path() / fmt::format("espalier-fuzz-{}", getpid());
  fs::create_directories(directory);
  fs::remove(directory / name);
  std::ofstream(directory / name, std::ios::binary) << bytes;
  return directory / name;
}

void read_checkpoint(std::string_view bytes) {
  const Checkpoint checkpoint(write_temp_file("model.bin", bytes));
  for (const auto& [name, layout] : checkpoint.get_layouts()) {
    const TensorView tensor = checkpoint.load_tensor(name);
    if (tensor.bytes.size() != layout.get_byte_count())
      throw std::logic_error("tensor byte count differs from layout.size()");
    compute_hash(tensor.bytes);
  }
}

void read_gguf(std::string_view bytes) {
  for (const auto& [name, tensor] :
       gguf::read_tensors(std::make_shared<const MappedFile>(write_temp_file("model.gguf", bytes)))) {
    compute_hash(tensor.data.bytes);
    if (tensor.info.format != nullptr && tensor.data.shape.size() == 2)
      native::unpack_matrix(*tensor.info.format, {{native::kCodes, tensor.data}}, tensor.info.shape[1]);
  }
}

void read_tokenizer(std::string_view bytes) {
  const Tokenizer tokenizer(write_temp_file("tokenizer.json", bytes).parent_path());
  tokenizer.decode(tokenizer.encode("ab a  b\n<s> 12 cafe\u0301 가 👍<s>abab"));
}

void read_recipe(std::string_view bytes) {
  const auto recipe = parse_json(bytes, "the recipe").get<Recipe>();
  validate_settings(recipe);
  format_recipe(recipe);
  for (const LayerRule& rule : recipe.layer_rules) rule.matches_module("model.layers.0.mlp.down_proj");
  if (nlohmann::json(recipe).get<Recipe>() != recipe) throw std::logic_error("recipe changed in a JSON round trip");
}

/// The first two bytes are the mask's width and height.
void read_mask(std::string_view bytes) {
  if (bytes.size() < 2) return;
  const int width = static_cast<unsigned char>(bytes[0]);
  const int height = static_cast<unsigned char>(bytes[1]);
  const Mask mask = decode_rle(bytes.substr(2), width, height);
  if (decode_rle(encode_rle(mask), width, height).pixels != mask.pixels)
    throw std::logic_error("mask changed in an RLE round trip");
}

void (*parse)(std::string_view) = nullptr;

}  // namespace
}  // namespace espalier

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** arguments) {
  using namespace espalier;
  // The three checkpoint formats share one entry point, and differ only in their seed corpus.
  const std::map<std::string, decltype(parse)> parsers{{"--parser=safetensors", read_checkpoint},
                                                       {"--parser=pickle", read_checkpoint},
                                                       {"--parser=packed", read_checkpoint},
                                                       {"--parser=tokenizer", read_tokenizer},
                                                       {"--parser=recipe", read_recipe},
                                                       {"--parser=masks", read_mask},
                                                       {"--parser=gguf", read_gguf}};
  parse = parsers.at((*arguments)[1]);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, std::size_t size) {
  try {
    espalier::parse({bytes, size});
  } catch (const espalier::InputError&) {  // NOLINT(bugprone-empty-catch): rejecting input is valid.
  }
  return 0;
}
