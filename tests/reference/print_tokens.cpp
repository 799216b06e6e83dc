#include <fmt/ranges.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <span>

#include "core/common/files.h"
#include "core/tokenizer/tokenizer.h"

/// Prints two lines per file: the token ids, and the decoded tokens as JSON. tests/reference compares them with
/// Python's.
int main(int argc, char** argv) {
  const std::span arguments(argv, argc);
  if (arguments.size() < 3) {
    std::cerr << "usage: print-tokens MODEL_DIRECTORY TEXT_FILE...\n";
    return 2;
  }
  try {
    const espalier::Tokenizer tokenizer(arguments[1]);
    for (const char* path : arguments.subspan(2)) {
      const std::vector<espalier::TokenId> ids = tokenizer.encode(espalier::MappedFile(path).get_text());
      fmt::print("{}\n{}\n", fmt::join(ids, " "), nlohmann::json(tokenizer.decode(ids)).dump(-1, ' ', true));
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
