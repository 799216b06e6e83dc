#include "app/tasks/sweep.h"

#include <algorithm>
#include <map>

#include "app/inputs/inputs.h"
#include "app/tasks/tasks.h"
#include "core/common/errors.h"

namespace espalier::tasks {
namespace {

/// Runs the recipes of one model of a sweep. They share one compressor.
class SweepRunner {
 public:
  SweepRunner(const std::string& model_name, const std::filesystem::path& project_path, const std::string& device,
              const Job& job)
      : project_path_(project_path),
        summary_(open_model(model_name, job)),
        compressor_(summary_.source, project_path, device, make_data_loader(job)) {}

  Recipe prepare_recipe(Recipe recipe, const Job& job) {
    make_sources_absolute(recipe);
    return compressor_.prepare_recipe(recipe, job);
  }

  /// If the run fails, returns its last record with the state `failed`.
  RunRecord run_recipe(const Recipe& recipe, bool keeps_weights, const Job& job, const engine::RunObserver& observer) {
    RunRecord record{.model = {.name = summary_.source.name}, .kind = summary_.kind, .recipe = recipe};
    const auto on_update = [&](const RunRecord& updated_record) {
      record = updated_record;
      if (observer) observer(updated_record);
    };
    try {
      record = compressor_.run_recipe(recipe, job, on_update);
      if (!keeps_weights) {
        const Project project = Project::open(project_path_);
        project.discard_weights(record.id);
        on_update(project.read_run(record.id));
      }
    } catch (const Cancelled&) {
      throw;
    } catch (const std::exception& error) {
      if (is_sticky_cuda_error(error)) throw;
      record.state = RunState::failed;
      record.failure_reason = error.what();
    }
    return record;
  }

 private:
  std::filesystem::path project_path_;

  engine::ModelSummary summary_;
  engine::Compressor compressor_;
};

Job make_sub_job(const Job& job, std::size_t index, std::size_t run_count) {
  return {job.stop_token, [&job, index, run_count](Progress progress) {
            progress.message = fmt::format("run {} of {}: {}", index + 1, run_count, progress.message);
            if (job.on_progress) job.on_progress(progress);
          }};
}

constexpr std::size_t kMaxRuns = 1000;

using Recipes = std::vector<Recipe>;

void validate_run_count(std::size_t run_count) {
  if (run_count > kMaxRuns) throw InputError("this sweep has more than {} combinations; shorten its lists", kMaxRuns);
}

/// Returns the Cartesian product of `recipes` and `values`, or `recipes` if `values` is empty.
template <typename Value>
Recipes expand_recipes(const Recipes& recipes, const std::vector<Value>& values,
                       void (*set_value)(Recipe&, const Value&)) {
  if (values.empty()) return recipes;
  validate_run_count(recipes.size() * values.size());
  Recipes expanded;
  for (const Recipe& recipe : recipes) {
    for (const Value& value : values) set_value(expanded.emplace_back(recipe), value);
  }
  return expanded;
}

void set_sparsity(Recipe& recipe, const Sparsity& sparsity) {
  if (recipe.prunes_to_size() || sparsity != Sparsity{}) recipe.file_size_limit.reset();
  recipe.sparsity = sparsity == Sparsity{} ? std::nullopt : std::optional(sparsity);
  recipe.compensate_layer_rules &= recipe.sparsity && !sparsity.is_structured();
}

void set_bits(Recipe& recipe, const int& bits) {
  recipe.quantization = recipe.quantization.value_or(QuantScheme{});
  recipe.quantization->bits = bits;
  recipe.weight_format = nullptr;
  recipe.activation_format = nullptr;
  if (bits == LayerRule::kUnquantizedBits) recipe.quantization.reset();
}

void set_activation_bits(Recipe& recipe, const int& bits) {
  recipe.sam.activation_bits = bits;
}

bool has_pruning(const Recipe& recipe) {
  return recipe.sparsity || recipe.prunes_to_size();
}

bool has_compression(const Recipe& recipe) {
  // Without pruning, SparseGPT is GPTQ.
  return has_pruning(recipe) || recipe.file_size_limit ||
         ((recipe.quantization || recipe.weight_format != nullptr) && recipe.method != Method::sparsegpt);
}

Recipes make_method_recipes(Method method, const Sweep& sweep) {
  const MethodInfo& method_info = get_method_info(method);
  Recipes recipes{sweep.base_recipe};
  recipes[0].method = method;
  if (!has_pruning(sweep.base_recipe) && !sweep.base_recipe.quantization && sweep.sparsities.empty() &&
      sweep.bits.empty()) {
    // The default sparsity and bits of `refined` depend on the model kind, which is not known yet.
    if (method != Method::refined) recipes[0] = apply_default_compression(recipes[0]);
  } else {
    recipes = expand_recipes(recipes, method_info.can_prune ? sweep.sparsities : std::vector{Sparsity{}}, set_sparsity);
    recipes = expand_recipes(recipes, method_info.can_quantize ? sweep.bits : std::vector{LayerRule::kUnquantizedBits},
                             set_bits);
    std::erase_if(recipes, std::not_fn(has_compression));
  }
  if (recipes.empty()) {
    throw InputError("{} has no runs in this sweep; specify {}, or remove the method", method_info.name,
                     method_info.can_prune ? "a sparsity" : "bits");
  }
  return expand_recipes(recipes, sweep.activation_bits, set_activation_bits);
}

void require_capability(bool is_requested, const std::vector<Method>& methods, bool MethodInfo::* capability,
                        std::string_view list_name) {
  if (!is_requested || std::ranges::any_of(methods, [&](Method method) { return get_method_info(method).*capability; }))
    return;
  throw InputError("none of this sweep's methods uses {}; remove them, or add one of: {}", list_name,
                   format_method_names(ModelKind::language, capability));
}

}  // namespace

std::vector<RunRecord> run_sweep(const Sweep& sweep, const std::filesystem::path& project_path,
                                 const std::string& device, const Job& job, const SweepObserver& observer) {
  std::vector<PlannedRun> plan = plan_sweep(sweep);
  Project::validate_writable(project_path);
  engine::summarize_device(device);

  std::map<std::string, SweepRunner> runners;
  for (PlannedRun& run : plan) {
    SweepRunner& runner = runners.try_emplace(run.model, run.model, project_path, device, job).first->second;
    try {
      run.recipe = runner.prepare_recipe(run.recipe, job);
    } catch (const InputError& error) {
      throw InputError("{} of {}: {}", format_recipe(run.recipe), run.model, error.what());
    }
  }

  std::vector<RunRecord> runs;
  for (std::size_t index = 0; index < plan.size(); ++index) {
    job.throw_if_stopped();
    if (index > 0 && plan[index].model != plan[index - 1].model) runners.erase(plan[index - 1].model);
    if (observer.on_start) observer.on_start(index);
    runs.push_back(runners.at(plan[index].model)
                       .run_recipe(plan[index].recipe, sweep.keeps_weights, make_sub_job(job, index, plan.size()),
                                   observer.on_update));
    if (observer.on_complete) observer.on_complete(runs.back());
  }
  return runs;
}

std::vector<PlannedRun> plan_sweep(const Sweep& sweep) {
  if (sweep.models.empty()) throw InputError("a sweep needs a model");
  const std::vector<Method> methods = sweep.methods.empty() ? std::vector{sweep.base_recipe.method} : sweep.methods;
  require_capability(std::ranges::any_of(sweep.sparsities, [](const Sparsity& value) { return value != Sparsity{}; }),
                     methods, &MethodInfo::can_prune, "sparsities");
  require_capability(std::ranges::any_of(sweep.bits, [](int value) { return value != LayerRule::kUnquantizedBits; }),
                     methods, &MethodInfo::can_quantize, "bits");

  std::vector<PlannedRun> plan;
  for (const std::string& model : sweep.models) {
    for (const Method method : methods) {
      for (const Recipe& recipe : make_method_recipes(method, sweep)) {
        validate_settings(recipe);
        if (const PlannedRun run{model, recipe}; !std::ranges::contains(plan, run)) plan.push_back(run);
      }
      validate_run_count(plan.size());
    }
  }
  return plan;
}

}  // namespace espalier::tasks
