#include "core/config/runtime.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <ranges>
#include <set>
#include <vector>

#include "core/common/errors.h"

namespace espalier {
namespace {

constexpr int kOnnxBits = 8;

bool uses_agq(Method method) {
  return method == Method::ptq4sam_s || method == Method::ptq4sam_l;
}

/// Returns `default_bits` and each layer rule's `rule_field`, except for rules that leave layers unquantized.
std::vector<int> collect_bits(const Recipe& recipe, std::optional<int> default_bits,
                              std::optional<int> LayerRule::* rule_field) {
  std::vector<int> bits;
  if (default_bits) bits.push_back(*default_bits);
  for (const LayerRule& rule : recipe.layer_rules) {
    const std::optional<int> rule_bits = rule.*rule_field;
    if (rule_bits && rule_bits != LayerRule::kUnquantizedBits) bits.push_back(*rule_bits);
  }
  return bits;
}

std::vector<int> collect_weight_bits(const Recipe& recipe) {
  std::vector<int> bits = collect_bits(recipe, std::nullopt, &LayerRule::bits);
  if (recipe.quantization)
    bits.push_back(recipe.allocates_formats() ? QuantScheme::kMaxBits : recipe.quantization->bits);
  for (const LayerRule& rule : recipe.layer_rules) {
    if (rule.format != nullptr) bits.push_back(rule.format->code_bits);
  }
  return bits;
}

void require_formats(Runtime runtime, const Recipe& recipe) {
  std::vector formats{recipe.weight_format, recipe.embedding_format};
  formats.append_range(recipe.layer_rules | std::views::transform(&LayerRule::format));
  for (const WeightFormat* format : formats) {
    if (format == nullptr || supports_format(runtime, *format)) continue;
    throw InputError(
        "the runtime {} has no weight format {}. Use one of: {}", to_string(runtime), format->name,
        format_weight_format_names([&](const WeightFormat& other) { return supports_format(runtime, other); }));
  }
}

void require_bits(Runtime runtime, std::string_view tensor_kind, const std::vector<int>& requested,
                  const std::vector<int>& allowed) {
  for (const int bits : requested) {
    if (std::ranges::contains(allowed, bits)) continue;
    throw InputError("the runtime {} supports {} of {} bits, not {}. Change the bits, or omit the target runtime",
                     to_string(runtime), tensor_kind, fmt::join(std::set(allowed.begin(), allowed.end()), " or "),
                     bits);
  }
}

int get_recipe_group_size(const Recipe& recipe) {
  return recipe.quantization.value_or(QuantScheme{}).group_size.value_or(QuantScheme::kPerRow);
}

void validate_for_vllm(const Recipe& recipe) {
  require_bits(Runtime::vllm, "weights", collect_weight_bits(recipe), get_weight_bits(Runtime::vllm));
  const int group_size = get_recipe_group_size(recipe);
  if (group_size != QuantScheme::kPerRow && group_size != 32 && group_size != 64 && group_size != 128) {
    throw InputError("the runtime vllm supports a group size of 32, 64, 128 or a row, not {}", group_size);
  }
}

void validate_for_llama_cpp(const Recipe& recipe) {
  if (recipe.activation_format != nullptr)
    throw InputError("the runtime llama.cpp quantizes activations by itself. Omit the activation format");
  require_bits(Runtime::llama_cpp, "weights", collect_weight_bits(recipe), get_weight_bits(Runtime::llama_cpp));
  if (const int group_size = get_recipe_group_size(recipe); group_size % kGgufBlockSize != 0) {
    throw InputError("the runtime llama.cpp supports a group size of {} or a multiple of it, not {}", kGgufBlockSize,
                     group_size);
  }
}

void validate_for_onnx(const Recipe& recipe) {
  if (uses_agq(recipe.method) && recipe.sam.use_agq) {
    throw InputError("ONNX cannot represent {}'s logarithmic softmax quantizer (AGQ). Disable AGQ, or use refined",
                     get_method_info(recipe.method).name);
  }
  require_bits(Runtime::onnx, "weights", collect_weight_bits(recipe), {4, kOnnxBits});
  require_bits(Runtime::onnx, "activations",
               collect_bits(recipe, recipe.sam.activation_bits, &LayerRule::activation_bits), {kOnnxBits});
}

std::optional<std::string> get_sam_unsupported_reason(ExportFormat format, const Recipe& recipe) {
  if (format == ExportFormat::dense || format == ExportFormat::packed) return std::nullopt;
  if (format != ExportFormat::onnx) return "it supports only language models, and this is Segment Anything";
  if (recipe.runtime == Runtime::onnx) return std::nullopt;
  return "this run uses simulated quantization. Run it again with the target runtime onnx, which uses only "
         "onnxruntime's operators";
}

std::optional<std::string> get_llm_unsupported_reason(ExportFormat format, const Recipe& recipe) {
  if (format == ExportFormat::onnx) return "it supports only Segment Anything, and this is a language model";
  const bool needs_codes = format == ExportFormat::compressed_tensors || format == ExportFormat::gptq;
  if (needs_codes && collect_weight_bits(recipe).empty()) {
    return "it stores quantized weights, and this run only prunes. Run it again with bits, or use dense or packed";
  }
  return std::nullopt;
}

}  // namespace

std::span<const Runtime> get_runtimes(ModelKind kind) {
  static constexpr std::array kLanguageRuntimes{Runtime::transformers, Runtime::vllm, Runtime::llama_cpp};
  static constexpr std::array kSamRuntimes{Runtime::onnx};
  if (kind == ModelKind::sam) return kSamRuntimes;
  return kLanguageRuntimes;
}

std::vector<int> get_weight_bits(Runtime runtime) {
  if (runtime == Runtime::vllm) return {8, 4};
  if (runtime == Runtime::llama_cpp) return {8, 6, 5, 4, 3, 2};
  return {8, 7, 6, 5, 4, 3, 2};
}

bool supports_format(Runtime runtime, const WeightFormat& format) {
  if (runtime == Runtime::llama_cpp) return format.gguf.has_value();
  return !format.gguf && std::ranges::contains(get_weight_bits(runtime), format.code_bits);
}

std::string_view get_runtime_summary(Runtime runtime) {
  static constexpr std::array<std::string_view, kRuntimeNames.size()> kSummaries{
      "4 bits by default, any from 2 to 8, FP4 or FP8. Export it as compressed-tensors.",
      "Symmetric 4 or 8 bits, FP4 or FP8. Export it as compressed-tensors. Unverified: no export has been loaded in "
      "vLLM yet.",
      "GGUF's block formats, from 2 to 8 bits. The embedding and lm_head default to q8_0. Export it as gguf.",
      "W8A8 or W4A8, with static scales and a float softmax. Export it as onnx."};
  return kSummaries.at(static_cast<std::size_t>(runtime));
}

Recipe apply_runtime_defaults(Recipe recipe) {
  if (!recipe.runtime) return recipe;
  if (recipe.runtime == Runtime::onnx) {
    if (!recipe.quantization) recipe.quantization = QuantScheme{.bits = kOnnxBits};
    if (!recipe.sam.activation_bits) recipe.sam.activation_bits = kOnnxBits;
    recipe.sam.static_scales = true;
    recipe.sam.use_agq = recipe.sam.use_agq && uses_agq(recipe.method);
    return recipe;
  }
  if (recipe.file_size_limit && !recipe.quantization && get_method_info(recipe.method).can_quantize)
    recipe.quantization = QuantScheme{QuantScheme::kAutoBits};
  if (!recipe.sparsity && !recipe.quantization && get_method_info(recipe.method).can_quantize) {
    recipe.quantization = QuantScheme{};
    if (recipe.method == Method::sparsegpt) recipe.sparsity = Sparsity{.fraction = 0.5};
  }
  if (recipe.quantization && recipe.runtime != Runtime::transformers) {
    recipe.quantization->symmetric = true;
    if (recipe.runtime == Runtime::llama_cpp && !recipe.quantization->group_size && !recipe.has_fixed_groups()) {
      recipe.quantization->group_size = kGgufBlockSize;
    }
  }
  return recipe;
}

void validate_runtime_constraints(const Recipe& recipe) {
  if (recipe.runtime) require_formats(*recipe.runtime, recipe);
  if (recipe.runtime == Runtime::vllm) validate_for_vllm(recipe);
  if (recipe.runtime == Runtime::llama_cpp) validate_for_llama_cpp(recipe);
  if (recipe.runtime == Runtime::onnx) validate_for_onnx(recipe);
}

void validate_runtime_model_kind(const Recipe& recipe, ModelKind kind) {
  if (!recipe.runtime || std::ranges::contains(get_runtimes(kind), *recipe.runtime)) return;
  std::vector<std::string> names;
  for (const Runtime runtime : get_runtimes(kind)) names.push_back(to_string(runtime));
  throw InputError("{} is not a target runtime for {}. Use one of: {}", to_string(*recipe.runtime),
                   kind == ModelKind::sam ? "Segment Anything" : "language models", fmt::join(names, ", "));
}

std::optional<std::string> get_unsupported_reason(ExportFormat format, const RunRecord& run) {
  if (run.recipe.method == Method::imported) return "it was imported from a file that already is an export";
  return (run.kind == ModelKind::sam ? get_sam_unsupported_reason : get_llm_unsupported_reason)(format, run.recipe);
}

std::span<const ExportFormat> get_recommended_formats(const RunRecord& run) {
  using enum ExportFormat;
  static constexpr std::array kSamFormats{onnx, packed};
  static constexpr std::array kLlamaCppFormats{gguf, dense};
  static constexpr std::array kDefaultFormats{compressed_tensors, gptq, dense};
  if (run.kind == ModelKind::sam) return kSamFormats;
  const WeightFormat* format = run.recipe.weight_format;
  if (run.recipe.runtime == Runtime::llama_cpp || (format != nullptr && format->gguf)) return kLlamaCppFormats;
  return kDefaultFormats;
}

}  // namespace espalier
