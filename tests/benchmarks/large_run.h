#pragma once

#include <filesystem>

namespace espalier::test {

/// Writes a 2 GB project with one run of two random layers, each the size of Llama-2-70B's largest: one pruned, and one
/// pruned and quantized. The run also stores their original weights.
void write_large_run(const std::filesystem::path& project_path);

}  // namespace espalier::test
