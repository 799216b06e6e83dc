#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/api/engine.h"
#include "core/common/tensor_view.h"

/// The engine API for analyzing a stored run of a language model.
namespace espalier::engine {

/// The weights of a run before compression. Cheap to copy, and thread-safe.
class OriginalWeights {
 public:
  /// Rejects a model that has changed. The check reads the model once, unless a Hub commit identifies its files.
  OriginalWeights(const ModelSource& model, const RunRecord& run, const Job& job);

  /// Only stored::kOriginal: [rows, columns] in the model's dtype, memory-mapped unless it is stored transposed.
  MappedTensors get_layer_weights(const LayerRecord& layer) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// Restores the original weights of each block in turn, then of each projection, and evaluates the leading
/// `sequence_count` sequences of the run's first evaluation (default: 1024 tokens on a CPU, 8192 on a GPU). `load_text`
/// is called if the run stores none. Stores the result with the run, sorted by descending `kl_recovered`.
std::vector<Ablation> run_ablation(const ModelSource& model, const Project& project, const RunRecord& run,
                                   const std::function<Corpus()>& load_text, std::optional<int> sequence_count,
                                   const std::string& device, const Job& job);

struct GenerationConfig {
  std::string prompt;
  int max_new_tokens = 64;
  double temperature = 0;  ///< 0 is greedy decoding. Otherwise all models sample with the same random numbers.
  std::uint64_t seed = 0;
};

/// The text that each model has generated so far, as valid UTF-8: the reference model first, then each run.
using Continuations = std::vector<std::string>;
/// Called on the worker thread after each token.
using ContinuationObserver = std::function<void(const Continuations&)>;

/// `runs` must be of one model, and have their weights. The models generate sequentially, each until end of sequence.
Continuations generate_continuations(const ModelSource& model, const Project& project,
                                     const std::vector<RunRecord>& runs, const GenerationConfig& generation_config,
                                     const std::string& device, const Job& job, const ContinuationObserver& observer);

/// Times a finished 2:4 run against its reference model on a GPU, and stores the result with the run.
SpeedMeasurement measure_speed(const ModelSource& model, const Project& project, const RunRecord& run,
                               const std::string& device, const Job& job);

}  // namespace espalier::engine
