#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "core/kernels/obs_block.h"
#include "core/kernels/selection.h"

namespace espalier::kernels::cuda {

struct Stream {
  int device;
  void* handle;
};

/// False in a build without the CUDA toolkit.
bool is_compiled();
/// The reason why the kernels cannot run on `device`, or nullopt if they can.
std::optional<std::string> get_unsupported_reason(int device);
std::string get_device_name(int device);

void launch_obs_update(const ObsBlock& block, Stream stream);
void launch_kernel(const ScaleSearch& search, Stream stream);
void launch_kernel(const SoftProjection& projection, Stream stream);

constexpr std::size_t kSelectionScratchBytes = std::size_t{1} << 16;
void prune_lowest(const UnstructuredSelection& selection, void* scratch, Stream stream);
void prune_lowest(const NmSelection& selection, Stream stream);

// Fused kernels for the operations between the matmuls of a Llama block. Outputs are contiguous float16 or bfloat16.

/// Widths and strides must be multiples of this.
constexpr int kVectorWidth = 8;

struct RowBatch {
  unsigned row_count;
  bool is_bfloat16;  ///< Else float16.
};

struct RmsNormArgs {
  const float* input;
  const float* weight;
  void* output;
  int width;
  float epsilon;
};

struct SwigluArgs {
  const void* input;  ///< [rows, 2 x width]: the gate_proj output, then the up_proj output.
  void* output;
  int width;
};

struct RopeArgs {
  const void* input;  ///< [rows, num_heads, head_dim]
  std::int64_t input_stride;
  const float* cosines;  ///< [position_count, head_dim / 2]. Row r has position r % position_count.
  const float* sines;
  void* output;
  int position_count;
  int num_heads;
  int head_dim;
};

void launch_kernel(const RmsNormArgs& norm, RowBatch rows, Stream stream);
void launch_kernel(const SwigluArgs& swiglu, RowBatch rows, Stream stream);
void launch_kernel(const RopeArgs& rope, RowBatch rows, Stream stream);

}  // namespace espalier::kernels::cuda
