#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/config/run_record.h"

namespace espalier {

enum class ExportFormat { dense, compressed_tensors, gptq, gguf, onnx, packed };

struct ExportFormatInfo {
  ExportFormat format;
  std::string_view name;
  std::string_view summary;
  std::string_view loaders;
};

/// Indexed by `ExportFormat`. The first entry is the default.
inline constexpr std::array kExportFormats{
    ExportFormatInfo{ExportFormat::dense, "dense", "Dense weights, the same size as the original.", "transformers"},
    ExportFormatInfo{ExportFormat::compressed_tensors, "compressed-tensors",
                     "Integer weights of any bit width, FP4 or FP8.",
                     "transformers with compressed-tensors; vLLM (unverified)"},
    ExportFormatInfo{ExportFormat::gptq, "gptq", "Symmetrically quantized weights.",
                     "transformers with GPTQModel and optimum; vLLM (unverified)"},
    ExportFormatInfo{ExportFormat::gguf, "gguf", "One file with the tokenizer, for most language models.", "llama.cpp"},
    ExportFormatInfo{ExportFormat::onnx, "onnx", "Segment Anything's encoder and decoder, with their quantizers.",
                     "onnxruntime"},
    ExportFormatInfo{ExportFormat::packed, "packed", "The smallest: only masks, unpruned values and codes.",
                     "Espalier"},
};

constexpr const ExportFormatInfo& get_format_info(ExportFormat format) {
  return kExportFormats.at(static_cast<std::size_t>(format));
}

// The constraints of a runtime on a recipe, and of an export format on a run, that can be checked without the model.

std::span<const Runtime> get_runtimes(ModelKind kind);
/// The weight bit widths that `runtime` supports for a language model, in descending order.
std::vector<int> get_weight_bits(Runtime runtime);
bool supports_format(Runtime runtime, const WeightFormat& format);
/// One sentence, for help and tooltips.
std::string_view get_runtime_summary(Runtime runtime);

/// Sets the values that `recipe.runtime` determines. Idempotent, and a no-op if the runtime is unset.
Recipe apply_runtime_defaults(Recipe recipe);

/// Rejects a recipe whose result its runtime could not load, even after `apply_runtime_defaults`.
void validate_runtime_constraints(const Recipe& recipe);
/// Rejects a runtime that does not support `kind`.
void validate_runtime_model_kind(const Recipe& recipe, ModelKind kind);

/// Why `run` cannot be exported as `format`, worded as an InputError message. The model may add further constraints.
std::optional<std::string> get_unsupported_reason(ExportFormat format, const RunRecord& run);

/// The formats to offer for `run`, in order of preference. The first one that supports it is the suggestion.
std::span<const ExportFormat> get_recommended_formats(const RunRecord& run);

}  // namespace espalier
