#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/common/job.h"
#include "core/config/recipe.h"
#include "core/io/checkpoint.h"
#include "core/models/llm/model_config.h"

namespace espalier {

/// A language model on disk: its config, and a checkpoint with every tensor that the config requires.
class Model {
 public:
  explicit Model(const std::filesystem::path& path);

  const ModelConfig& get_config() const { return config_; }
  const Checkpoint& get_checkpoint() const { return checkpoint_; }

  const std::string& get_prefix() const { return prefix_; }
  std::string get_block_prefix(int block_index) const;
  /// The fully qualified name, or an empty string if the family has no such module.
  std::string get_module_name(const std::string& name) const;
  std::string get_module_name(int block_index, const std::string& name) const;
  /// The module names of the token embedding and lm_head, which are equal if they are tied.
  const std::string& get_embedding_name() const { return embedding_name_; }
  const std::string& get_lm_head_name() const { return lm_head_name_; }
  /// Also true if the checkpoint stores a copy of the tied embedding as lm_head.
  bool has_tied_lm_head() const;

  /// These also take the name of one expert's weight or bias that the checkpoint stores in a stacked tensor.
  const TensorLayout& get_tensor_layout(const std::string& name) const;
  TensorView get_tensor(const std::string& name) const;
  /// The tensors that hold the rows of a `ParameterSpec::Storage::sharded` parameter, in order.
  std::vector<std::string> list_shards(const std::string& name) const;
  /// The modules besides the text decoder, such as "visual". Exports copy their tensors.
  const std::set<std::string>& get_other_modules() const { return other_modules_; }

  /// The dtype of the linear layers that are compressed.
  DataType get_dtype() const;
  /// Of the text decoder; and of its lookup tables that are never loaded whole.
  std::int64_t get_parameter_count() const;
  std::int64_t get_mapped_parameter_count() const;

  /// Reads every weight, rejects NaN and infinity with the tensor name, and returns ModelIdentity::hash.
  std::string verify_weights(const Job& job) const;

 private:
  /// Where one expert's tensor is in a stacked one.
  struct ExpertSlice {
    TensorLayout layout;
    std::string stacked_name;
    int expert_index = 0;
    std::int64_t first_row = 0;
    std::int64_t row_step = 1;
    bool is_transposed = false;
  };

  void validate_embeddings();
  void validate_group(int block_index, const LinearGroupSpec& group);
  void add_expert_slices(int block_index, const LinearGroupSpec& group, bool is_bias);
  void validate_parameter(const std::string& prefix, const ParameterSpec& parameter);
  void validate_tensor(const std::string& name, const std::vector<std::int64_t>& expected_shape,
                       bool is_integer = false);
  void classify_unused_tensors();

  Checkpoint checkpoint_;
  std::string config_text_;
  ModelConfig config_;
  std::string prefix_;
  std::string embedding_name_;
  std::string lm_head_name_;
  std::vector<std::string> used_tensors_;
  std::map<std::string, ExpertSlice> expert_slices_;
  std::set<std::string> other_modules_;
};

}  // namespace espalier
