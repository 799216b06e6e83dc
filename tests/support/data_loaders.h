#pragma once

#include "core/api/engine.h"

/// Loaders that return the given data for every recipe.
namespace espalier::test {

inline engine::DataLoader make_loader(const engine::RunTexts& texts) {
  return {.load_texts = [texts](const Recipe& /*recipe*/) { return texts; }};
}

inline engine::DataLoader make_loader(const RunImages& images) {
  return {.load_images = [images](const Recipe& /*recipe*/) { return images; }};
}

}  // namespace espalier::test
