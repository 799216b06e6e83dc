#include "app/cli/recipe_options.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <filesystem>
#include <sstream>

#include "core/common/errors.h"
#include "core/common/numbers.h"
#include "core/config/runtime.h"

namespace espalier::cli {
namespace {

constexpr const char* kSamGroup = "Options for Segment Anything";
constexpr std::array<std::string_view, 2> kSchemeFlags{"--symmetric", "--group-size"};

std::string make_help_footer() {
  std::string help;
  for (const ModelKind kind : {ModelKind::language, ModelKind::sam}) {
    const char* model_kind_name = kind == ModelKind::sam ? "Segment Anything" : "language models";
    help += fmt::format("Methods for {}:\n", model_kind_name);
    for (const MethodInfo& method : get_methods(kind)) help += fmt::format("  {:<14}{}\n", method.name, method.summary);
    help += fmt::format("Runtimes (--target) for {}:\n", model_kind_name);
    for (const Runtime runtime : get_runtimes(kind))
      help += fmt::format("  {:<14}{}\n", to_string(runtime), get_runtime_summary(runtime));
  }
  help += fmt::format("Weight formats:\n  for llama.cpp: {}\n  for transformers and vllm: {}\n",
                      format_weight_format_names([](const WeightFormat& format) { return format.gguf.has_value(); }),
                      format_weight_format_names([](const WeightFormat& format) { return !format.gguf; }));
  return help;
}

}  // namespace

void RecipeOptions::add_option(CLI::App& command, const CommandLineOption& info) {
  const std::string flag(info.flag);
  const std::string help(info.help);
  if (command.get_option_no_throw(flag) != nullptr) return;
  const auto store_texts = [this, key = info.flag](const CLI::results_t& texts) {
    values_[key] = texts;
    return true;
  };
  CLI::Option* option =
      info.arity == OptionArity::flag
          ? command.add_flag_callback(
                flag, [store_texts] { store_texts({""}); }, help)
          : command.add_option(flag, CLI::callback_t(store_texts), help)->type_name(std::string(info.value_name));
  if (info.arity == OptionArity::repeated) option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  if (info.is_for_sam) option->group(kSamGroup);
}

void RecipeOptions::add_data_options(CLI::App& command) {
  for (const CommandLineOption& info : list_recipe_options()) {
    if (info.is_for_data) add_option(command, info);
  }
}

void RecipeOptions::add_options(CLI::App& command) {
  command.add_option("--recipe", recipe_path_, "JSON recipe file. Other options override its values");
  for (const CommandLineOption& info : list_recipe_options()) add_option(command, info);
  command.get_option("--size")->excludes("--sparsity");
  command.footer(make_help_footer());
}

Recipe RecipeOptions::make_recipe(Recipe recipe) const {
  recipe = apply_main_options(std::move(recipe));
  // Otherwise the default sparsity and bits of `refined` depend on the model kind, which is not known yet.
  if (recipe.method != Method::refined || recipe.runtime || recipe.compensate_layer_rules ||
      recipe.weight_format != nullptr || recipe.activation_format != nullptr) {
    recipe = apply_default_compression(recipe);
  }
  apply_scheme_options(recipe);
  validate_settings(recipe);
  return recipe;
}

Recipe RecipeOptions::make_sweep_base(bool has_bits, bool only_quantizes) const {
  Recipe recipe = apply_main_options({});
  const bool has_scheme_option = std::ranges::any_of(kSchemeFlags, [&](auto flag) { return values_.contains(flag); });
  const bool implies_bits = has_scheme_option && (only_quantizes || recipe.runtime);
  if ((has_bits || implies_bits) && !recipe.quantization) recipe.quantization.emplace();
  apply_scheme_options(recipe);
  return recipe;
}

Recipe RecipeOptions::apply_main_options(Recipe recipe) const {
  if (recipe_path_) recipe = load_recipe(*recipe_path_);
  // Either one replaces both of the base recipe.
  if (values_.contains("--sparsity") || values_.contains("--size")) {
    recipe.sparsity.reset();
    recipe.file_size_limit.reset();
    if (recipe.allocates_formats() && values_.contains("--sparsity")) recipe.quantization.reset();
  }
  // Likewise for the bits and the weight format.
  if (values_.contains("--bits")) recipe.weight_format = nullptr;
  if (values_.contains("--weight-format")) recipe.quantization.reset();
  for (const auto& [flag, texts] : values_) {
    if (std::ranges::contains(kSchemeFlags, flag)) continue;
    for (const std::string& text : texts) set_recipe_option(recipe, flag, text);
  }
  return recipe;
}

void RecipeOptions::apply_scheme_options(Recipe& recipe) const {
  for (const std::string_view flag : kSchemeFlags) {
    if (!values_.contains(flag)) continue;
    if (!recipe.quantization) {
      throw InputError("{} would have no effect, as nothing is quantized. Remove it, or {}", flag,
                       get_method_info(recipe.method).can_quantize ? "add --bits" : "use a method that quantizes");
    }
    set_recipe_option(recipe, flag, values_.at(flag).front());
  }
}

void SweepOptions::add_options(CLI::App& command) {
  const auto add_list_option = [&](const char* name, auto& values, const char* help) {
    return command.add_option(name, values, help)->delimiter(',')->allow_extra_args(false);
  };
  command.add_option("MODEL", models_, "Model directories, checkpoint files or Hugging Face ids")->required();
  add_list_option("--method", methods_, "Such as sparsegpt,wanda. See below. Default: refined");
  add_list_option("--sparsity", sparsities_, "Such as 0.3,0.5,2:4. 0 leaves a run unpruned");
  add_list_option("--bits", bits_, "Such as 3,4. 16 leaves a run unquantized");
  add_list_option("--activation-bits", activation_bits_, "For Segment Anything, such as 6,8");
  command.add_flag("--discard-weights", discards_weights_, "Keep only each run's masks, heatmaps and metrics");
  recipe_options_.add_options(command);
}

tasks::Sweep SweepOptions::make_sweep() const {
  tasks::Sweep sweep{.bits = bits_, .activation_bits = activation_bits_, .keeps_weights = !discards_weights_};
  for (const std::string& argument : models_) {
    // An existing path is not split, because it may contain a comma.
    std::error_code ignored_error;
    const char separator = std::filesystem::exists(argument, ignored_error) ? '\0' : ',';
    std::istringstream stream(argument);
    for (std::string model; std::getline(stream, model, separator);) sweep.models.push_back(model);
  }
  for (const std::string& name : methods_) sweep.methods.push_back(parse_method(name));
  for (const std::string& text : sparsities_) sweep.sparsities.push_back(parse_sparsity_or_zero(text));
  const bool only_quantizes = !sweep.methods.empty() && std::ranges::none_of(sweep.methods, [](Method method) {
    return get_method_info(method).can_prune;
  });
  sweep.base_recipe = recipe_options_.make_sweep_base(!bits_.empty(), only_quantizes);
  return sweep;
}

}  // namespace espalier::cli
