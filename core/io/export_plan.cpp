#include "core/io/export_plan.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <deque>
#include <future>

#include "core/common/atomic_files.h"
#include "core/common/job.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kWriteChunkBytes = 16 << 20;
/// Overlaps the reading, packing and writing of three layers.
constexpr std::size_t kMaxLayersInFlight = 3;

bool is_mount_point(const fs::path& directory) {
  struct stat directory_stat{};
  struct stat parent_stat{};
  return stat(directory.c_str(), &directory_stat) == 0 && stat(directory.parent_path().c_str(), &parent_stat) == 0 &&
         directory_stat.st_dev != parent_stat.st_dev;
}

void require_unused_path(const fs::path& destination, bool is_single_file) {
  if (!fs::exists(fs::symlink_status(destination))) return;
  if (is_single_file || !fs::is_directory(destination) || !fs::is_empty(destination)) {
    throw InputError("{} already exists, and an export never overwrites. Specify a new {}", destination.string(),
                     is_single_file ? "file" : "directory");
  }
  if (is_mount_point(destination) || fs::equivalent(destination, ".")) {
    throw InputError("cannot export to {}: it is a mount point or the working directory. Specify a new subdirectory",
                     destination.string());
  }
}

class ExportWriter {
 public:
  ExportWriter(const ExportPlan& plan, const fs::path& path, const Job& job) : plan_(plan), job_(job) {
    for (const auto& [name, text] : plan.small_files) create_file(path / name).write(text);
    for (const PlannedFile& planned : plan.files) {
      FileWriter& file = create_file(plan.is_single_file ? path : path / planned.name);
      file.write_at(planned.byte_count - 1, std::array{std::byte{}});
      file.write(planned.header);
      for (const auto& [name, offset] : planned.offsets) locations_[name] = {&file, offset};
    }
  }

  void write() {
    ProgressMeter meter(job_, static_cast<double>(plan_.get_byte_count()));
    std::deque<std::future<void>> in_flight;
    auto next = plan_.tensors.begin();
    for (const PlannedTensors& oldest : plan_.tensors) {
      for (; next != plan_.tensors.end() && in_flight.size() < kMaxLayersInFlight; ++next) {
        in_flight.push_back(std::async(std::launch::async, [this, next] { write(*next); }));
      }
      meter.begin_step("writing " + oldest.layouts.begin()->first);
      in_flight.front().get();
      in_flight.pop_front();
      meter.advance_progress(static_cast<double>(oldest.get_byte_count()));
    }
    for (FileWriter& file : files_) file.sync();
  }

 private:
  struct TensorLocation {
    const FileWriter* file;
    std::uintmax_t offset;
  };

  FileWriter& create_file(const fs::path& path) {
    fs::create_directories(path.parent_path());
    return files_.emplace_back(path);
  }

  void write(const PlannedTensors& planned) const {
    const NamedTensors tensors = planned.produce();
    for (const auto& [name, layout] : planned.layouts) {
      const TensorView& tensor = tensors.at(name);
      if (get_layout(tensor) != layout || tensor.bytes.size() != layout.get_byte_count()) {
        throw std::logic_error(fmt::format("the dtype or shape of {} differs from the export plan", name));
      }
      const auto [file, offset] = locations_.at(name);
      for (std::size_t written_bytes = 0; written_bytes < tensor.bytes.size(); written_bytes += kWriteChunkBytes) {
        job_.throw_if_stopped();
        file->write_at(
            offset + written_bytes,
            tensor.bytes.subspan(written_bytes, std::min(kWriteChunkBytes, tensor.bytes.size() - written_bytes)));
      }
    }
  }

  const ExportPlan& plan_;
  const Job& job_;
  std::deque<FileWriter> files_;
  std::map<std::string, TensorLocation> locations_;
};

}  // namespace

std::uintmax_t PlannedTensors::get_byte_count() const {
  std::uintmax_t bytes = 0;
  for (const auto& [name, layout] : layouts) bytes += layout.get_byte_count();
  return bytes;
}

PlannedTensors plan_tensor(const std::string& name, const TensorLayout& layout, std::function<TensorView()> produce) {
  return {{{name, layout}}, [name, produce = std::move(produce)] { return NamedTensors{{name, produce()}}; }};
}

std::uintmax_t ExportPlan::get_byte_count() const {
  std::uintmax_t bytes = 0;
  for (const auto& [name, text] : small_files) bytes += text.size();
  for (const PlannedFile& file : files) bytes += file.byte_count;
  return bytes;
}

void validate_destination(const ExportPlan& plan, const fs::path& source, const fs::path& destination) {
  const fs::path path = resolve_path(destination);
  if (is_subpath(path, resolve_path(source))) {
    throw InputError("cannot export to {}: it is inside the source model's directory. Choose another path",
                     path.string());
  }
  require_writable(path.parent_path());
  require_unused_path(path, plan.is_single_file);
  remove_abandoned_outputs(path.parent_path());
  require_disk_space(path, plan.get_byte_count());
}

void write_export(const ExportPlan& plan, const fs::path& source, const fs::path& destination, const Job& job) {
  validate_destination(plan, source, destination);
  const fs::path path = resolve_path(destination);
  const StagedOutput staged(path);
  try {
    ExportWriter(plan, staged.get_path(), job).write();
  } catch (const std::runtime_error&) {
    // Writing from a truncated mapping fails with EFAULT; report the modified source file as the cause.
    plan.require_source_unchanged();
    throw;
  }
  plan.require_source_unchanged();
  staged.commit();
}

}  // namespace espalier
