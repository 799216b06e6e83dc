#pragma once

#include "core/backend/backend.h"
#include "core/kernels/obs_block.h"
#include "core/kernels/selection.h"

namespace espalier::cpu {

void prune_lowest(const kernels::UnstructuredSelection& selection);

}  // namespace espalier::cpu

/// Launches the custom kernels on `backend.device`. All pointers in the arguments must refer to that device's memory.
namespace espalier {

void launch_kernel(const Backend& backend, const kernels::ObsBlock& block);
void launch_kernel(const Backend& backend, const kernels::ScaleSearch& search);
void launch_kernel(const Backend& backend, const kernels::SoftProjection& projection);
void launch_kernel(const Backend& backend, const kernels::UnstructuredSelection& selection);
void launch_kernel(const Backend& backend, const kernels::NmSelection& selection);

}  // namespace espalier
