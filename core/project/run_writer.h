#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/common/files.h"
#include "core/project/project.h"

namespace espalier {

struct StoredLayer {
  LayerRecord record;
  NamedTensors tensors;  ///< See stored_layer.h.
};

/// Holds a run's lock, and appends to the run block by block. Finished blocks stay readable after any failure.
class RunWriter {
 public:
  /// Stores a new partial run, and assigns its id and creation time.
  RunWriter(Project project, RunRecord record, const TensorView& calibration_tokens);
  /// Also stores `artifacts`, atomically with the run.
  RunWriter(Project project, RunRecord record, const TensorView& calibration_tokens,
            const std::map<std::string, RunArtifact>& artifacts);
  /// Reopens a partial or failed run. Rejects one that is done or that another process is writing. If `device` has
  /// changed, the record lists both, because the result is then not bit-identical to that of an uninterrupted run.
  RunWriter(Project project, const std::string& run_id, const std::string& device = {});

  const RunRecord& get_record() const { return record_; }

  /// Replaces the stored plan, before the next block is solved.
  void set_plan(CompressionPlan plan);
  /// `seconds` is the run's compress_seconds so far.
  void add_block(const std::vector<StoredLayer>& layers, double seconds);
  /// `sizes` replace the run's initial estimates.
  void mark_done(double seconds, std::optional<ExportSizes> sizes = {});
  /// If this write also fails, as on a full disk, the stored run stays partial.
  void mark_failed(const std::string& reason);

 private:
  void save_record(RunRecord record);

  Project project_;
  RunRecord record_;
  FileDescriptor lock_;
};

}  // namespace espalier
