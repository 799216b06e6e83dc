#pragma once

#include <filesystem>
#include <string>

#include "core/common/job.h"
#include "core/io/checkpoint.h"
#include "core/models/sam/config.h"
#include "core/models/sam/state_dict.h"

namespace espalier::sam {

/// Converts a tensor name of Meta's checkpoints to the name in transformers.
std::string to_hugging_face_name(std::string name);

bool is_sam(const Checkpoint& checkpoint);

/// A Segment Anything checkpoint in Hugging Face's format, Meta's format or the packed export format.
class Model {
 public:
  explicit Model(const std::filesystem::path& path);

  const ModelConfig& get_config() const { return config_; }
  const Checkpoint& get_checkpoint() const { return checkpoint_; }
  bool has_config_file() const { return has_config_file_; }
  /// True for a packed export.
  bool is_quantized() const;
  /// Memory-mapped, in their stored dtypes.
  StateDict load_tensors() const;
  std::int64_t get_parameter_count() const;
  std::int64_t get_byte_count() const;

  /// Reads every weight, rejects NaN and infinity with the tensor's name, and returns ModelIdentity::hash.
  std::string verify_and_hash(const Job& job) const;

 private:
  Checkpoint checkpoint_;
  NamedLayouts layouts_;
  std::map<std::string, std::string> stored_names_;
  bool has_config_file_ = false;
  ModelConfig config_;
};

}  // namespace espalier::sam
