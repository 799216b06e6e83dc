#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace espalier {

/// Bytes that can be allocated without swapping, within this process's cgroup limits (set by containers and Slurm).
/// `root` replaces / in tests.
std::int64_t get_available_host_memory(const std::filesystem::path& root = "/");

/// Parses $ESPALIER_MEMORY, such as "12GB": the upper limit on a job's device memory budget.
std::optional<std::int64_t> get_memory_limit();

}  // namespace espalier
