#include "core/config/host_memory.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <string>

#include "core/common/errors.h"
#include "core/config/recipe.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;

/// Returns the text after `key` on the first line that contains it.
std::string read_field(const fs::path& file, std::string_view key, bool match_at_start = true) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (const std::size_t position = line.find(key); match_at_start ? position == 0 : position != std::string::npos)
      return line.substr(position + key.size());
  }
  return {};
}

/// Returns 0 if `key` is absent.
std::int64_t read_integer_field(const fs::path& file, std::string_view key = {}) {
  return std::strtoll(read_field(file, key).c_str(), nullptr, 10);
}

/// cgroup v1 or v2. Usage that `usage_key` does not count is page cache, which is reclaimable.
struct CgroupHierarchy {
  std::string_view marker;
  std::string_view mount_point;
  std::string_view limit_file;
  std::string_view usage_key;
};

constexpr std::array<CgroupHierarchy, 2> kCgroupHierarchies{
    {{"0::/", "sys/fs/cgroup", "memory.max", "anon "},
     {":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "}}};

}  // namespace

std::int64_t get_available_host_memory(const fs::path& root) {
  std::int64_t available_bytes = read_integer_field(root / "proc/meminfo", "MemAvailable:") * 1024;
  for (const CgroupHierarchy& hierarchy : kCgroupHierarchies) {
    for (fs::path cgroup = read_field(root / "proc/self/cgroup", hierarchy.marker, false);;
         cgroup = cgroup.parent_path()) {
      const fs::path directory = root / hierarchy.mount_point / cgroup;
      if (const std::int64_t limit = read_integer_field(directory / hierarchy.limit_file); limit > 0) {
        available_bytes =
            std::min(available_bytes, limit - read_integer_field(directory / "memory.stat", hierarchy.usage_key));
      }
      if (cgroup.empty()) break;
    }
  }
  return std::max<std::int64_t>(available_bytes, 0);
}

std::optional<std::int64_t> get_memory_limit() {
  const char* limit_text = std::getenv("ESPALIER_MEMORY");
  if (limit_text == nullptr || *limit_text == '\0') return std::nullopt;
  try {
    return parse_file_size(limit_text);
  } catch (const InputError& error) {
    throw InputError("ESPALIER_MEMORY: {}", error.what());
  }
}

}  // namespace espalier
