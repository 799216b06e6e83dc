#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/api/engine.h"

/// Re-solves one layer of a language model's run with a different sparsity or bit width.
namespace espalier::engine {

/// If both are unset, the layer is uncompressed. Group size and symmetry come from the recipe, or else the defaults.
struct LayerSetting {
  std::optional<Sparsity> sparsity;
  std::optional<int> bits;

  bool operator==(const LayerSetting&) const = default;
};

/// A compressed layer, in the form that a run stores.
struct SolvedLayer {
  LayerRecord record;
  LayerConfig config;
  NamedTensors tensors;  ///< As in stored_layer.h.
};

struct CurvePoint {
  LayerSetting setting;
  LayerRecord record;
};

/// One layer's weights, Hessian and Cholesky factor. Thread-safe, also concurrently with other jobs. Its methods
/// reject a setting that is invalid for the layer's shape, such as 2:5 for 576 columns.
class LayerProblem {
 public:
  struct State;
  explicit LayerProblem(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  const LayerRecord& get_layer() const;
  /// The layer's setting in the run. With `refined`, the sparsity is the one allocated to this layer.
  LayerSetting get_setting() const;
  /// The group size and symmetry used for every bit width. `group_size` is set.
  QuantScheme get_quant_scheme() const;

  /// Uses one OBS pass regardless of the run's method: tens of milliseconds for a small model.
  SolvedLayer compute_preview(const LayerSetting& setting, const Job& job) const;
  /// Uses the run's method. Rejects a setting that it does not support, such as pruning with `gptq`: see MethodInfo.
  SolvedLayer solve_layer(const LayerSetting& setting, const Job& job) const;

  /// Called on the worker thread with the points computed so far.
  using CurveObserver = std::function<void(const std::vector<CurvePoint>&)>;
  /// Previews at 10%, 20% ... 90% sparsity, all with `bits`.
  std::vector<CurvePoint> compute_sparsity_curve(std::optional<int> bits, const Job& job,
                                                 const CurveObserver& observer = {}) const;
  /// Previews at 2 to 8 bits, all with `sparsity`.
  std::vector<CurvePoint> compute_bits_curve(std::optional<Sparsity> sparsity, const Job& job,
                                             const CurveObserver& observer = {}) const;

 private:
  std::shared_ptr<const State> state_;
};

/// Replays a stored run on its calibration tokens to build any layer's LayerProblem. It caches hidden states, so keep
/// it for as long as the run is selected. Usable from any thread, but not concurrently.
class RunReplay {
 public:
  /// Rejects a run without weights, and a model that has changed. A partial run supports its finished layers.
  RunReplay(const ModelSource& model, const Project& project, const RunRecord& run, const std::string& device,
            const Job& job);
  RunReplay(RunReplay&&) noexcept;
  RunReplay& operator=(RunReplay&&) noexcept;
  ~RunReplay();

  /// The first call costs up to a full forward pass over the calibration data, and a nearby layer then about one block.
  /// After Cancelled, another call resumes where this one stopped.
  LayerProblem make_layer_problem(const std::string& layer_name, const Job& job);

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// Returns `recipe` with a final rule that sets `layer_name` to `setting`, replacing any rule for that layer alone.
Recipe apply_layer_setting(Recipe recipe, const std::string& layer_name, const LayerSetting& setting);

}  // namespace espalier::engine
