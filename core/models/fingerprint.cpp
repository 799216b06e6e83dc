#include "core/models/fingerprint.h"

#define XXH_INLINE_ALL
#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <ranges>

#include "core/backend/cpu_threads.h"
#include "core/common/hash.h"
#include "core/common/job.h"

namespace espalier {
namespace {

/// Small enough to stay in cache between the finiteness check and the hash.
constexpr std::size_t kChunkBytes = std::size_t{1} << 19;

template <typename Bits>
bool has_max_exponent(std::span<const std::byte> bytes, Bits exponent_mask) {
  Bits found = 0;
  for (const Bits bits : std::span(reinterpret_cast<const Bits*>(bytes.data()), bytes.size() / sizeof(Bits))) {
    found |= static_cast<Bits>((bits & exponent_mask) == exponent_mask);
  }
  return found != 0;
}

bool is_finite(std::span<const std::byte> bytes, DataType dtype) {
  if (dtype == DataType::i64) return true;
  if (dtype == DataType::f32) return !has_max_exponent<std::uint32_t>(bytes, 0x7F800000);
  return !has_max_exponent<std::uint16_t>(bytes, dtype == DataType::f16 ? 0x7C00 : 0x7F80);
}

}  // namespace

std::string compute_fingerprint(const Checkpoint& checkpoint, const std::vector<std::string>& tensor_names,
                                const std::string& config, const std::string& preprocessing, const Job& job) {
  std::size_t total_bytes = 0;
  for (const std::string& name : tensor_names) total_bytes += checkpoint.get_layouts().at(name).get_byte_count();
  ProgressMeter meter(job, static_cast<double>(total_bytes));
  meter.begin_step("checking the weights");

  std::vector<XXH64_hash_t> hashes{XXH3_64bits(config.data(), config.size())};
  for (const std::string& name : tensor_names) {
    const TensorView tensor = checkpoint.load_tensor(name);
    const std::size_t first_hash_index = hashes.size();
    const std::int64_t chunk_count = ceil_div(std::ssize(tensor.bytes), kChunkBytes);
    hashes.resize(first_hash_index + chunk_count);
    parallel_for_each(chunk_count, [&](std::size_t index) {
      if (job.stop_token.stop_requested()) return;
      const auto remaining_bytes = tensor.bytes.subspan(index * kChunkBytes);
      const auto chunk = remaining_bytes.first(std::min(kChunkBytes, remaining_bytes.size()));
      if (!is_finite(chunk, tensor.type))
        throw InputError("{} contains NaN or infinity: the checkpoint is corrupt", name);
      hashes[first_hash_index + index] = XXH3_64bits(chunk.data(), chunk.size());
    });
    meter.advance_progress(static_cast<double>(tensor.bytes.size()));
  }
  checkpoint.require_unchanged();
  return compute_hash(std::as_bytes(std::span(hashes))) + '-' + compute_hash(preprocessing);
}

void reject_unused_tensors(const std::vector<std::string>& tensor_names, std::string_view model_class) {
  constexpr std::size_t kMaxListedNames = 4;
  if (tensor_names.empty()) return;
  throw InputError(
      "the checkpoint has {} tensor{} that {} does not use: {}{}. Compressing it would ignore part of the model",
      tensor_names.size(), tensor_names.size() == 1 ? "" : "s", model_class,
      fmt::join(tensor_names | std::views::take(kMaxListedNames), ", "),
      tensor_names.size() > kMaxListedNames ? ", ..." : "");
}

}  // namespace espalier
