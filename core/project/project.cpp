#include "core/project/project.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <ranges>

#include "core/common/atomic_files.h"
#include "core/common/errors.h"
#include "core/project/project_files.h"
#include "core/project/run_artifact.h"

namespace espalier {
namespace {

namespace fs = std::filesystem;

// An empty file, such as mktemp creates, can be overwritten without data loss.
bool has_content(const fs::path& project_path) {
  return fs::exists(project_path) && !(fs::is_regular_file(project_path) && fs::is_empty(project_path));
}

void validate_existing_index(const fs::path& project_path) {
  if (!has_content(project_path)) return;
  if (!fs::is_regular_file(project_path))
    throw InputError("{} is not a file, so it cannot be a project", project_path.string());
  project_files::validate_index(project_path);
}

std::optional<RunRecord> try_read_header(const fs::path& run_directory) try {
  return project_files::read_run_header(run_directory);
} catch (const InputError&) {
  return std::nullopt;
}

bool is_run_directory(const fs::path& parent, const std::string& name) {
  return parse_run_id(name) && fs::is_directory(fs::symlink_status(parent / name));
}

/// Replaces the element of `entries` that has the same `key` as `entry`, or appends `entry`.
template <typename Entry>
void upsert_entry(std::vector<Entry>& entries, const Entry& entry, const auto& key) {
  const auto existing = std::ranges::find(entries, std::invoke(key, entry), key);
  (existing != entries.end() ? *existing : entries.emplace_back()) = entry;
}

FileDescriptor lock_idle_run(const fs::path& directory) {
  require_writable(directory);
  FileDescriptor lock = try_lock_directory(directory);
  if (!lock) throw InputError("run {} is still being written; stop it first", directory.filename().string());
  return lock;
}

}  // namespace

std::string format_run_id(std::time_t time) {
  return fmt::format("{:%Y%m%d-%H%M%S}", fmt::gmtime(time));
}

std::optional<std::time_t> parse_run_id(const std::string& text) {
  std::tm fields{};
  if (strptime(text.c_str(), "%Y%m%d-%H%M%S", &fields) == nullptr) return std::nullopt;
  const std::time_t time = timegm(&fields);
  return format_run_id(time) == text ? std::optional(time) : std::nullopt;
}

void assign_run_id(RunRecord& run, const std::vector<std::string>& existing_ids) {
  // The new id sorts last even within the same second, or after the clock was set back.
  const std::time_t now = std::time(nullptr);
  run.id = format_run_id(existing_ids.empty() ? now : std::max(now, *parse_run_id(existing_ids.back()) + 1));
  run.created_at = fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(now));
}

Project::Project(const fs::path& project_path) : path_(resolve_path(project_path)) {
  if (std::error_code ignored; fs::is_symlink(get_runs_directory(), ignored)) {
    throw InputError(
        "{} is a symlink, which a project does not follow. Move {} next to the actual runs directory, and link to it",
        get_runs_directory().string(), path_.filename().string());
  }
}

bool Project::has_project_extension(const fs::path& path) {
  return path.extension() == ".h5" || path.extension() == ".hdf5";
}

Project Project::open(const fs::path& project_path) {
  Project project(project_path);
  validate_existing_index(project.path_);
  if (!has_content(project.path_) && !fs::is_directory(project.get_runs_directory())) {
    throw InputError("there is no project at {}", project_path.string());
  }
  return project;
}

void Project::validate_writable(const fs::path& project_path) {
  const Project project(project_path);
  if (!has_project_extension(project.path_)) {
    throw InputError("{} cannot be a project: its name must end in .h5", project_path.string());
  }
  validate_existing_index(project.path_);
  require_writable(project.path_.parent_path());
  require_writable(project.get_runs_directory());
}

Project Project::open_or_create(const fs::path& project_path) {
  validate_writable(project_path);
  Project project(project_path);
  fs::create_directories(project.get_runs_directory());
  const FileDescriptor lock = lock_directory(project.get_runs_directory());
  if (!has_content(project.path_)) project.write_index();
  return project;
}

std::vector<RunRecord> Project::list_runs() const {
  std::vector<RunRecord> records;
  for (const std::string& id : list_run_ids()) {
    try {
      records.push_back(project_files::read_run(get_runs_directory() / id));
    } catch (const std::runtime_error& error) {
      const bool was_just_removed = !fs::exists(get_runs_directory() / id);
      if (!was_just_removed) records.push_back({.id = id, .state = RunState::failed, .failure_reason = error.what()});
    }
  }
  return records;
}

std::optional<RunRecord> Project::find_run(const std::function<bool(const RunRecord&)>& predicate) const {
  for (const std::string& id : list_run_ids() | std::views::reverse) {
    std::optional<RunRecord> run = try_read_header(get_runs_directory() / id);
    if (run && predicate(*run)) return run;
  }
  return std::nullopt;
}

RunRecord Project::read_run(const std::optional<std::string>& id) const {
  if (id) return project_files::read_run(get_run_directory(*id));
  const std::vector<std::string> ids = list_run_ids();
  if (ids.empty()) throw InputError("{} has no runs yet", path_.string());
  return read_run(ids.back());
}

TensorView Project::read_calibration_tokens(const std::string& run_id) const {
  return project_files::read_calibration_tokens(get_run_directory(run_id));
}

NamedTensors Project::read_layer_tensors(const std::string& run_id, const LayerRecord& layer,
                                         const std::vector<std::string>& names) const {
  return project_files::read_layer(get_run_directory(run_id), layer, names);
}

void Project::add_evaluation(const std::string& run_id, const Evaluation& evaluation) const {
  update_metadata(run_id, [&](RunRecord& run) {
    upsert_entry(run.evaluations, evaluation, [](const Evaluation& entry) {
      return std::tuple(entry.kind, entry.data_hash, entry.sequence_length);
    });
  });
}

void Project::add_speed_measurement(const std::string& run_id, const SpeedMeasurement& speed) const {
  update_metadata(run_id,
                  [&](RunRecord& run) { upsert_entry(run.speed_measurements, speed, &SpeedMeasurement::device); });
}

void Project::write_artifact(const std::string& run_id, const std::string& name, const RunArtifact& artifact) const {
  const fs::path directory = get_run_directory(run_id);
  require_writable(directory);
  project_files::write_artifact(directory, name, artifact);
}

RunArtifact Project::read_artifact(const std::string& run_id, const std::string& name) const {
  return project_files::read_artifact(get_run_directory(run_id), name);
}

void Project::update_metadata(const std::string& run_id, const std::function<void(RunRecord&)>& update) const {
  const fs::path directory = get_run_directory(run_id);
  require_writable(directory);
  const FileDescriptor lock = lock_directory(get_runs_directory());
  RunRecord run = project_files::read_run(directory);
  update(run);
  project_files::write_metadata(directory, run);
}

fs::path Project::get_runs_directory() const {
  return project_files::get_runs_directory(path_);
}

fs::path Project::get_run_directory(const std::string& run_id) const {
  if (!is_run_directory(get_runs_directory(), run_id)) {
    const std::vector<std::string> ids = list_run_ids();
    throw InputError("{} has no run \"{}\"{}", path_.string(), run_id,
                     ids.empty() ? "" : ". Its newest is " + ids.back());
  }
  return get_runs_directory() / run_id;
}

std::vector<std::string> Project::list_run_ids() const {
  if (!fs::is_directory(get_runs_directory())) {
    throw InputError("the project's runs directory {} is missing. Move or rename that directory along with {}",
                     get_runs_directory().string(), path_.filename().string());
  }
  std::vector<std::string> ids;
  for (const fs::directory_entry& entry : fs::directory_iterator(get_runs_directory())) {
    const std::string name = entry.path().filename();
    if (parse_run_id(name) && !entry.is_symlink() && entry.is_directory()) ids.push_back(name);
  }
  std::ranges::sort(ids);
  return ids;
}

void Project::write_index() const {
  project_files::Index project_index;
  for (const std::string& id : list_run_ids())
    project_index.add_run(try_read_header(get_runs_directory() / id).value_or(RunRecord{.id = id}));
  project_files::write_index(path_, project_index);
}

void Project::add_to_index(const RunRecord& run) const {
  project_files::Index project_index;
  try {
    project_index = project_files::read_index(path_);
  } catch (const InputError&) {
    return write_index();
  }
  project_index.add_run(run);
  if (project_index.run_ids != list_run_ids()) return write_index();
  project_files::write_index(path_, project_index);
}

void Project::remove_run(const std::string& run_id) const {
  const fs::path directory = get_run_directory(run_id);
  const FileDescriptor run_lock = lock_idle_run(directory);
  const FileDescriptor project_lock = lock_directory(get_runs_directory());
  {
    // The rename removes the run atomically. After a crash, the next new run deletes the remaining files.
    const StagedPath staged(directory);
    fs::rename(directory, staged.get_path());
  }
  try {
    write_index();
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch)
    // The run is deleted. The directory listing is authoritative, and the next new run rewrites a stale index.
  }
}

RunRecord Project::duplicate_run(const std::string& run_id) const {
  const fs::path directory = get_run_directory(run_id);
  const FileDescriptor run_lock = lock_idle_run(directory);
  const FileDescriptor project_lock = lock_directory(get_runs_directory());
  RunRecord copy = project_files::read_run(directory);
  assign_run_id(copy, list_run_ids());
  copy.name = get_run_title(copy) + " (copy)";

  StagedPath staged(get_runs_directory() / copy.id);
  fs::create_directory(staged.get_path());
  project_files::copy_run_files(directory, staged.get_path(), copy, [](const std::string&) { return true; }, {});
  project_files::write_run(staged.get_path(), copy, project_files::read_calibration_tokens(directory));
  project_files::write_metadata(staged.get_path(), copy);
  staged.commit();
  add_to_index(copy);
  return copy;
}

void Project::discard_weights(const std::string& run_id) const {
  const fs::path directory = get_run_directory(run_id);
  const FileDescriptor run_lock = lock_idle_run(directory);
  const RunRecord record = project_files::read_run(directory);
  if (record.state != RunState::done) throw InputError("run {} is not done, and needs its weights to resume", run_id);
  // Update the metadata first, so that a crash cannot leave `has_weights` true after weights were deleted.
  update_metadata(run_id, [](RunRecord& run) { run.has_weights = false; });
  for (int block_index = 0; block_index < record.get_finished_block_count(); ++block_index)
    project_files::drop_weights(directory, block_index);
  project_files::drop_embeddings(directory);
}

MappedTensors map_layer_tensors(const Project& project, const std::string& run_id, const LayerRecord& layer) {
  if (!parse_run_id(run_id)) throw InputError("\"{}\" is not a run id", run_id);
  return project_files::map_layer(project_files::get_runs_directory(project.get_path()) / run_id, layer);
}

}  // namespace espalier
