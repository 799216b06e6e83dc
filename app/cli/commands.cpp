#include "app/cli/commands.h"

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <nlohmann/json.hpp>
#include <ranges>

#include "app/cli/progress_printer.h"
#include "app/cli/stop_signal_handler.h"
#include "app/inputs/images.h"
#include "app/slurm/slurm.h"
#include "app/slurm/slurm_sweep.h"
#include "app/tasks/tasks.h"
#include "core/common/files.h"
#include "core/common/numbers.h"

namespace espalier::cli {
namespace {

std::vector<float> parse_numbers(std::string text, std::string_view pattern) {
  std::erase(text, ' ');
  std::vector<float> numbers;
  bool is_valid = std::ranges::count(text, ',') == std::ranges::count(pattern, ',') && !text.empty();
  for (const auto& part : std::views::split(text, ',')) {
    float& number = numbers.emplace_back();
    is_valid = is_valid && try_parse_number(std::string_view(part), number) && std::isfinite(number);
  }
  if (!is_valid) throw InputError("cannot parse \"{}\". Expected {}, in pixels from the top left", text, pattern);
  return numbers;
}

void print_run_outcome(const RunRecord& run) {
  std::string outcome = run.failure_reason.empty() ? to_string(run.state) : "failed: " + run.failure_reason;
  if (!run.evaluations.empty()) outcome = format_headline(run.evaluations.front());
  print_message(fmt::format("{} of {}: {}\n", format_recipe(run.recipe), run.model.name, outcome));
}

CommandResult make_sweep_result(const std::vector<RunRecord>& runs) {
  CommandResult result = make_run_list_result(runs);
  result.is_failure = std::ranges::contains(runs, RunState::failed, &RunRecord::state);
  return result;
}

std::vector<RunRecord> wait_for_sweep(const tasks::SlurmSweep& sweep, const Job& job) {
  // Linear backoff limits the load on the Slurm controller, which the whole cluster shares.
  constexpr std::chrono::seconds kMaxPollInterval(20);
  std::vector<RunRecord> reported_runs;
  std::mutex mutex;
  std::unique_lock lock(mutex);
  for (std::chrono::seconds poll_interval(1);; poll_interval = std::min(++poll_interval, kMaxPollInterval)) {
    std::condition_variable_any().wait_for(lock, job.stop_token, poll_interval, [] { return false; });
    job.throw_if_stopped();
    try {
      const tasks::SlurmSweep::Status status = sweep.get_status();
      for (const RunRecord& run : status.finished_runs) {
        if (!std::ranges::contains(reported_runs, run)) print_run_outcome(reported_runs.emplace_back(run));
      }
      if (status.queued_count == 0) return status.finished_runs;
    } catch (const slurm::Error& error) {
      print_message(fmt::format("{}. Retrying\n", error.what()));
    }
  }
}

}  // namespace

CommandResult run_annotate_command(const CommandArgs& args) {
  if (!args.name && !args.notes) throw InputError("annotate requires --name, --notes or both");
  const Project project = Project::open(args.project_path);
  const std::string run_id = project.read_run(args.run_id).id;
  project.update_metadata(run_id, [&](RunRecord& run) {
    run.name = args.name.value_or(run.name);
    run.notes = args.notes.value_or(run.notes);
  });
  const RunRecord run = project.read_run(run_id);
  return make_result(format_run_entry(run), to_summary_json(run));
}

CommandResult run_delete_command(const CommandArgs& args) {
  const Project project = Project::open(args.project_path);
  const std::string& run_id = args.run_id.value();
  if (args.only_weights) {
    project.discard_weights(run_id);
  } else {
    project.remove_run(run_id);
  }
  return make_result(fmt::format("Deleted {}run {}\n", args.only_weights ? "the weights of " : "", run_id),
                     {{"run", run_id}, {"deleted", args.only_weights ? "weights" : "run"}});
}

CommandResult run_copy_command(const CommandArgs& args, const Job& job) {
  const Project project = Project::open(args.project_path);
  const CopyReport report = args.command == Command::archive
                                ? ProjectCopier::write_archive(project, args.destination, args.archive_settings, job)
                                : ProjectCopier::save_as(project, args.destination, job);
  CommandResult result =
      make_result(format_copy_report(report, args.destination) + '\n',
                  {{"path", args.destination}, {"run_count", report.run_count}, {"left_out", report.skipped_run_ids}});
  result.is_failure = !report.skipped_run_ids.empty();
  return result;
}

Box parse_box(const std::string& text) {
  const std::vector<float> numbers = parse_numbers(text, "X0,Y0,X1,Y1");
  return {numbers[0], numbers[1], numbers[2], numbers[3]};
}

Click parse_click(const std::string& text, bool is_foreground) {
  const std::vector<float> numbers = parse_numbers(text, "X,Y");
  return {numbers[0], numbers[1], is_foreground};
}

CommandResult run_segment_command(const CommandArgs& args, const Job& job) {
  const Image image = load_image(args.image_path);
  engine::validate_prompt(args.prompt, image.width, image.height);
  if (resolve_path(args.image_path) == resolve_path(args.destination))
    throw InputError("--out {} would overwrite the input image. Use another path", args.destination);
  validate_output_file(args.destination, args.on_existing);

  engine::Segmenter predictor =
      args.project_path.empty()
          ? tasks::load_mask_predictor(args.model, args.device, job)
          : tasks::load_mask_predictor(args.project_path, args.run_id, /*use_reference=*/false, args.device, job);
  predictor.set_image(image, job);
  const Mask mask = predictor.predict_mask(args.prompt);
  save_mask(mask, args.destination, args.on_existing);
  return make_result(
      fmt::format("Wrote a mask of {} pixels, of {} x {}, to {}\n", compute_area(mask), mask.width, mask.height,
                  args.destination),
      {{"path", args.destination}, {"width", mask.width}, {"height", mask.height}, {"area", compute_area(mask)}});
}

CommandResult run_estimate_command(const CommandArgs& args) {
  const engine::RunEstimate estimate = tasks::estimate_run(args.model, args.recipe, args.project_path, args.device);
  return make_result(fmt::format("About {}, with {} of memory ({} is free) and {} of disk. Weights: {}. Export: {}.\n",
                                 format_duration(estimate.seconds), format_byte_size(estimate.memory_bytes),
                                 format_byte_size(estimate.free_memory_bytes), format_byte_size(estimate.disk_bytes),
                                 format_byte_size(estimate.reference_bytes),
                                 format_export_size(estimate.sizes.export_bytes, args.recipe)),
                     {{"seconds", estimate.seconds},
                      {"memory_bytes", estimate.memory_bytes},
                      {"free_memory_bytes", estimate.free_memory_bytes},
                      {"disk_bytes", estimate.disk_bytes},
                      {"dense_bytes", estimate.reference_bytes},
                      {"packed_bytes", estimate.sizes.packed_bytes},
                      {"export_bytes", estimate.sizes.export_bytes}});
}

CommandResult run_ablation_command(const CommandArgs& args, const Job& job) {
  const std::string run_id = Project::open(args.project_path).read_run(args.run_id).id;
  const std::vector<Ablation> ranking =
      tasks::run_ablation(args.project_path, run_id, args.recipe.evaluation.sample_count, args.device, job);
  const double kl = ranking.front().kl;
  std::string text = fmt::format(
      "Run {} has a KL of {:.4f} on these sequences. KL recovered by restoring reference weights:\n", run_id, kl);
  for (const Ablation& ablation : ranking) {
    const std::string component =
        ablation.block_index < 0 ? "every " + ablation.projection : fmt::format("block {}", ablation.block_index);
    text += fmt::format("  {:<20}{:8.4f}{:7.1f}%\n", component, ablation.kl_recovered,
                        kl > 0 ? 100 * ablation.kl_recovered / kl : 0);
  }
  return make_result(text, {{"run", run_id}, {"kl", kl}, {"damage", ranking}});
}

CommandResult run_sweep_command(const CommandArgs& args, const Job& job, const engine::RunObserver& observer) {
  const tasks::SweepObserver sweep_observer{.on_update = observer, .on_complete = print_run_outcome};
  return make_sweep_result(tasks::run_sweep(args.sweep, args.project_path, args.device, job, sweep_observer));
}

CommandResult run_slurm_sweep_command(const CommandArgs& args, const Job& job) {
  const auto sweep = tasks::SlurmSweep::submit(args.sweep, args.project_path, args.device, args.sbatch_options, job);
  const std::string message =
      fmt::format("Submitted {} tasks. To cancel them: {}\n", sweep.get_task_count(), sweep.get_cancel_command());
  if (!args.waits_for_completion)
    return make_result(message, {{"sweep", sweep.get_name()}, {"task_count", sweep.get_task_count()}});
  print_message(message);
  try {
    const std::vector<RunRecord> runs = wait_for_sweep(sweep, job);
    sweep.mark_inactive();
    return make_sweep_result(runs);
  } catch (const Cancelled&) {
    if (StopSignalHandler::get_last_signal() == SIGINT) sweep.cancel();
    throw;
  }
}

}  // namespace espalier::cli
