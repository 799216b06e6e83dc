#include "core/pipeline/llm/embeddings.h"

#include <ATen/ATen.h>

#include "core/backend/tensor_transfer.h"
#include "core/pipeline/llm/fisher.h"
#include "core/pipeline/llm/layer_codec.h"
#include "core/project/run_artifact.h"
#include "core/solvers/methods.h"

namespace espalier {
namespace {

/// Rows are independent, so they are solved in chunks that take no more memory than a block's layers.
std::int64_t get_chunk_row_count(const ModelConfig& config) {
  constexpr std::int64_t kMinRowCount = 8192;
  return std::max(kMinRowCount, 2 * config.hidden_size);
}

RunArtifact solve_table(const Decoder& decoder, const PlannedLayer& layer, SolverProblem problem, const Recipe& recipe,
                        const Job& job) {
  const Backend& backend = decoder.get_backend();
  const at::Tensor table = to_tensor(decoder.get_model().get_tensor(layer.module + ".weight"));
  problem.max_magnitude = at::maximum(table.max(), -table.min()).to(backend.device, at::kFloat);
  ProgressMeter meter(job, static_cast<double>(layer.rows));
  meter.begin_step(fmt::format("quantizing the {}", layer.label));
  std::map<std::string, std::vector<at::Tensor>> parts;
  for (const at::Tensor& rows : table.split(get_chunk_row_count(decoder.get_config()))) {
    problem.weights = copy_to_device(rows, backend.device).to(to_scalar_type(decoder.get_model().get_dtype()));
    problem.layers = {{rows.size(0), layer.config, {at::ones({rows.size(0)}, backend.get_float_options())}}};
    problem.error_input_covariance = at::zeros(rows.sizes(), backend.get_float_options());
    const LayerSolution solution = solve_layers(backend, problem, recipe).front();
    if (!solution.weights.isfinite().all().item<bool>())
      throw std::runtime_error(layer.module + " has no finite solution");
    std::map<std::string, at::Tensor> tensors;
    encode_codes(solution, tensors);
    for (const auto& [name, tensor] : tensors) parts[name].push_back(tensor.cpu());
    meter.advance_progress(static_cast<double>(rows.size(0)));
  }
  RunArtifact artifact;
  for (const auto& [name, tensors] : parts) artifact.tensors[name] = to_view(at::cat(tensors));
  return artifact;
}

}  // namespace

bool is_solved_embedding(const LayerConfig& config) {
  return config.quant_scheme && config.quant_scheme->get_format().round_row == nullptr;
}

void solve_embeddings(const Decoder& decoder, const std::optional<StatisticsCache>& fisher, std::int64_t token_count,
                      double distinct_fraction, const Project& project, const RunRecord& run, const Job& job) {
  const Model& model = decoder.get_model();
  const Backend& backend = decoder.get_backend();
  for (const PlannedLayer& layer :
       list_embedding_layers(model, run.plan) | std::views::take(model.has_tied_lm_head() ? 1 : 2)) {
    if (!is_solved_embedding(layer.config) || !project.read_artifact(run.id, layer.label).tensors.empty()) continue;
    const SolverProblem problem{
        .hessian = fisher ? load_embedding_fisher(*fisher, model, layer.label, backend.device).hessian
                          : at::eye(layer.columns, backend.get_float_options()),
        .token_count = token_count,
        .distinct_fraction = distinct_fraction};
    const RunArtifact artifact = solve_table(decoder, layer, problem, run.recipe, job);
    model.get_checkpoint().require_unchanged();
    project.write_artifact(run.id, layer.label, artifact);
  }
}

std::optional<CompressedLayer> load_embedding_layer(const Model& model, const Project& project, const RunRecord& run,
                                                    const std::string& label) {
  const PlannedLayer layer = list_embedding_layers(model, run.plan)[label == kEmbeddingLabel ? 0 : 1];
  if (!layer.config.quant_scheme) return std::nullopt;
  const std::string name = layer.module + ".weight";
  const TensorLayout& layout = model.get_tensor_layout(name);
  const auto load = [=, &model, run_id = run.id] {
    NamedTensors tensors = project.read_artifact(run_id, label).tensors;
    if (tensors.empty() && model.has_tied_lm_head()) tensors = project.read_artifact(run_id, kEmbeddingLabel).tensors;
    if (!tensors.empty() || is_solved_embedding(layer.config)) return tensors;
    return round_to_format(layer.config.quant_scheme->get_format(), layer.module, layout,
                           [&] { return model.get_tensor(name); })
        .load();
  };
  return CompressedLayer{
      .module = layer.module, .weight = layout, .quant_scheme = layer.config.quant_scheme, .load = load};
}

std::optional<CompressedLayer> load_calibration_embedding(const Model& model, const Project& project,
                                                          const RunRecord& run) {
  return is_solved_embedding(run.plan.embedding) ? load_embedding_layer(model, project, run, kEmbeddingLabel)
                                                 : std::nullopt;
}

}  // namespace espalier
