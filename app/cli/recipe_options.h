#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "app/tasks/sweep.h"
#include "core/config/recipe_options.h"

namespace CLI {
class App;
}

namespace espalier::cli {

/// The command-line options of a `Recipe`, from the option table. Explicit options override the values of --recipe.
class RecipeOptions {
 public:
  /// Adds every option whose flag `command` does not define already.
  void add_options(CLI::App& command);
  /// Adds only the calibration and evaluation options.
  void add_data_options(CLI::App& command);

  /// Applies all options except --symmetric and --group-size, and validates nothing.
  Recipe apply_main_options(Recipe recipe) const;
  /// Applies the options to `recipe`, or to the --recipe file if given, and validates the result.
  Recipe make_recipe(Recipe recipe) const;
  /// Returns the base recipe of a sweep: unvalidated, and without default sparsity or bits.
  Recipe make_sweep_base(bool has_bits, bool only_quantizes) const;

 private:
  void add_option(CLI::App& command, const CommandLineOption& info);
  /// Applies --symmetric and --group-size, which are errors if `recipe` does not quantize.
  void apply_scheme_options(Recipe& recipe) const;

  std::optional<std::string> recipe_path_;
  /// By flag, for the options that were given: the text of each occurrence.
  std::map<std::string_view, std::vector<std::string>> values_;
};

/// `RecipeOptions` with list-valued method, sparsity and bits.
class SweepOptions {
 public:
  void add_options(CLI::App& command);

  tasks::Sweep make_sweep() const;

 private:
  RecipeOptions recipe_options_;
  std::vector<std::string> models_;
  std::vector<std::string> methods_;
  std::vector<std::string> sparsities_;
  std::vector<int> bits_;
  std::vector<int> activation_bits_;
  bool discards_weights_ = false;
};

}  // namespace espalier::cli
