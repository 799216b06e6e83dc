#include "app/slurm/slurm_sweep.h"

#include <fmt/ranges.h>

#include <QCoreApplication>
#include <QUuid>
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "app/inputs/inputs.h"
#include "app/slurm/slurm.h"
#include "app/tasks/command_line.h"
#include "app/tasks/tasks.h"
#include "core/api/engine.h"
#include "core/common/atomic_files.h"
#include "core/common/files.h"
#include "core/common/json.h"
#include "core/config/host_memory.h"
#include "core/config/run_record.h"
#include "core/project/project_files.h"

namespace espalier::tasks {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSweepsDirectory = "sweeps";
constexpr const char* kPlanFile = "plan.json";
/// Contains the return value of `slurm::submit_array`.
constexpr const char* kActiveMarkerFile = "open";
/// The smallest supported data-center GPUs, such as the A10 and the L4, have 24 GB of VRAM.
constexpr std::int64_t kAssumedGpuBytes = 24'000'000'000;
constexpr std::string_view kNamePrefix = "espalier-";

bool is_sweep_name(std::string_view name) {
  return name.starts_with(kNamePrefix) && name.find_first_not_of("0123456789abcdef", kNamePrefix.size()) == name.npos;
}

bool is_regular_non_symlink(const fs::path& path) {
  return fs::is_regular_file(fs::symlink_status(path));
}

nlohmann::json read_plan(const fs::path& directory) {
  if (!is_regular_non_symlink(directory / kPlanFile))
    throw InputError("{} is missing, or is a symlink", (directory / kPlanFile).string());
  return read_json_file(directory / kPlanFile);
}

std::string read_log_tail(const fs::path& log_path) {
  constexpr int kMaxLines = 4;
  constexpr std::size_t kMaxBytes = 1000;
  if (!is_regular_non_symlink(log_path)) return "its task never started";
  const MappedFile file(log_path);
  const std::string_view text =
      file.get_text().substr(file.get_text().size() - std::min(file.get_text().size(), kMaxBytes));
  const QStringList lines = QString::fromUtf8(text).trimmed().split('\n');
  return fmt::format("{} ends:\n{}", log_path.string(),
                     lines.last(std::min<qsizetype>(kMaxLines, lines.size())).join('\n').toStdString());
}

/// In an installed package this is the launcher script, which locates PyTorch.
std::string get_cli_executable_path() {
  const QString directory = qEnvironmentVariable("ESPALIER_PROGRAMS", QCoreApplication::applicationDirPath());
  return directory.toStdString() + "/espalier-cli";
}

}  // namespace

SlurmSweep::SlurmSweep(const fs::path& project_path, const std::string& name)
    : project_path_(Project::open(project_path).get_path()), name_(name) {
  if (!is_sweep_name(name)) throw InputError("{} is not the name of a sweep", name);
  directory_ = project_files::create_internal_directory(project_path_, kSweepsDirectory, name);
}

SlurmSweep SlurmSweep::submit(const Sweep& sweep, const fs::path& project_path, const std::string& device,
                              const std::vector<std::string>& sbatch_options, const Job& job) {
  if (!slurm::is_installed()) throw InputError("Slurm's sbatch is not on the PATH. Start the sweep on a login node");
  Project::validate_writable(project_path);
  const bool uses_gpu = device.empty() ? slurm::requests_gpu(sbatch_options) : device != "cpu";
  if (uses_gpu && !engine::has_cuda_support()) {
    throw InputError(
        "this build has no CUDA kernels, so every task would fail on its GPU. Run installers/setup.sh build again on "
        "this host");
  }
  const auto gpu_capacity = uses_gpu ? std::optional(get_memory_limit().value_or(kAssumedGpuBytes)) : std::nullopt;

  nlohmann::json runs = nlohmann::json::array();
  std::map<std::string, ModelSource> models;
  std::set<std::pair<std::string, std::string>> fetched_sources;
  for (PlannedRun& run : plan_sweep(sweep)) {
    if (!models.contains(run.model)) models[run.model] = resolve_model(run.model, job);
    const ModelSource& model = models.at(run.model);
    make_sources_absolute(run.recipe);
    const Recipe resolved_recipe = engine::resolve_recipe_for_host(run.recipe, model, gpu_capacity);
    const bool is_new =
        fetched_sources.emplace(resolved_recipe.calibration.source, resolved_recipe.evaluation.source).second;
    if (is_new && engine::get_model_kind(model) == ModelKind::language) load_run_corpora(resolved_recipe, job);
    runs.push_back({{"model", model.name}, {"revision", model.revision}, {"recipe", resolved_recipe}});
  }

  const SlurmSweep submitted(
      Project::open_or_create(project_path).get_path(),
      std::string(kNamePrefix) + QUuid::createUuid().toString(QUuid::Id128).left(12).toStdString());
  replace_file(submitted.directory_ / kPlanFile,
               to_json_text({{"runs", runs}, {"device", device}, {"keeps_weights", sweep.keeps_weights}}, 2));
  const std::string command =
      fmt::format(R"({} sweep-task {} {} "$SLURM_ARRAY_TASK_ID")", quote_for_shell(get_cli_executable_path()),
                  quote_for_shell(submitted.project_path_), submitted.name_);
  try {
    replace_file(submitted.directory_ / kActiveMarkerFile,
                 slurm::submit_array(submitted.name_, runs.size(), command, submitted.directory_, sbatch_options));
  } catch (const InputError&) {
    fs::remove_all(submitted.directory_);
    throw;
  }
  return submitted;
}

std::vector<SlurmSweep> SlurmSweep::list_active(const fs::path& project_path) {
  std::vector<SlurmSweep> sweeps;
  const fs::path directory = project_files::get_runs_directory(resolve_path(project_path)) / kSweepsDirectory;
  if (!slurm::is_installed() || !fs::is_directory(fs::symlink_status(directory))) return sweeps;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) {
    const std::string name = entry.path().filename();
    if (is_sweep_name(name) && !entry.is_symlink() && is_regular_non_symlink(entry.path() / kActiveMarkerFile)) {
      sweeps.emplace_back(project_path, name);
    }
  }
  return sweeps;
}

std::size_t SlurmSweep::get_task_count() const {
  return read_plan(directory_).at("runs").size();
}

SlurmSweep::Status SlurmSweep::get_status() const {
  const std::set<std::size_t> queued_indices = slurm::list_queued_tasks(name_, read_submission());
  const nlohmann::json runs = read_plan(directory_).at("runs");
  Status status{.queued_count = queued_indices.size()};
  for (std::size_t task_index = 0; task_index < runs.size(); ++task_index) {
    if (queued_indices.contains(task_index)) continue;
    RunRecord& run =
        status.finished_runs.emplace_back(find_task_run(task_index)
                                              .value_or(RunRecord{.model = {.name = runs[task_index].at("model")},
                                                                  .recipe = runs[task_index].at("recipe")}));
    if (!is_resumable(run)) continue;
    run.state = RunState::failed;
    run.failure_reason = read_log_tail(slurm::get_log_path(directory_, task_index));
  }
  return status;
}

void SlurmSweep::cancel() const {
  slurm::cancel_array(name_, read_submission());
  mark_inactive();
}

std::string SlurmSweep::get_cancel_command() const {
  return fmt::format("scancel {}", fmt::join(slurm::make_cancel_arguments(name_, read_submission()), " "));
}

std::string SlurmSweep::read_submission() const {
  return is_regular_non_symlink(directory_ / kActiveMarkerFile)
             ? std::string(MappedFile(directory_ / kActiveMarkerFile).get_text())
             : "";
}

void SlurmSweep::mark_inactive() const {
  fs::remove(directory_ / kActiveMarkerFile);
}

RunRecord SlurmSweep::run_task(std::size_t task_index, const Job& job, const engine::RunObserver& observer) const {
  const nlohmann::json plan = read_plan(directory_);
  const nlohmann::json& planned_run = plan.at("runs").at(task_index);
  std::optional<RunRecord> run = find_task_run(task_index);
  if (!run) {
    const auto record_run_id = [&](const RunRecord& started_run) {
      if (started_run.layers.empty()) replace_file(get_run_id_path(task_index), started_run.id);
      if (observer) observer(started_run);
    };
    const std::string model = pin_revision(planned_run.at("model"), planned_run.value("revision", ""));
    const Recipe recipe = planned_run.at("recipe");
    if (engine::resolve_recipe(recipe, resolve_model(model, job), plan.at("device")).calibration.source !=
        recipe.calibration.source) {
      throw InputError(
          "this node's device cannot generate the sweep's calibration data. Submit it again with --calibration");
    }
    run = compress_model(model, recipe, project_path_, plan.at("device"), job, record_run_id);
  } else if (is_resumable(*run)) {
    run = resume_run(project_path_, run->id, plan.at("device"), job, observer);
  }
  if (!plan.at("keeps_weights")) Project::open(project_path_).discard_weights(run->id);
  return *run;
}

fs::path SlurmSweep::get_run_id_path(std::size_t task_index) const {
  return directory_ / fmt::format("task-{}.run", task_index);
}

std::optional<RunRecord> SlurmSweep::find_task_run(std::size_t task_index) const {
  if (!is_regular_non_symlink(get_run_id_path(task_index))) return std::nullopt;
  try {
    return Project::open(project_path_).read_run(std::string(MappedFile(get_run_id_path(task_index)).get_text()));
  } catch (const InputError&) {
    // The run was deleted or is corrupt.
    return std::nullopt;
  }
}

}  // namespace espalier::tasks
