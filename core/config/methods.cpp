#include "core/config/methods.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/common/errors.h"

namespace espalier {
namespace {

constexpr std::array kLanguageMethods{
    MethodInfo{Method::refined, "refined", "Refined",
               "Prunes, quantizes or both, fitting the reference model's outputs with Fisher-weighted error.", true,
               true, /*needs_fisher=*/true},
    MethodInfo{Method::sparsegpt, "sparsegpt", "SparseGPT",
               "Prunes with OBS updates to the remaining weights; if bits are set, quantizes in the same pass.", true,
               true},
    MethodInfo{Method::gptq, "gptq", "GPTQ",
               "Quantizes column by column, and updates the later columns to compensate for the error.", false, true},
    MethodInfo{Method::wanda, "wanda", "Wanda",
               "Prunes each row's weights with the lowest magnitude times input norm, without weight updates.", true,
               false},
    MethodInfo{Method::magnitude, "magnitude", "Magnitude", "Prunes the smallest weights, without weight updates.",
               true, false},
    MethodInfo{Method::rtn, "rtn", "RTN", "Rounds each weight to the nearest quantization level.", false, true},
};

constexpr std::array kSamMethods{
    MethodInfo{Method::refined, "refined", "Refined",
               "Centers, scales and rotates activations and weights, then quantizes the weights with GPTQ.", false,
               true},
    MethodInfo{Method::ptq4sam_s, "ptq4sam-s", "PTQ4SAM-S",
               "Range search, with sign folding of bimodal keys (BIG) and a logarithmic softmax quantizer (AGQ).",
               false, true},
    MethodInfo{Method::ptq4sam_l, "ptq4sam-l", "PTQ4SAM-L", "QDrop, with BIG and AGQ.", false, true,
               /*needs_fisher=*/false, /*is_gradient_based=*/true},
    MethodInfo{Method::minmax, "minmax", "MinMax", "Each quantization range is its tensor's minimum to maximum.", false,
               true},
    MethodInfo{Method::percentile, "percentile", "Percentile",
               "Each activation range clips 0.01% of the values at each end.", false, true},
    MethodInfo{Method::omse, "omse", "OMSE", "Each quantization range minimizes the quantization error.", false, true},
    MethodInfo{Method::adaround, "adaround", "AdaRound", "Learns to round each weight up or down, layer by layer.",
               false, true, /*needs_fisher=*/false, /*is_gradient_based=*/true},
    MethodInfo{Method::brecq, "brecq", "BRECQ", "Learns weight rounding and activation scales, sublayer by sublayer.",
               false, true, /*needs_fisher=*/false, /*is_gradient_based=*/true},
    MethodInfo{Method::qdrop, "qdrop", "QDrop",
               "BRECQ, with activation quantization dropped at random (50%) in training.", false, true,
               /*needs_fisher=*/false, /*is_gradient_based=*/true},
};

constexpr MethodInfo kImportedMethod{
    Method::imported, "imported", "Imported", "A file from another tool.", false, false};

}  // namespace

std::span<const MethodInfo> get_methods(ModelKind kind) {
  if (kind == ModelKind::sam) return kSamMethods;
  return kLanguageMethods;
}

bool supports_model_kind(Method method, ModelKind kind) {
  return std::ranges::contains(get_methods(kind), method, &MethodInfo::method);
}

const MethodInfo& get_method_info(Method method) {
  if (method == Method::imported) return kImportedMethod;
  const ModelKind kind = supports_model_kind(method, ModelKind::language) ? ModelKind::language : ModelKind::sam;
  return *std::ranges::find(get_methods(kind), method, &MethodInfo::method);
}

std::string format_method_names(ModelKind kind, bool MethodInfo::* capability) {
  std::vector<std::string_view> names;
  for (const MethodInfo& method : get_methods(kind)) {
    if (capability == nullptr || method.*capability) names.push_back(method.name);
  }
  return fmt::to_string(fmt::join(names, ", "));
}

Method parse_method(std::string_view name) {
  if (name == kImportedMethod.name) return Method::imported;
  for (const ModelKind kind : {ModelKind::language, ModelKind::sam}) {
    for (const MethodInfo& method : get_methods(kind)) {
      if (method.name == name) return method.method;
    }
  }
  throw InputError("there is no method \"{}\". Use one of: {}. For Segment Anything: {}", name,
                   format_method_names(ModelKind::language), format_method_names(ModelKind::sam));
}

}  // namespace espalier
