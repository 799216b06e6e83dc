#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/api/engine.h"

namespace espalier::tasks {

/// The Cartesian product of these lists, applied to `base_recipe`. An empty list keeps the base recipe's value.
struct Sweep {
  Recipe base_recipe;
  std::vector<std::string> models;  ///< At least one.
  std::vector<Method> methods;
  std::vector<Sparsity> sparsities;  ///< A fraction of 0 means unpruned.
  std::vector<int> bits;             ///< LayerRule::kUnquantizedBits  means unquantized.
  std::vector<int> activation_bits;  ///< For Segment Anything.
  bool keeps_weights = true;         ///< If false, each run keeps only its masks, heatmaps and metrics.
};

struct PlannedRun {
  std::string model;
  Recipe recipe;

  bool operator==(const PlannedRun&) const = default;
};

/// Returns the runs, grouped by model, without loading a model. A method ignores lists that do not apply to it (`wanda`
/// uses only `sparsities`, `gptq` only `bits`); duplicate and no-op combinations are skipped. Throws InputError for an
/// invalid value, a method with no runs, or more than 1000 runs.
std::vector<PlannedRun> plan_sweep(const Sweep& sweep);

/// The callbacks may be called from any thread.
struct SweepObserver {
  /// Called before a run starts, with its index in the plan.
  std::function<void(std::size_t index)> on_start;
  /// Called as for a single run, and once more after the run's weights are discarded.
  engine::RunObserver on_update;
  /// Called with the record that `run_sweep` will return for the run.
  engine::RunObserver on_complete;
};

/// Validates all models, recipes and corpora before the first run. Returns one record per planned run. A failed run has
/// the state `failed`, a failure message, and no id if it was never stored; the other runs continue. On cancellation,
/// finished runs remain in the project. Progress messages have a prefix such as "run 2 of 6: ".
std::vector<RunRecord> run_sweep(const Sweep& sweep, const std::filesystem::path& project_path,
                                 const std::string& device, const Job& job, const SweepObserver& observer = {});

}  // namespace espalier::tasks
