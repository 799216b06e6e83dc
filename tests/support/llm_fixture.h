#pragma once

#include <filesystem>

#include "core/api/engine.h"
#include "tests/support/data_loaders.h"
#include "tests/support/device_fixture.h"
#include "tests/support/fixtures.h"
#include "tests/support/tiny_model.h"

namespace espalier::test {

/// Fixture for complete runs on a tiny model with four blocks of seven layers.
class TinyLlmTest : public DeviceTest {
 protected:
  static Recipe make_small_recipe(Recipe recipe) {
    recipe.calibration = {.source = "calibration", .sample_count = 40, .sequence_length = 64};
    return apply_default_compression(recipe);
  }

  /// Replaces the model with one whose blocks have 8 experts, and thus 28 layers.
  void use_experts() {
    source.path = save_random_model(
        scratch / "experts", {.dtype = "bfloat16", .block_count = 4, .intermediate_size = 32, .expert_count = 8});
  }

  RunRecord compress(const Recipe& recipe, const Job& job = {}, const engine::RunObserver& observer = {}) const {
    return engine::compress_model(source, recipe, make_loader(texts), project_path, GetParam(), job, observer);
  }

  ScratchDirectory scratch;
  ModelSource source{.name = "tiny",
                     .path = save_random_model(scratch / "model", {.dtype = "bfloat16", .block_count = 4})};
  engine::RunTexts texts{Corpus{"calibration", {make_random_text(4000, 1)}},
                         Corpus{"evaluation", {make_random_text(1000, 2)}}};
  std::filesystem::path project_path = scratch / "study.h5";
};

}  // namespace espalier::test
