#pragma once

#include "app/cli/arguments.h"
#include "app/cli/command_result.h"
#include "core/common/job.h"

namespace espalier::cli {

CommandResult run_annotate_command(const CommandArgs& args);
CommandResult run_delete_command(const CommandArgs& args);
/// Runs `archive` or `save-as`.
CommandResult run_copy_command(const CommandArgs& args, const Job& job);

/// Parse "X0,Y0,X1,Y1" and "X,Y", respectively.
Box parse_box(const std::string& text);
Click parse_click(const std::string& text, bool is_foreground);

CommandResult run_segment_command(const CommandArgs& args, const Job& job);

CommandResult run_estimate_command(const CommandArgs& args);
CommandResult run_ablation_command(const CommandArgs& args, const Job& job);

// Both print each run's outcome to stderr when the run completes.
CommandResult run_sweep_command(const CommandArgs& args, const Job& job, const engine::RunObserver& observer);
/// SIGINT cancels the job array. SIGTERM and SIGHUP leave it running.
CommandResult run_slurm_sweep_command(const CommandArgs& args, const Job& job);

}  // namespace espalier::cli
