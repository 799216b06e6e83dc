#pragma once

#include <optional>
#include <string>
#include <vector>

#include "app/tasks/sweep.h"
#include "core/config/recipe.h"
#include "core/config/runtime.h"
#include "core/datasets/image.h"
#include "core/project/project_copier.h"

namespace espalier::cli {

enum class Command {
  annotate,
  archive,
  compress,
  ablation,
  delete_run,
  estimate,
  evaluate,
  export_run,
  import_model,
  recipe,
  resume,
  runs,
  save_as,
  segment,
  self_test,
  models,
  speed,
  sweep,
  sweep_task
};

/// The parsed command line.
struct CommandArgs {
  Command command = Command::runs;
  std::string model;  ///< Empty if a run is to be evaluated.
  std::string project_path;
  std::optional<std::string> run_id;
  Recipe recipe;  ///< The `evaluate` and `ablation` commands use only its evaluation settings.
  tasks::Sweep sweep;
  std::string image_path;
  std::string import_path;
  Prompt prompt;
  std::string device;
  std::string destination;
  OverwritePolicy on_existing = OverwritePolicy::reject;
  std::string revision;
  ExportFormat format = ExportFormat::dense;
  std::optional<std::string> name;
  std::optional<std::string> notes;
  bool only_weights = false;
  CopyOptions archive_settings;
  bool uses_slurm = false;
  bool waits_for_completion = true;
  std::vector<std::string> sbatch_options;
  std::size_t task_index = 0;

  bool prints_json = false;
};

/// Returns false if it printed --help or --version. Throws InputError on a usage error, with `args.prints_json`
/// already set.
bool parse_arguments(int argc, const char* const* argv, CommandArgs& args);

}  // namespace espalier::cli
