#pragma once

#include <string>
#include <vector>

#include "core/common/job.h"
#include "core/io/checkpoint.h"

namespace espalier {

/// Hashes the float tensors `tensor_names` and `config` in one pass, which also rejects NaN and infinity.
/// `preprocessing` represents everything else that defines the model. Returns ModelIdentity::hash.
std::string compute_fingerprint(const Checkpoint& checkpoint, const std::vector<std::string>& tensor_names,
                                const std::string& config, const std::string& preprocessing, const Job& job);

/// Throws if `tensor_names`, the tensors that the forward pass does not read, is not empty. Lists the first few.
void reject_unused_tensors(const std::vector<std::string>& tensor_names, std::string_view model_class);

}  // namespace espalier
