#include <QCoreApplication>
#include <iostream>
#include <mutex>

#include "app/cli/arguments.h"
#include "app/cli/command_result.h"
#include "app/cli/commands.h"
#include "app/cli/progress_printer.h"
#include "app/cli/stop_signal_handler.h"
#include "app/slurm/slurm_sweep.h"
#include "app/tasks/command_line.h"
#include "app/tasks/tasks.h"
#include "core/config/run_record.h"

namespace espalier::cli {
namespace {

constexpr int kExitFailure = 1;
constexpr int kExitInvalidInput = 2;

/// Holds the latest `RunRecord`, so that an interrupted command can print its saved blocks and the resume command.
class RunTracker {
 public:
  engine::RunObserver make_observer() {
    return [this](const RunRecord& run) {
      const std::scoped_lock lock(mutex_);
      run_ = run;
    };
  }

  std::string get_resume_hint(const CommandArgs& args) const {
    const std::scoped_lock lock(mutex_);
    if (!run_ || !is_resumable(*run_)) return "";
    std::string resume_arguments = fmt::format("{} --run {}", tasks::quote_for_shell(args.project_path), run_->id);
    if (!args.device.empty()) resume_arguments += " --device " + args.device;
    return fmt::format("{} of {} blocks are saved. To resume:\n  espalier-cli resume {}\n",
                       run_->get_finished_block_count(), run_->block_count, resume_arguments);
  }

 private:
  mutable std::mutex mutex_;
  std::optional<RunRecord> run_;
};

CommandResult dispatch_command(const CommandArgs& args, const std::stop_token& stop_token,
                               const engine::RunObserver& observer) {
  ProgressPrinter printer;
  const Job job{stop_token, [&](const Progress& progress) { printer.print_progress(progress); }};

  switch (args.command) {
    case Command::compress:
      return make_run_result(
          tasks::compress_model(args.model, args.recipe, args.project_path, args.device, job, observer));
    case Command::import_model:
      return make_run_result(tasks::import_model(args.import_path, args.model, args.recipe, args.project_path,
                                                 args.device, job, observer));
    case Command::resume:
      return make_run_result(tasks::resume_run(args.project_path, args.run_id, args.device, job, observer));
    case Command::evaluate:
      if (!args.project_path.empty()) {
        return make_evaluation_result(
            tasks::evaluate_run(args.project_path, args.run_id, args.recipe, args.device, job));
      }
      validate_settings(args.recipe, ModelKind::language);
      return make_evaluation_result(tasks::evaluate_model(args.model, args.recipe.evaluation, args.device, job));
    case Command::export_run:
      return make_export_result(
          args.destination, args.format,
          args.project_path.empty()
              ? tasks::convert_model(args.model, args.format, args.destination, job)
              : tasks::export_run(args.project_path, args.run_id, args.format, args.destination, job));
    case Command::recipe:
      if (!args.destination.empty()) save_recipe(args.recipe, args.destination, args.on_existing);
      return make_recipe_result(args.recipe, args.destination);
    case Command::segment:
      return run_segment_command(args, job);
    case Command::speed:
      return make_speed_result(tasks::measure_speed(args.project_path, args.run_id, args.device, job));
    case Command::self_test:
      return make_self_test_result(engine::summarize_device(args.device).name, engine::run_self_test(args.device));
    case Command::models:
      return make_family_list_result(engine::list_supported_families());
    case Command::sweep:
      return args.uses_slurm ? run_slurm_sweep_command(args, job) : run_sweep_command(args, job, observer);
    case Command::sweep_task:
      return make_run_result(
          tasks::SlurmSweep(args.project_path, args.name.value()).run_task(args.task_index, job, observer));
    case Command::archive:
    case Command::save_as:
      return run_copy_command(args, job);
    case Command::estimate:
      return run_estimate_command(args);
    case Command::ablation:
      return run_ablation_command(args, job);
    case Command::annotate:
      return run_annotate_command(args);
    case Command::delete_run:
      return run_delete_command(args);
    case Command::runs:
      return make_run_list_result(Project::open(args.project_path).list_runs());
  }
  throw std::logic_error("unknown command");
}

int run_cli(int argc, char** argv) {
  const StopSignalHandler stop_signals;
  CommandArgs args;
  RunTracker tracker;
  const auto report_error = [&](const std::exception& error, int exit_code) {
    std::cerr << fmt::format("espalier-cli: {}\n{}", error.what(), tracker.get_resume_hint(args));
    if (args.prints_json) std::cout << make_error_result(error.what()).json;
    return exit_code;
  };
  try {
    // Numbers are parsed before Qt adopts the user's locale, which may have a decimal comma.
    if (!parse_arguments(argc, argv, args)) return 0;
    const QCoreApplication application(argc, argv);
    const CommandResult result = dispatch_command(args, stop_signals.get_stop_token(), tracker.make_observer());
    std::cout << (args.prints_json ? result.json : result.text) << std::flush;
    if (std::cout) return result.is_failure ? kExitFailure : 0;
    std::cerr << "espalier-cli: the command succeeded, but its result cannot be written to standard output\n";
    return kExitFailure;
  } catch (const Cancelled& error) {
    return report_error(error, StopSignalHandler::get_exit_code());
  } catch (const ServiceError& error) {
    return report_error(error, kExitFailure);
  } catch (const InputError& error) {
    return report_error(error, kExitInvalidInput);
  } catch (const std::exception& error) {
    return report_error(error, kExitFailure);
  }
}

}  // namespace
}  // namespace espalier::cli

int main(int argc, char** argv) try { return espalier::cli::run_cli(argc, argv); } catch (...) {
  return espalier::cli::kExitFailure;
}
