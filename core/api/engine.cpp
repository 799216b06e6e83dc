#include "core/api/engine.h"

#include "core/api/internal/model_backend.h"
#include "core/backend/allocator.h"
#include "core/common/json.h"
#include "core/evaluation/self_test.h"
#include "core/kernels/cuda/cuda_kernels.h"
#include "core/models/llm/model_config.h"
#include "core/models/sam/model.h"
#include "core/tokenizer/tokenizer.h"

namespace espalier::engine {

DeviceSummary summarize_device(const std::string& device) {
  const Backend backend = select_backend(device);
  return {describe_backend(backend), backend.is_gpu()};
}

bool has_cuda_support() {
  return kernels::cuda::is_compiled();
}

std::vector<KernelCheck> run_self_test(const std::string& device) {
  const Backend backend = select_backend(device);
  const AllocatorGuard allocator_guard(backend);
  return check_kernels(backend);
}

std::vector<FamilySummary> list_supported_families() {
  using enum ExportFormat;
  std::vector<FamilySummary> summaries{{"Segment Anything", {"sam"}, {dense, onnx, packed}}};
  for (const ModelFamily& family : list_model_families()) {
    FamilySummary& summary = summaries.emplace_back(std::string(family.name));
    if (!family.wrapper_type.empty()) summary.model_types.emplace_back(family.wrapper_type);
    summary.model_types.emplace_back(family.model_type);
    for (const auto& [format, is_supported] :
         {std::pair(dense, true), std::pair(compressed_tensors, !family.has_transposed_weights),
          std::pair(gptq, family.has_gptq_export), std::pair(ExportFormat::gguf, !family.gguf_architecture.empty()),
          std::pair(packed, true)}) {
      if (is_supported) summary.export_formats.push_back(format);
    }
  }
  std::ranges::sort(summaries, {}, [](const FamilySummary& summary) { return summary.model_types.back(); });
  return summaries;
}

void require_supported_model(const std::filesystem::path& model_directory) {
  const nlohmann::json config = read_json_file(model_directory / "config.json");
  if (config.contains("model_type") && config["model_type"] == "sam") return;
  parse_model_config(config);
  const Tokenizer tokenizer(model_directory);
}

ModelKind get_model_kind(const ModelSource& model) {
  return sam::is_sam(Checkpoint(model.path)) ? ModelKind::sam : ModelKind::language;
}

ModelSummary summarize_model(const ModelSource& source) {
  const std::unique_ptr<ModelBackend> model = open_model_backend(source, get_model_kind(source));
  ModelSummary summary = model->summarize_model();
  summary.source = source;
  if (summary.kind == ModelKind::language) require_supported_model(model->get_checkpoint().get_directory());
  return summary;
}

Recipe resolve_recipe(const Recipe& recipe, const ModelSource& model, const std::string& device) {
  return resolve_recipe_for_host(recipe, model, find_gpu_capacity(select_backend(device)));
}

Recipe resolve_recipe_for_host(const Recipe& recipe, const ModelSource& model,
                               std::optional<std::int64_t> gpu_memory_bytes) {
  return open_model_backend(model, get_model_kind(model))->resolve_recipe(recipe, gpu_memory_bytes);
}

}  // namespace espalier::engine
