#pragma once

#include "core/api/segmenter.h"
#include "tests/support/data_loaders.h"
#include "tests/support/device_fixture.h"
#include "tests/support/fixtures.h"
#include "tests/support/tiny_sam.h"

namespace espalier::test {

/// Fixture with a tiny SAM and a directory of eight images.
class TinySamTest : public DeviceTest {
 protected:
  static Recipe make_recipe(Method method, int bits) {
    Recipe recipe{.method = method, .quantization = QuantScheme{bits}, .calibration = {.source = "photos"}};
    if (get_method_info(method).is_gradient_based) recipe.sam.step_count = 10;
    return recipe;
  }

  RunRecord compress(const Recipe& recipe, const Job& job = {}, const engine::RunObserver& observer = {}) const {
    return engine::compress_model(source, recipe, make_loader(images), scratch / "study.h5", GetParam(), job, observer);
  }

  double compute_run_iou(const Recipe& recipe) const {
    return compress(recipe).evaluations.at(0).at(metrics::kBoxIou).value;
  }
  Project open_project() const { return Project::open(scratch / "study.h5"); }

  ScratchDirectory scratch;
  ModelSource source{.name = "tiny", .path = save_random_sam(scratch / "model")};
  RunImages images{save_random_images(scratch / "photos", 10, 8)};
};

}  // namespace espalier::test
