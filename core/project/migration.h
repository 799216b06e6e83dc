#pragma once

#include "core/config/run_record.h"
#include "core/project/hdf5_node.h"

/// Converts runs of format version 1 in memory, as they are read. Their files are not modified.
namespace espalier::project_files {

/// Sets the fields of `record` whose attributes `run_file` lacks or may lack.
void migrate_version_1_header(const hdf5::Node& run_file, RunRecord& record);

/// Reconstructs the plan from the recipe and the finished layers, and drops the placeholders of unmeasured metrics.
void migrate_version_1_run(RunRecord& record);

}  // namespace espalier::project_files
