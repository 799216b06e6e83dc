#include "core/project/statistics_cache.h"

#include <fmt/format.h>

#include <map>
#include <thread>

#include "core/common/atomic_files.h"
#include "core/common/hash.h"
#include "core/project/hdf5_node.h"
#include "core/project/project_files.h"

namespace espalier {

namespace fs = std::filesystem;

namespace {

constexpr const char* kCacheDirectory = "cache";

void remove_if_unused(const fs::path& directory) {
  try {
    if (const FileDescriptor exclusive_lock = try_lock_directory(directory)) fs::remove_all(directory);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): another process is removing it too.
  }
}

}  // namespace

StatisticsCache::StatisticsCache(const Project& project, const std::string& key)
    : directory_(project_files::create_internal_directory(project.get_path(), kCacheDirectory, key)),
      shared_lock_(std::make_shared<FileDescriptor>(lock_directory_shared(directory_))) {
  fs::last_write_time(directory_, fs::file_time_type::clock::now());

  std::multimap<fs::file_time_type, fs::path> other_entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory_.parent_path())) {
    std::error_code ignored;
    if (entry.path() != directory_ && fs::is_directory(entry.symlink_status(ignored))) {
      other_entries.emplace(entry.last_write_time(ignored), entry.path());
    }
  }
  for (; other_entries.size() >= kMaxKeys; other_entries.erase(other_entries.begin()))
    remove_if_unused(other_entries.begin()->second);
}

bool StatisticsCache::exists_in(const Project& project) {
  return fs::exists(project.get_runs_directory() / kCacheDirectory);
}

bool StatisticsCache::has_block(int block_index) const {
  return fs::is_regular_file(fs::symlink_status(get_block_path(block_index)));
}

void StatisticsCache::write_block(int block_index, const NamedTensors& tensors) const {
  hdf5::Node::write_file(get_block_path(block_index), [&](const hdf5::Node& file) {
    for (const auto& [name, tensor] : tensors) file.add_tensor(name, tensor);
  });
}

NamedTensors StatisticsCache::read_block(int block_index, const std::string& prefix) const {
  try {
    const hdf5::Node file = hdf5::Node::open_file(get_block_path(block_index));
    NamedTensors tensors;
    for (const std::string& name : file.list_children()) {
      if (name.starts_with(prefix)) tensors[name] = file.read_tensor(name);
    }
    return tensors;
  } catch (const hdf5::Error& error) {
    fs::remove(get_block_path(block_index));
    throw std::runtime_error(fmt::format("the cached {} cannot be read ({}); resume the run to compute it again",
                                         get_block_path(block_index).string(), error.what()));
  }
}

fs::path StatisticsCache::get_block_path(int block_index) const {
  return directory_ / fmt::format("block-{:03}.h5", block_index);
}

FileDescriptor acquire_cache_lock(const std::string& key, const Project& project, const Job& job) {
  constexpr std::chrono::milliseconds kPollInterval(200);
  const std::filesystem::path directory =
      project_files::create_internal_directory(project.get_path(), ".turns", compute_hash(key));
  for (;; std::this_thread::sleep_for(kPollInterval)) {
    if (FileDescriptor lock = try_lock_directory(directory)) return lock;
    job.throw_if_stopped();
    if (job.on_progress) job.on_progress({.message = "waiting for another process to compute shared data"});
  }
}

}  // namespace espalier
