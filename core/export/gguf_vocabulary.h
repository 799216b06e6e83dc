#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>

#include "core/io/gguf_file.h"

namespace espalier {

/// Returns the tokenizer and chat templates as GGUF metadata, padded to `vocab_size` tokens. llama.cpp hard-codes each
/// pre-tokenizer, so an unknown one throws InputError.
gguf::Metadata make_gguf_vocabulary(const std::filesystem::path& directory, const nlohmann::json& config,
                                    std::int64_t vocab_size);

}  // namespace espalier
