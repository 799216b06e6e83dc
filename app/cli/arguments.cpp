#include "app/cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <map>

#include "app/cli/commands.h"
#include "app/cli/recipe_options.h"
#include "app/inputs/inputs.h"
#include "core/common/errors.h"
#include "core/project/project.h"

namespace espalier::cli {
namespace {

CLI::App& add_command(CLI::App& app, CommandArgs& args, Command command, const char* name, const char* description) {
  CLI::App& subcommand = *app.add_subcommand(name, description);
  subcommand.callback([&args, command] { args.command = command; });
  subcommand.add_flag("--json")->description("Print one JSON object");
  return subcommand;
}

void add_project_option(CLI::App& command, CommandArgs& args) {
  command.add_option("PROJECT", args.project_path, "The project's .h5 file")->required();
}

void add_run_option(CLI::App& command, CommandArgs& args, const std::string& default_run = "the newest") {
  command.add_option("--run", args.run_id, "The run's id. Default: " + default_run);
}

void add_device_option(CLI::App& command, CommandArgs& args) {
  command.add_option("--device", args.device, "cpu, cuda or cuda:N. Default: the GPU, if there is one");
}

void add_revision_option(CLI::App& command, CommandArgs& args) {
  command.add_option("--revision", args.revision, "The commit, branch or tag of a Hugging Face id. Default: main");
}

void add_overwrite_flag(CLI::App& command, CommandArgs& args) {
  command.add_flag_callback(
      "--overwrite", [&args] { args.on_existing = OverwritePolicy::replace; },
      "Replace the file that --out names, if it exists");
}

void add_compress_command(CLI::App& app, CommandArgs& args, RecipeOptions& options) {
  CLI::App& command = add_command(app, args, Command::compress, "compress", "Prune or quantize a model");
  command.add_option("MODEL", args.model, "Model directory, checkpoint file or Hugging Face id")->required();
  command.add_option("--project", args.project_path, "Project .h5 file for the run; created if missing")->required();
  add_revision_option(command, args);
  options.add_options(command);
  add_device_option(command, args);
}

void add_recipe_command(CLI::App& app, CommandArgs& args, RecipeOptions& options) {
  CLI::App& command = add_command(app, args, Command::recipe, "recipe", "Save a recipe as JSON, for --recipe");
  command.add_option("PROJECT", args.project_path, "Project whose run provides the base recipe");
  add_run_option(command, args);
  command.add_option("--out", args.destination, "Output file. Default: standard output");
  add_overwrite_flag(command, args);
  options.add_options(command);
}

void add_evaluate_command(CLI::App& app, CommandArgs& args) {
  CLI::App& command = add_command(app, args, Command::evaluate, "evaluate", "Evaluate a model or a run");
  EvaluationSpec& evaluation = args.recipe.evaluation;
  command.add_option("MODEL", args.model, "A model, or a project's .h5 file")->required();
  add_revision_option(command, args);
  add_run_option(command, args);
  command.add_option("--eval", evaluation.source, "File, directory, wikitext2 or c4. Default: the sample text");
  command.add_option("--eval-column", evaluation.column, "Table column or JSON key of the evaluation text");
  command.add_option("--length", evaluation.sequence_length,
                     "Sequence length. Default: the run's, or 2048 for a model");
  command.add_option("--eval-count", evaluation.sample_count, "Evaluate the first N sequences or images");
  command.add_option("--annotations", args.recipe.sam.annotations_path, "For Segment Anything: COCO annotations");
  command.add_option("--detections", args.recipe.sam.detections_path, "COCO detection results, used as prompts");
  add_device_option(command, args);
}

void add_export_command(CLI::App& app, CommandArgs& args) {
  CLI::App& command = add_command(app, args, Command::export_run, "export", "Export a run's compressed model");
  command.add_option("PROJECT", args.model, "The project's .h5 file, or a packed export to convert")->required();
  add_run_option(command, args);
  std::map<std::string, ExportFormat> formats;
  std::string help = "Formats:";
  for (const ExportFormatInfo& format : kExportFormats) {
    formats.emplace(format.name, format.format);
    help += fmt::format("\n  {:<20}{} Loads in: {}", format.name, format.summary, format.loaders);
  }
  const auto set_format = [&args, formats](const std::string& name) { args.format = formats.at(name); };
  command.add_option_function<std::string>("--format", set_format, "See below. Default: dense")
      ->check(CLI::IsMember(formats));
  command.footer(help);
  command.add_option("--out", args.destination, "A new or empty directory, or a new .gguf file")->required();
}

void add_import_command(CLI::App& app, CommandArgs& args, RecipeOptions& options) {
  CLI::App& command = add_command(app, args, Command::import_model, "import", "Add another tool's export as a run");
  add_project_option(command, args);
  command.add_option("FILE", args.import_path, "A GGUF file, or a compressed-tensors directory")->required();
  command.add_option("--reference", args.model, "The model that it was made from. Default: that of the newest run");
  add_revision_option(command, args);
  options.add_data_options(command);
  add_device_option(command, args);
  command.footer("The calibration and evaluation options default to those of the project's newest run.");
}

void add_resume_command(CLI::App& app, CommandArgs& args) {
  CLI::App& command = add_command(app, args, Command::resume, "resume", "Resume an interrupted run");
  add_project_option(command, args);
  add_run_option(command, args, "the newest unfinished one");
  add_device_option(command, args);
}

void add_segment_command(CLI::App& app, CommandArgs& args) {
  CLI::App& command = add_command(app, args, Command::segment, "segment", "Predict a mask for an image");
  command.add_option("MODEL", args.model, "Segment Anything, its packed export, or a project's .h5 file")->required();
  command.add_option("IMAGE", args.image_path, "Input image file")->required();
  add_run_option(command, args);
  Prompt& prompt = args.prompt;
  command.add_option_function<std::string>(
      "--box", [&prompt](const std::string& text) { prompt.box = parse_box(text); },
      "X0,Y0,X1,Y1, in pixels from the top left");
  for (const bool is_foreground : {true, false}) {
    const auto add_points = [&prompt, is_foreground](const std::vector<std::string>& texts) {
      for (const std::string& text : texts) prompt.clicks.push_back(parse_click(text, is_foreground));
    };
    command
        .add_option_function<std::vector<std::string>>(
            is_foreground ? "--point" : "--outside", add_points,
            is_foreground ? "Foreground point X,Y; repeatable" : "Background point X,Y; repeatable")
        ->allow_extra_args(false);
  }
  command.add_option("--out", args.destination, "A new PNG file")->required();
  add_overwrite_flag(command, args);
  add_revision_option(command, args);
  add_device_option(command, args);
}

void add_speed_command(CLI::App& app, CommandArgs& args) {
  CLI::App& command = add_command(app, args, Command::speed, "speed", "Benchmark a 2:4 run on sparse tensor cores");
  add_project_option(command, args);
  add_run_option(command, args);
  add_device_option(command, args);
}

void add_sweep_command(CLI::App& app, CommandArgs& args, SweepOptions& options) {
  CLI::App& command = add_command(app, args, Command::sweep, "sweep", "Run a parameter sweep");
  command.add_option("--project", args.project_path, "Project .h5 file for the runs; created if missing")->required();
  add_revision_option(command, args);
  options.add_options(command);
  add_device_option(command, args);
  CLI::Option* slurm = command.add_flag("--slurm", args.uses_slurm, "Submit the runs as one Slurm job array");
  command.add_option("--sbatch", args.sbatch_options, "One option for sbatch, as in --sbatch=--gres=gpu:1; repeatable")
      ->allow_extra_args(false)
      ->needs(slurm);
  command.add_flag("--detach{false}", args.waits_for_completion, "Return as soon as the array is submitted")
      ->needs(slurm);
}

void add_sweep_task_command(CLI::App& app, CommandArgs& args) {
  CLI::App& command = add_command(app, args, Command::sweep_task, "sweep-task", "Run one task of a --slurm sweep");
  add_project_option(command, args);
  command.add_option("SWEEP", args.name)->required();
  command.add_option("INDEX", args.task_index)->required();
  command.group("");
}

void add_copy_commands(CLI::App& app, CommandArgs& args) {
  CLI::App& archive = add_command(app, args, Command::archive, "archive", "Write a project to a zip archive");
  add_project_option(archive, args);
  archive.add_option("--out", args.destination, "A new .zip file")->required();
  archive.add_flag("--without-weights{false}", args.archive_settings.include_weights,
                   "Keep only masks, heatmaps and metrics");
  archive.add_flag("--with-private-data", args.archive_settings.include_private_data,
                   "Include the tokens of your texts, notes, masks of your images, and absolute paths");

  CLI::App& save_as = add_command(app, args, Command::save_as, "save-as", "Copy a project");
  add_project_option(save_as, args);
  save_as.add_option("--out", args.destination, "A new .h5 file")->required();
}

void add_estimate_command(CLI::App& app, CommandArgs& args, RecipeOptions& options) {
  CLI::App& command = add_command(app, args, Command::estimate, "estimate", "Estimate run time, memory and disk");
  command.add_option("MODEL", args.model, "A local or cached model")->required();
  add_revision_option(command, args);
  command.add_option("--project", args.project_path, "Project whose cached results the run could reuse");
  options.add_options(command);
  add_device_option(command, args);
}

void add_ablation_command(CLI::App& app, CommandArgs& args) {
  CLI::App& command =
      add_command(app, args, Command::ablation, "damage", "Ablation: rank blocks and projections by KL divergence");
  add_project_option(command, args);
  add_run_option(command, args);
  command.add_option("--eval-count", args.recipe.evaluation.sample_count,
                     "Use the first N sequences. Default: 1024 tokens in total, or 8192 on a GPU");
  add_device_option(command, args);
}

void add_annotate_command(CLI::App& app, CommandArgs& args) {
  CLI::App& command = add_command(app, args, Command::annotate, "annotate", "Set a run's name or notes");
  add_project_option(command, args);
  add_run_option(command, args);
  command.add_option_function<std::string>(
      "--name", [&args](const std::string& text) { args.name = text; },
      "Display name, shown instead of the recipe; empty to clear");
  command.add_option_function<std::string>(
      "--notes", [&args](const std::string& text) { args.notes = text; }, "Replaces the run's notes");
}

void add_delete_command(CLI::App& app, CommandArgs& args) {
  CLI::App& command = add_command(app, args, Command::delete_run, "delete", "Delete a run permanently");
  add_project_option(command, args);
  command.add_option("--run", args.run_id, "The run's id")->required();
  command.add_flag("--only-weights", args.only_weights, "Keep its masks, heatmaps and metrics");
}

Recipe load_run_recipe(const CommandArgs& args) {
  if (!args.project_path.empty()) return Project::open(args.project_path).read_run(args.run_id).recipe;
  if (args.run_id) throw InputError("--run needs a project");
  return {};
}

Recipe load_newest_recipe(const std::string& project_path) {
  if (!std::filesystem::exists(project_path)) return {};
  const auto is_language = [](const RunRecord& run) { return run.kind == ModelKind::language; };
  return Project::open(project_path).find_run(is_language).value_or(RunRecord{}).recipe;
}

void resolve_project_argument(CommandArgs& args) {
  if (Project::has_project_extension(args.model)) {
    args.project_path = std::exchange(args.model, "");
  } else if (args.run_id) {
    throw InputError("--run needs a project, and {} does not end in .h5", args.model);
  }
}

}  // namespace

bool parse_arguments(int argc, const char* const* argv, CommandArgs& args) {
  args.prints_json = std::find(argv, argv + argc, std::string_view("--json")) != argv + argc;
  RecipeOptions options;
  SweepOptions sweep_options;
  CLI::App app("Prune and quantize pretrained models.", "espalier-cli");
  app.set_version_flag("--version", "espalier-cli " ESPALIER_VERSION);
  app.require_subcommand(0, 1);
  add_annotate_command(app, args);
  add_copy_commands(app, args);
  add_compress_command(app, args, options);
  add_ablation_command(app, args);
  add_delete_command(app, args);
  add_estimate_command(app, args, options);
  add_evaluate_command(app, args);
  add_export_command(app, args);
  add_import_command(app, args, options);
  add_recipe_command(app, args, options);
  add_resume_command(app, args);
  add_project_option(add_command(app, args, Command::runs, "runs", "List a project's runs"), args);
  add_device_option(add_command(app, args, Command::self_test, "selftest", "Check each kernel on this device"), args);
  add_command(app, args, Command::models, "models", "List the supported model families and their export formats");
  add_segment_command(app, args);
  add_speed_command(app, args);
  add_sweep_command(app, args, sweep_options);
  add_sweep_task_command(app, args);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help_or_version) {
    app.exit(help_or_version);
    return false;
  } catch (const CLI::ParseError& error) {
    throw InputError("{}. See --help", error.what());
  }
  if (app.get_subcommands().empty()) throw InputError("a command is required\n\n{}", app.help());
  if (args.command == Command::segment) resolve_project_argument(args);
  if (args.command == Command::compress || args.command == Command::estimate) args.recipe = options.make_recipe({});
  if (args.command == Command::recipe) args.recipe = options.make_recipe(load_run_recipe(args));
  if (args.command == Command::import_model)
    args.recipe = options.apply_main_options(load_newest_recipe(args.project_path));
  if (args.command == Command::sweep) args.sweep = sweep_options.make_sweep();
  if (args.command == Command::evaluate) validate_settings(args.recipe.evaluation);
  if (args.command == Command::evaluate || args.command == Command::export_run) resolve_project_argument(args);
  if (!args.revision.empty()) {
    if (args.model.empty() && args.sweep.models.empty())
      throw InputError("--revision needs a model; a run uses its stored revision");
    if (!args.model.empty()) args.model = pin_revision(args.model, args.revision);
    for (std::string& model : args.sweep.models) model = pin_revision(model, args.revision);
  }
  return true;
}

}  // namespace espalier::cli
