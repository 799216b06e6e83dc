#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/common/files.h"
#include "core/common/tensor_view.h"
#include "core/io/tensor_reader.h"

namespace espalier {

/// Returns a zero-copy view of each entry of an uncompressed zip archive. Zip libraries only return copies.
std::map<std::string, std::string_view> read_zip_entries(const MappedFile& file);

/// A node of a parsed pickle. Calls are recorded, never executed.
struct PickleValue {
  /// An `object` is of a Python class that is neither a tensor nor a plain container. Its contents are dropped.
  enum class Kind { other, integer, text, sequence, dictionary, global, call, persistent_id, object };

  Kind kind = Kind::other;
  std::int64_t integer = 0;
  std::string_view text;                  ///< For a global, a call or an object, the name without its module.
  std::string_view module;                ///< For an object.
  std::vector<const PickleValue*> items;  ///< Elements, arguments, or alternating keys and values.
};

/// A pickle parsed into a graph of values, without executing code or importing classes.
class Pickle {
 public:
  /// Advances `reader` to the end of the pickle.
  explicit Pickle(ByteReader& reader);

  const PickleValue& get_root() const { return *root_; }
  const std::deque<PickleValue>& get_values() const { return values_; }

 private:
  std::deque<PickleValue> values_;
  const PickleValue* root_;
};

/// Both read a state dict from torch.save: a zip archive since PyTorch 1.6, concatenated pickles in the legacy format.
NamedTensors read_torch_archive(const std::shared_ptr<const MappedFile>& file);
NamedTensors read_legacy_torch_file(const std::shared_ptr<const MappedFile>& file);

}  // namespace espalier
