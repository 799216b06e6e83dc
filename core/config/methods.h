#pragma once

#include <span>
#include <string>
#include <string_view>

namespace espalier {

enum class ModelKind { language, sam };

enum class Method {
  refined,
  sparsegpt,
  gptq,
  wanda,
  magnitude,
  rtn,
  ptq4sam_s,
  ptq4sam_l,
  minmax,
  percentile,
  omse,
  adaround,
  brecq,
  qdrop,
  imported  ///< Another tool's file. No recipe can select it.
};

struct MethodInfo {
  Method method;
  std::string_view name;          ///< As typed on the command line.
  std::string_view display_name;  ///< As shown in the GUI.
  std::string_view summary;       ///< One sentence, for help and tooltips.
  bool can_prune;
  bool can_quantize;
  bool needs_fisher = false;  ///< Uses the reference model's Fisher matrices, and runs it beside the compressed one.
  bool is_gradient_based = false;  ///< Learns its rounding by gradient descent, and so has a step count.
};

/// The methods for `kind`, the default first. Only `refined` supports both kinds.
std::span<const MethodInfo> get_methods(ModelKind kind = ModelKind::language);
bool supports_model_kind(Method method, ModelKind kind);
const MethodInfo& get_method_info(Method method);
Method parse_method(std::string_view name);

/// Such as "refined, sparsegpt": all methods for `kind`, or only those with `capability`.
std::string format_method_names(ModelKind kind, bool MethodInfo::* capability = nullptr);

}  // namespace espalier
