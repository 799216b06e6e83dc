#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/io/checkpoint.h"
#include "core/io/export_plan.h"

namespace espalier {

/// The differences between an exported model directory and the source model's.
struct DirectoryOverrides {
  /// Replacements for source tensors, by name. An empty entry removes the tensor, and a new name adds tensors.
  std::map<std::string, PlannedTensors> replacements;
  SmallFiles small_files;           ///< Added files. They override source files of the same name.
  std::string file_stem = "model";  ///< Weights are written to <file_stem>.safetensors, or its shards.
  std::uintmax_t max_shard_bytes = 5'000'000'000;
  /// New tensors, each of which replaces these source tensors with their rows. It is never in memory as a whole.
  std::map<std::string, std::vector<std::string>> concatenations;
  bool copy_companion_files = true;  ///< False if the files next to the weights do not belong to the model.
};

/// Plans safetensors shards plus the source's config, tokenizer and license files. `source` must outlive the plan.
ExportPlan plan_directory_export(const Checkpoint& source, DirectoryOverrides overrides);

/// Whether lm_head.weight duplicates the embedding, as in a .bin checkpoint with tied weights.
bool has_duplicate_lm_head(const Checkpoint& source);

}  // namespace espalier
